"""Hand-assembled blocks with their default residuals, tested on longer sequences and new tokens."""

import warnings

import numpy as np
import pytest

import tallylm
from tallylm import ramnet
from tallylm.ramnet import RAMTransformer, RAMTransformerBlock, from_bits, to_bits

BITS = 5
PROGRAMS = {
    "copy": lambda x: x,
    "reverse": lambda x: x[::-1],
    "shift": lambda x: np.pad(x, ((1, 0), (0, 0)))[:-1],
    "sort": lambda x: x[np.argsort(from_bits(x))],
}
PARTS = {
    "none": lambda: None,
    "soft": lambda: ramnet.SoftRAMAttention(BITS, mask="full"),
    "causal": lambda: ramnet.SoftRAMAttention(BITS),
    "position": lambda: ramnet.PositionOnlyAttention(BITS),
    "sorting": ramnet.RAMSortingAttention,
    "reversing": lambda: ramnet.PositionOnlyAttention(BITS, "reverse"),
    "table": lambda: ramnet.TableFFN(BITS),
    "flipping": lambda: ramnet.TableFFN(BITS, flip=True),
    "group": lambda: ramnet.GroupFFN(BITS),
    "bit": lambda: ramnet.BitFFN(BITS),
    "two-layer": lambda: ramnet.TwoLayerFFN(BITS),
    "recurrent": ramnet.RecurrentFFN,
    "rot13": lambda: ramnet.ComputedFFN(BITS, "rot13"),
}
FFNS = ["none", "table", "flipping", "group", "bit", "recurrent"]


def assembled(design):
    """`soft+table position` is two blocks, of which the first has an FFN."""
    blocks = ([PARTS[name]() for name in block.split("+")] for block in design.split())
    return RAMTransformer([RAMTransformerBlock(*parts) for parts in blocks])


def fitted(model, program, values=24):
    rng = np.random.default_rng(0)
    inputs = [to_bits(rng.integers(values, size=rng.integers(2, 9)), BITS) for _ in range(60)]
    return model.fit(inputs, list(map(program, inputs)))


def generalises(model, program):
    tests = to_bits(np.random.default_rng(1).integers(2**BITS, size=(5, 80)), BITS)
    return all(np.array_equal(model(x), program(x)) for x in tests)


@pytest.mark.parametrize("ffn", FFNS)
@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("reverse", "soft"),
        ("reverse", "position"),
        ("shift", "causal"),
        ("shift", "position"),
        ("sort", "sorting"),
    ],
)
def test_one_block_moves_tokens(name, attention, ffn):
    model = assembled(f"{attention}+{ffn}")
    assert fitted(model, PROGRAMS[name]) == 1
    assert generalises(model, PROGRAMS[name])


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("reverse", "soft+table soft+table"),
        ("reverse", "position position+bit position"),
        ("reverse", "causal+table soft"),
        ("reverse", "sorting position"),
        ("reverse", "reversing"),
        ("reverse", "position+two-layer"),
        ("shift", "causal+group causal+group"),
        ("sort", "soft+table sorting+table"),
        ("sort", "sorting position+table sorting"),
        ("copy", "soft+bit sorting position"),
    ],
)
def test_a_stack_leaves_the_work_to_a_block_that_can_do_it(name, design):
    model = assembled(design)
    assert fitted(model, PROGRAMS[name]) == 1
    assert generalises(model, PROGRAMS[name])


@pytest.mark.parametrize(
    "design",
    [
        "position+rot13",
        "position+table",
        "soft+table",
        "position none+rot13",
        "reversing none+table",
    ],
)
def test_tokens_are_moved_and_changed(design):
    def program(x):
        return PARTS["rot13"]()(x[::-1])

    model = assembled(design)
    assert fitted(model, program, 2**BITS) == 1
    assert generalises(model, program)


def test_the_residual_stays_where_the_target_needs_it():
    def program(x):
        return x ^ PROGRAMS["shift"](x)

    (block,) = assembled("position").blocks
    assert (fitted(block, program), block.cancels) == (1, (False, False))
    assert generalises(block, program)


def test_cancelling_is_saved(here):
    model = assembled("position")
    fitted(model, PROGRAMS["reverse"])
    model.save("model.tally")
    assert generalises(ramnet.load("model.tally"), PROGRAMS["reverse"])


def test_a_mask_is_named_only_when_it_is_to_blame():
    model = assembled("causal")
    with pytest.warns(tallylm.TallyWarning, match='mask="causal" hides.*mask="full", 100% do'):
        assert fitted(model, PROGRAMS["reverse"]) < 0.1
    assert model.blocks[0].attention.mask == "causal"
    with warnings.catch_warnings(action="error"):
        assert fitted(model, lambda x: np.bitwise_xor.accumulate(x)) < 0.5
