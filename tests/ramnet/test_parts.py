import codecs
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tallylm import ramnet
from tallylm.ramnet import (
    ComputedFFN,
    PositionOnlyAttention,
    RAMLayer,
    RAMTransformer,
    RAMTransformerBlock,
    SoftRAMAttention,
    from_bits,
    to_bits,
)

EVERY = to_bits(np.arange(64), 6)


def sequences(count, lengths, values, seed=0):
    rng = np.random.default_rng(seed)
    return [to_bits(rng.choice(values, rng.choice(lengths)), 6) for _ in range(count)]


SHORT = sequences(60, range(2, 9), range(1, 32))
LONG_AND_UNSEEN = sequences(8, range(30, 50), range(32, 64))


def agrees(part, oracle, inputs):
    return all(np.array_equal(part(x), oracle(x)) for x in inputs)


def fitted(part, oracle, inputs):
    part.fit(inputs, list(map(oracle, inputs)))
    return part


@pytest.mark.parametrize(
    ("operation", "oracle"),
    [
        ("increment", lambda v: min(v + 1, 63)),
        ("decrement", lambda v: max(v - 1, 0)),
        ("add", lambda v: min(v + 7, 63)),
        ("subtract", lambda v: max(v - 7, 0)),
        ("complement", lambda v: v ^ 63),
        ("caesar", lambda v: (v + 7) % 26 if v < 26 else v),
        ("rot13", lambda v: ord(codecs.encode(chr(97 + v), "rot13")) - 97 if v < 26 else v),
    ],
)
def test_computed_ffns(operation, oracle):
    assert from_bits(ComputedFFN(6, operation, 7)(EVERY)).tolist() == list(map(oracle, range(64)))


@pytest.mark.parametrize(
    ("ffn", "oracle"),
    [
        (ramnet.GroupFFN(6, 3), lambda x: x[:, [2, 1, 0, 4, 5, 3]]),
        (ramnet.BitFFN(6, "window"), lambda x: x ^ np.pad(x[:, 1:], ((0, 0), (0, 1)))),
        (ramnet.BitFFN(6, "shifted", 2), lambda x: np.roll(x, -2, 1)),
        (ramnet.BitFFN(6), lambda x: to_bits((from_bits(x) + 1) % 64, 6)),
    ],
)
def test_trained_ffns_carry_over_to_tokens_that_a_table_misses(ffn, oracle):
    shown = np.delete(EVERY, [5, 18, 43, 60], 0)
    table = ramnet.TableFFN(6)
    for part in (ffn, table):
        part.fit(shown, oracle(shown))
    assert_array_equal(ffn(EVERY), oracle(EVERY))
    assert (table(EVERY) != oracle(EVERY)).any(1).sum() == 4


@pytest.mark.parametrize("gated", [False, True])
def test_two_layers_learn_a_permutation(gated):
    ffn, targets = ramnet.TwoLayerFFN(6, gated=gated), np.random.default_rng(0).permutation(EVERY)
    ffn.fit(EVERY, targets)
    assert_array_equal(ffn(EVERY), targets)


def test_a_recurrent_ffn_carries_over_to_wider_tokens():
    ffn, wide = ramnet.RecurrentFFN(), np.array([0, 2**39 - 1, 123_456_789])
    ffn.fit(EVERY, to_bits((np.arange(64) + 1) % 64, 6))
    assert_array_equal(from_bits(ffn(to_bits(wide, 40))), wide + 1)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("copy", [5, 6, 7]),
        ("shift", [0, 5, 6]),
        ("reverse", [7, 6, 5]),
        ("first", [5, 5, 5]),
        ("last", [7, 7, 7]),
        ("broadcast", [6, 6, 6]),
    ],
)
def test_routing_by_position_computed_and_trained(pattern, expected):
    computed = PositionOnlyAttention(6, pattern)
    assert from_bits(computed(to_bits([5, 6, 7], 6))).tolist() == expected
    assert agrees(fitted(PositionOnlyAttention(6), computed, SHORT), computed, LONG_AND_UNSEEN)


@pytest.mark.parametrize("descending", [False, True])
def test_computed_sorting_is_stable(descending):
    sorter, extreme = ramnet.ComputedSortingAttention(descending), ramnet.ComputedMinMaxAttention
    for x in LONG_AND_UNSEEN:
        values = from_bits(x).tolist()
        order = sorted(range(len(x)), key=values.__getitem__, reverse=descending)
        assert sorter.order(x).tolist() == order
        assert from_bits(extreme(descending)(x)).tolist() == [values[order[0]]] * len(x)


