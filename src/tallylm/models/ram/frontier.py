"""Spreading probability over the tree: next-token distributions, and the likeliest tokens."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import int64, kernel, subroutine
from tallylm._kernels.memory import read
from tallylm.models.ram.bench import NO_COLUMN, NODE, Bench, Network
from tallylm.models.ram.fields import fill_fields
from tallylm.models.ram.gate import BLOCK, COLUMNS, forward, logit_row
from tallylm.models.ram.neurons import gather, look_up, place_node, tally
from tallylm.models.ram.tape import Tape, link_addresses
from tallylm.tables.counts import fill_addresses


class Frontier(NamedTuple):
    """Outcomes grow from the start of `ids` and `probs`, and nodes yet to open from their end.

    A token's id is itself, and that of the group under node `n` is `~n`.
    """

    ids: Array
    probs: Array
    masses: Array  # the probability of reaching each column's node
    children: Array  # the column of each column's two children

    @classmethod
    def for_network(cls, network: Network) -> "Frontier":
        size = len(network.tree.tokens)
        children = np.zeros((COLUMNS, 2), np.int64)
        return cls(np.zeros(size, np.int64), np.zeros(size), np.zeros(COLUMNS), children)


@subroutine
def _spread(
    network: Network,
    tape: Tape,
    bench: Bench,
    frontier: Frontier,
    lookup: int,
    root: int,
    floor: float,
    champion: int,
) -> int:
    """Open `root`, and below it each node that reaches `floor`. Return the number of outcomes.

    Given a `champion` token, give up as soon as another token passes `floor`.
    """
    nodes, ids, probs = network.tree.nodes, frontier.ids, frontier.probs
    size, waiting = 0, len(ids) - 1
    ids[waiting], probs[waiting] = root, 1.0
    while waiting < len(ids):
        used = int64(0)
        while waiting < len(ids) and used < COLUMNS:
            place_node(network, bench, used, ids[waiting], int64(NO_COLUMN))
            frontier.masses[used] = probs[waiting]
            waiting += 1
            used += 1
        # The gate costs the same for a few columns as for a block, so descendants fill it.
        room = BLOCK if used <= BLOCK // 2 and floor > 0 else COLUMNS
        for column in range(COLUMNS):
            frontier.children[column, 0] = frontier.children[column, 1] = NO_COLUMN
        heavy = np.float64(network.tree.masses[bench.columns[NODE, 0]]) / BLOCK
        for least in (heavy, heavy / 3, 0.0):  # the commonest descendants first
            column = int64(0)
            while column < used < room:
                node = bench.columns[NODE, column]
                for side in range(2):
                    child = node + (nodes[node, 1] - nodes[node, 0] if side else 1)
                    inner = nodes[node, side + 1] - nodes[node, side] > 1
                    unplaced = used < room and frontier.children[column, side] == NO_COLUMN
                    if inner and unplaced and network.tree.masses[child] >= least:
                        place_node(network, bench, used, child, column)
                        frontier.children[column, side] = used
                        used += 1
                column += 1
        tally(network, tape, bench, lookup, int64(0), used)
        forward(network.gate, bench.tile, used)

        for column in range(used):
            node = bench.columns[NODE, column]
            odds = np.float64(np.exp(read(bench.tile, logit_row(bench.tile) + column)))
            for side in range(2):
                mass = frontier.masses[column] * (odds if side else 1.0) / (1.0 + odds)
                child = node + (nodes[node, 1] - nodes[node, 0] if side else 1)
                if nodes[node, side + 1] - nodes[node, side] == 1:
                    ids[size], probs[size] = network.tree.tokens[nodes[node, side]], mass
                    size += 1
                    if champion >= 0 and mass > floor and ids[size - 1] != champion:
                        return size
                elif frontier.children[column, side] != NO_COLUMN:
                    frontier.masses[frontier.children[column, side]] = mass
                elif mass >= floor:
                    waiting -= 1
                    ids[waiting], probs[waiting] = child, mass
                else:
                    ids[size], probs[size] = ~child, mass
                    size += 1
    return size


@kernel
def find_rivals(
    network: Network,
    tape: Tape,
    runs: Array,
    bench: Bench,
    frontier: Frontier,
    probs: Array,
    past_own: bool,
) -> None:
    """Raise each of `probs` to the probability of a likelier token, if there is one.

    With `past_own` they are the tokens' own, and any likelier token will do. Else it is the best.
    """
    bench.cursor[0] = bench.cursor[1] = 0
    while bench.cursor[0] < len(runs):
        for lookup in range(look_up(network, tape, runs, bench)):
            position = bench.places[lookup, 0]
            if probs[position] <= 0.5:
                gather(network, tape, bench, lookup)
                token, root = int64(tape.tokens[position] if past_own else -1), int64(0)
                size = _spread(network, tape, bench, frontier, lookup, root, probs[position], token)
                for outcome in range(size):
                    if frontier.ids[outcome] >= 0 and frontier.ids[outcome] != token:
                        probs[position] = max(probs[position], frontier.probs[outcome])


@kernel
def list_leaders(
    network: Network,
    tape: Tape,
    runs: Array,
    bench: Bench,
    frontier: Frontier,
    floors: Array,
    found: Array,
    probs: Array,
) -> int:
    """List the tokens that pass each place's floor as `place << 32 | token`, and count them."""
    bench.cursor[0] = bench.cursor[1] = count = done = 0
    while bench.cursor[0] < len(runs):
        for lookup in range(look_up(network, tape, runs, bench)):
            gather(network, tape, bench, lookup)
            floor = floors[done]
            for i in range(
                _spread(network, tape, bench, frontier, lookup, int64(0), floor, int64(-1))
            ):
                if frontier.ids[i] >= 0 and frontier.probs[i] > floor:
                    found[count] = bench.places[lookup, 0] << 32 | frontier.ids[i]
                    probs[count] = frontier.probs[i]
                    count += 1
            done += 1
    return count


@kernel
def next_outcomes(
    network: Network,
    traits: Array,
    tape: Tape,
    last_seen: Array,
    run: Array,
    bench: Bench,
    frontier: Frontier,
    prepared: int,
    root: int,
    floor: float,
) -> int:
    """`_spread` at the one place in `run`. The tape is `prepared` for so many places before."""
    position, lookup = run[0, 0], int64(0)
    if prepared <= position:
        fill_fields(traits, tape.tokens, tape.history, max(prepared - 1, 0), position, tape.fields)
        address = bench.addresses[0][:1]
        for neuron in range(len(tape.links)):
            table = network.gate.neurons - len(network.recall) + neuron
            for place in range(prepared, position + 1):
                fill_addresses(network.taps, table, tape.fields, tape.history, place, address)
                link_addresses(address, place, last_seen[neuron], tape.links[neuron])
        bench.cursor[0] = bench.cursor[1] = 0
        look_up(network, tape, run, bench)
        gather(network, tape, bench, lookup)
    return _spread(network, tape, bench, frontier, lookup, root, floor, int64(-1))
