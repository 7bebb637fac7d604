"""Which neurons decided a token, and what they had counted."""

import re

import numpy as np

from tallylm.arrays import Array, offsets_of
from tallylm.models.leaders import context_name
from tallylm.models.ram.gate import COLUMNS
from tallylm.models.ram.paths import Walk, walk_paths
from tallylm.models.ram.reading import Reader
from tallylm.models.ram.wiring import Wiring


def neuron_names(wiring: Wiring, recency: bool) -> list[str]:
    def name(taps: str) -> str:
        plain = re.fullmatch(r"(1|1-(\d+))?", taps)
        return context_name(int(plain[2] or plain[1] or 0)) if plain else taps

    recent = [f"recent: {name(taps)}" for taps, *_ in wiring.recent]
    return [*map(name, wiring.counted), *["vectors"] * bool(wiring.vectors), *recent * recency]


def testimony(reader: Reader, span: tuple[int, int]) -> Array:
    """`[3, tokens, neurons]`: bits given to the token, its tally, and that of the whole row.

    A turn's log odds are a sum over the neurons. What the turn gains on a coin toss is shared
    among them in the same proportions.
    """
    network, tokens = reader.network, reader.tape.tokens[slice(*span)]
    gate, turns = network.gate, network.tree.paths(tokens)[2]
    rows = len(reader.bench.tile)
    record = np.empty((len(turns) // COLUMNS + 1, 2, rows, COLUMNS), np.float32)
    runs, probs = np.array([[*span, reader.recency]]), np.ones(len(tokens))
    walk = Walk.plain(network.tree.leaves[tokens], record)
    walk_paths(network, reader.tape, runs, reader.bench, probs, walk)

    def read(stage: int, chosen: Array) -> Array:
        return record[:, stage, chosen].swapaxes(1, 2).reshape(-1, len(chosen))[: len(turns)]

    left, right, second, _ = np.array([gate.rows_of(n) for n in range(gate.neurons)]).T
    signs, weights = 2.0 * turns[:, None] - 1, gate.weight_row
    flips, logits = np.hsplit(read(1, np.array([rows - 2, rows - 1])) * signs, 2)
    terms = flips * sum(read(1, own) * read(1, weights + own) for own in (left, second))
    logits[np.abs(logits) < 1e-4] = 1e-4
    gains = (1 - np.logaddexp(0, -logits) / np.log(2)) / logits
    offsets = offsets_of(network.tree.depths()[tokens])
    lefts, rights, last = read(0, left), read(0, right), offsets[1:] - 1
    own = np.where(turns[last, None], rights[last], lefts[last])
    bits = np.add.reduceat(terms * gains, offsets[:-1])
    return np.array([bits, own, (lefts + rights)[offsets[:-1]]], np.float32)
