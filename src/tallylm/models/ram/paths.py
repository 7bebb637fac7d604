"""Walking the tree to each known token: the kernel that scores text and trains the gate."""

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.jit import int64, kernel, subroutine
from tallylm.kernels.memory import read, write
from tallylm.models.ram.gate import COLUMNS, Gate, Learner, backward, forward, logit_row, step
from tallylm.models.ram.neurons import (
    NO_COLUMN,
    OWNER,
    TURN,
    Bench,
    Network,
    gather,
    look_up,
    place_node,
    tally,
)
from tallylm.models.ram.tape import Tape


def floored_log(probs: Array) -> Array:
    """A very long path's product may underflow, and its score must still be finite."""
    logs: Array = np.log(np.maximum(probs, np.finfo(np.float64).tiny))
    return logs


@kernel
def walk_paths(
    network: Network,
    tape: Tape,
    runs: Array,
    bench: Bench,
    probs: Array,
    learner: Learner,
    rate: float,
    tiles_per_step: int,
) -> None:
    """Multiply `probs` by each token's probability, and train the gate if `rate` is positive.

    Paths are laid end to end in the tile, so the gate always runs on full vectors.
    """
    nodes = network.tree.nodes
    used = int64(0)
    bench.cursor[0] = bench.cursor[1] = 0
    while bench.cursor[0] < len(runs):
        for lookup in range(look_up(network, tape, runs, bench)):
            gather(network, tape, bench, lookup)
            position = bench.places[lookup, 0]
            leaf = read(tape.leaves, position)
            node, first, arrived = int64(0), used, False
            while not arrived:
                place_node(network, bench, used, node, used - 1 if used > first else NO_COLUMN)
                low, middle = read(nodes, 4 * node), read(nodes, 4 * node + 1)
                right = leaf >= middle
                arrived = (read(nodes, 4 * node + 2) - middle if right else middle - low) == 1
                node += middle - low if right else 1
                write(bench.columns, OWNER * COLUMNS + used, position)
                write(bench.columns, TURN * COLUMNS + used, right)
                used += 1
                if arrived or used == COLUMNS:
                    tally(network, tape, bench, lookup, first, used)
                if used == COLUMNS:
                    _settle(network.gate, bench, used, probs)
                    if rate > 0:
                        backward(network.gate, bench.tile, learner)
                        learner.steps[1] += 1
                        if learner.steps[1] % tiles_per_step == 0:
                            step(network.gate, learner, rate)
                    first = used = int64(0)
    _settle(network.gate, bench, used, probs)


@subroutine
def _settle(gate: Gate, bench: Bench, used: int, probs: Array) -> None:
    """Run the gate, credit each turn to its token, and leave the errors in the logit row."""
    forward(gate, bench.tile, used)
    logits = logit_row(bench.tile)
    for column in range(used):
        sign = np.float32(2 * read(bench.columns, TURN * COLUMNS + column) - 1)
        taken = 1.0 / (1.0 + np.exp(-sign * read(bench.tile, logits + column)))
        owner = read(bench.columns, OWNER * COLUMNS + column)
        write(probs, owner, read(probs, owner) * taken)
        write(bench.tile, logits + column, sign * (taken - 1.0))