@pytest.mark.parametrize(("tie", "index"), [("latest", -1), ("earliest", 0)])
def test_attention_recalls_what_followed_a_symbol_that_it_never_saw(tie, index):
    def recall(x):
        v = from_bits(x).tolist()
        followers = ([v[j] for j in range(1, i + 1) if v[j - 1] == v[i]] for i in range(len(v)))
        return to_bits([(found or [0])[index] for found in followers], 6)

    attention = fitted(
        SoftRAMAttention(6, tie=tie), recall, sequences(80, range(4, 11), range(1, 6))
    )
    assert agrees(attention, recall, LONG_AND_UNSEEN)
    assert not np.triu(attention.weights(LONG_AND_UNSEEN[0]), 1).any()
    attention.erase()
    assert not attention(LONG_AND_UNSEEN[0]).any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mask": "full"}, [6, 6, 6]),
        ({"mask": "full", "tie": "earliest"}, [3, 3, 3]),
        ({"combine": "majority"}, [3, 1, 7]),
        ({"combine": "xor", "top_k": 3}, [3, 6, 0]),
        ({"combine": "xor", "top_k": 3, "mask": "window", "window": 2}, [3, 6, 3]),
    ],
)
def test_masks_and_ways_to_combine(options, expected):
    attention = SoftRAMAttention(3, heads=4, **options)
    attention.heads.write(np.zeros(attention.heads.inputs), [1, 1, 1, 0])
    x = to_bits([3, 5, 6], 3)
    assert attention.weights(x).max() == 0.75
    assert from_bits(attention(x)).tolist() == expected


def test_an_encoder_and_decoder_reverse_translate_and_stop(here):
    code = np.random.default_rng(0).permutation(15) + 1

    def translate(x):
        return to_bits(code[from_bits(x)[::-1]], 4)

    model = ramnet.RAMEncoderDecoder(ramnet.RAMCrossAttention(4, 6))
    fitted(model, translate, sequences(80, range(2, 9), range(12))).save("model.tally")
    assert agrees(ramnet.load("model.tally"), translate, sequences(4, range(20, 30), range(12), 1))


def test_residuals_are_xor():
    shift, turn = PositionOnlyAttention(6, "shift"), ComputedFFN(6, "rot13")
    x = SHORT[0]
    assert_array_equal(RAMTransformerBlock(shift, turn)(x), (h := x ^ shift(x)) ^ turn(h))
    assert_array_equal(RAMTransformerBlock(shift, turn, residual=False)(x), turn(shift(x)))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("ffn", [ComputedFFN(6, "rot13"), ramnet.TableFFN(6)])
def test_a_block_learns_what_its_own_design_makes(residual, ffn):
    oracle = RAMTransformerBlock(
        PositionOnlyAttention(6, "reverse"), ComputedFFN(6, "rot13"), residual
    )
    block, inputs = (
        RAMTransformerBlock(PositionOnlyAttention(6), ffn, residual),
        sequences(90, range(2, 9), range(16)),
    )
    assert block.fit(inputs, list(map(oracle, inputs))) == 1
    assert agrees(block, oracle, sequences(4, range(30, 40), range(16)))


def test_a_stack_is_trained_through_residuals_and_computed_parts():
    shift, mask = PositionOnlyAttention(6, "shift"), ComputedFFN(6, "complement")

    def oracle(x):
        return mask(x[::-1] ^ shift(x[::-1]))

    def stack(top):
        reverse = RAMTransformerBlock(PositionOnlyAttention(6, "reverse"), residual=False)
        return RAMTransformer([reverse, *top])

    learned_attention = RAMTransformerBlock(SoftRAMAttention(6))
    computed_top = stack([learned_attention, RAMTransformerBlock(ffn=mask, residual=False)])
    learned_top = stack([RAMTransformerBlock(shift, ramnet.BitFFN(6, "shifted"))])
    for model in (computed_top, learned_top):
        fitted(model, oracle, sequences(40, range(2, 9), range(64)))
        assert agrees(model, oracle, LONG_AND_UNSEEN)


def test_training_through_layers_changes_the_lower_one_and_beats_one_layer():
    x = to_bits(np.arange(16), 4)
    parity = x.sum(1, keepdims=True) % 2
    for wires in product(range(4), repeat=2):
        assert ramnet.RAMNetwork([RAMLayer(4, [wires])]).fit(x, parity, epochs=1) == 0.5
    network = ramnet.RAMNetwork([RAMLayer(4, [[0, 1], [2, 3]]), RAMLayer(2, [[0, 1]])])
    assert not network.layers[0](x).any()
    assert network.fit(x, parity, restarts=3) == 1
    assert_array_equal(network(x), parity)
    assert network.layers[0](x).sum(0).tolist() == [8, 8]


def test_training_through_time():
    shown = [np.array(bits)[:, None] for n in range(1, 5) for bits in product([0, 1], repeat=n)]
    network = ramnet.RecurrentNetwork(RAMLayer(2, [[0, 1]]), RAMLayer(1, [[0]]))
    assert network.fit(shown, [[x.sum() % 2] for x in shown], curriculum=4, restarts=3) == 1
    assert [network(np.ones((n, 1)))[0] for n in (100, 101)] == [0, 1]


def test_stages_keep_easier_examples():
    stages = [stage.tolist() for stage in ramnet.stages([3, 1, 9, 1, 5], 2)]
    assert stages == [[0, 1, 3], [0, 1, 2, 3, 4]]


def test_contrastive_training_parts_what_one_pass_confuses():
    x = [[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]] * 2
    targets = [[0, 0], [0, 0], [1, 1], [1, 1]] * 2
    layer = RAMLayer(3, [[0], [0, 1]], "four-level")
    layer.write(x, np.zeros(8, int))
    assert not layer(x).any()
    assert ramnet.train_contrastive(layer, x, targets, margin=1, epochs=5) == 0
    assert_array_equal(layer(x), targets)
