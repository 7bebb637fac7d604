from collections import Counter, defaultdict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tallylm
from tallylm import ramnet
from tallylm.ramnet import EMPTY, FALSE, TRUE, RAMLayer, RAMNeuron, RAMTable, from_bits, to_bits

from support import write

RNG = np.random.default_rng(0)
ROWS = (RNG.random((3000, 130)) < 0.1).astype(np.uint8)


def test_bits_are_high_first_and_reach_64():
    assert to_bits([6], 4).tolist() == [[0, 1, 1, 0]]
    values = [0, 1, 2**63, 2**64 - 1]
    assert from_bits(to_bits(values, 64)).tolist() == values


def test_ternary_cells_fill_once_and_count_conflicts():
    neuron = RAMNeuron(3, [2, 0])
    assert neuron.write([[1, 0, 0], [1, 1, 0], [0, 0, 1]], [1, 0, 0]) == 1
    probes = [[1, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert neuron.codes(probes).ravel().tolist() == [TRUE, FALSE, EMPTY]
    assert neuron(probes).ravel().tolist() == [1, 0, 0]
    assert neuron.scores(probes, empty=0.5).ravel().tolist() == [1, 0, 0.5]
    neuron.write([1, 0, 0], 0, overwrite=True)
    assert (neuron([1, 0, 0]).tolist(), neuron.memory.conflicts) == ([0], 2)


def test_four_levels_move_one_at_a_time():
    neuron, scores = RAMNeuron(1, [0], "four-level"), []
    for target in (-1, 1, 1, 1, 0, 0, 0, 0, 1):
        neuron.write([1], target)
        scores += neuron.scores([1]).tolist()
    assert scores == [0.25, 0.75, 1, 1, 0.75, 0.25, 0, 0, 0.25]


@pytest.mark.parametrize(("bits", "backend"), [(7, "dense"), (7, "sparse"), (64, "sparse")])
def test_counting_and_bleaching_match_plain_python(bits, backend):
    labels = np.random.default_rng(1).integers(4, size=len(ROWS))
    layer = RAMLayer.random(130, 5, bits, "counting", labels=4, backend=backend)
    layer.write(ROWS[:2000], labels[:2000])
    cells = defaultdict(Counter)
    for row, label in zip(ROWS[:2000], labels, strict=False):
        for neuron, wires in enumerate(layer.wiring):
            cells[neuron, *row[wires]][label] += 1
    probes = ROWS[1900:2100]
    tallies = np.array(
        [
            [
                [cells[n, *row[wires]][label] for label in range(4)]
                for n, wires in enumerate(layer.wiring)
            ]
            for row in probes
        ]
    )
    assert_array_equal(layer.tallies(probes), tallies)

    def bleached(tallies):
        winner = -1
        for threshold in range(tallies.max()):
            votes = (tallies > threshold).sum(0)
            winner = votes.argmax()
            if (votes == votes.max()).sum() == 1:
                break
        return winner

    assert layer.classify(probes).tolist() == list(map(bleached, tallies))


@pytest.mark.parametrize("cells", ["ternary", "four-level", "counting"])
def test_back_ends_agree_and_survive_saving(cells, here):
    wiring = [[], [129], [5, 64, 63, 128], *ramnet.random_wiring(130, 60, 14)]
    targets = np.random.default_rng(2).integers(-1, 2, size=(len(ROWS), len(wiring)))
    results = []
    for backend in ("dense", "sparse"):
        layer = RAMLayer(130, wiring, cells, backend=backend)
        conflicts = layer.write(ROWS[:1500], targets[:1500])
        layer.save("layer.tally")
        layer = ramnet.load("layer.tally")
        conflicts += layer.write(ROWS[1500:2500], targets[1500:2500], overwrite=True)
        results.append((conflicts, layer(ROWS).tolist()))
        layer.erase()
        assert not layer(ROWS).any()
    assert results[0] == results[1]
    assert np.any(results[0][1])


def test_addresses_that_differ_in_any_one_of_64_bits_are_apart():
    neuron, each = RAMNeuron(64, range(64)), np.eye(64, dtype=np.uint8)
    neuron.write(each, np.arange(64) % 2)
    assert neuron(each).ravel().tolist() == [0, 1] * 32
    assert neuron.codes(np.zeros(64)).tolist() == [EMPTY]


@pytest.mark.parametrize(("inputs", "neurons", "bits"), [(10, 4, 3), (10, 7, 9), (64, 2, 64)])
def test_random_wiring_repeats_covers_and_has_no_doubles(inputs, neurons, bits):
    wiring = ramnet.random_wiring(inputs, neurons, bits, seed=3)
    assert_array_equal(wiring, ramnet.random_wiring(inputs, neurons, bits, seed=3))
    assert {len(set(wires)) for wires in wiring.tolist()} == {bits}
    assert np.ptp(np.bincount(wiring.ravel(), minlength=inputs)) <= 1


def test_a_table_abstains_and_saturates():
    table = RAMTable([3, 2**40], 3)
    table.add([[0, 0, 2], [2**39, 2**39, 7]], [1, 2, 0], np.array([2**32 + 5, 9, 1]))
    assert table.best([[0, 2, 1, -1], [2**39, 7, 7, 7]]).tolist() == [1, 0, -1, -1]
    assert table.tallies([0, 2**39]).tolist() == [0, 2**32 - 1, 9]


def test_no_rows_are_no_trouble():
    layer = RAMLayer.random(8, 3, 4)
    assert layer.write(np.zeros((0, 8)), []) == 0
    assert layer(np.zeros((0, 8))).shape == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: RAMLayer(4, [[4]]), "one of the 4 inputs"),
        (lambda: RAMLayer(99, [range(65)]), "0 to 64 bits"),
        (lambda: RAMLayer(99, [range(40)], backend="dense"), "use sparse"),
        (lambda: RAMLayer(4, [[0]], "binary"), "cells are"),
        (lambda: RAMLayer(4, [[0]])([0, 1, 1]), "rows of 4 bits"),
        (lambda: RAMLayer(2, [[0]])([0, 256]), "0 or 1"),
        (lambda: RAMLayer(2, [[0]]).write([[0, 1]], [2]), "from 0 to 1"),
        (lambda: RAMLayer(2, [[0]]).write([[0, 1]], [1, 1]), "one target for each row"),
        (lambda: RAMLayer(2, [[0]]).classify([0, 1]), "counting"),
        (lambda: RAMTable([4], 2).add([4], 0), "outside its size"),
        (lambda: to_bits([16], 4), "from 0 to 15"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(tallylm.OptionError, match=cause):
        mistake()


def test_files_of_other_kinds_are_refused_and_kept(beam, here):
    beam.save("beam.tally")
    neuron = RAMNeuron(1, [0])
    with pytest.raises(tallylm.OptionError, match="would be overwritten"):
        neuron.save(write("notes.txt", "mine"))
    with pytest.raises(tallylm.ModelFileError, match="language model"):
        ramnet.load("beam.tally")
    neuron.save("neuron.tally")
    with pytest.raises(tallylm.ModelFileError, match=r"ramnet\.load"):
        tallylm.load("neuron.tally")
    neuron.memory.widths = [30]
    neuron.save("neuron.tally")
    with pytest.raises(tallylm.ModelFileError, match="altered"):
        ramnet.load("neuron.tally")
