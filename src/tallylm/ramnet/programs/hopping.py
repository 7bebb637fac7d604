"""A head that hops from record to record, where a prompt is a list of records of a few forms.

Sentences, rows of a table and `key=value` pairs are all such records. They are told by their
separator, and the last is the query.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.programs.heads import Head
from tallylm.ramnet.programs.hops import hop_in_words, wire_in_words
from tallylm.ramnet.programs.sentences import HopReader
from tallylm.ramnet.programs.stream import EDGE, Column, Ids, Stream, Words

_SEPARATORS_TRIED, _PROBES = 8, 1000
_MOST_EXAMPLES, _LONGEST_RECORD = 2000, 16
_MOST_NOVELTY = 0.9  # the share of all symbols that stand in the first copy of their record
_NATS_A_NEURON, _NATS_A_CELL = 20.0, 0.5
_NAMING_WORDS = 3


def _records(prompt: Ids, separator: int) -> list[tuple[int, ...]]:
    return [tuple(run) for cut, run in groupby(prompt, separator.__eq__) if not cut] or [()]


@dataclass(frozen=True)
class Hopping(Head):
    separator: int
    reader: HopReader
    cells: int

    @property
    def price(self) -> float:
        return _NATS_A_NEURON * len(self.reader.neurons) + _NATS_A_CELL * self.cells

    @classmethod
    def fitted(
        cls, prompts: Sequence[Ids], answers: Sequence[Ids], deadline: Deadline
    ) -> "Hopping | None":
        """None unless some separator cuts the prompts into short records that recur."""
        probes = prompts[:: math.ceil(len(prompts) / _PROBES)]
        counts = Counter(symbol for prompt in probes for symbol in prompt)
        tried = [symbol for symbol, _ in counts.most_common(_SEPARATORS_TRIED)]
        novelty, separator = min(((_novelty(probes, s), s) for s in tried), default=(1, EDGE))
        if novelty > _MOST_NOVELTY * counts.total() or separator == EDGE:
            return None
        reader, stories = HopReader(), [_records(p, separator) for p in prompts[:_MOST_EXAMPLES]]
        with suppress(OptionError):  # the answers are too many to recall
            reader.learn(stories, answers[:_MOST_EXAMPLES], deadline)
            return cls(separator, reader, sum(_written(table) for *_, table in reader.neurons))
        return None

    def run(self, stream: Stream) -> tuple[Array, Array]:
        """For each step, where the last hop ended and the symbol of the answer."""
        stories = [_records(prompt, self.separator) for prompt in stream.prompts]
        positions, symbols = stream.right[stream.offsets[stream.step_example]], stream.targets * 0
        cuts = (stream.tokens == self.separator) | (stream.tokens == EDGE)
        starts = np.flatnonzero(~cuts & np.roll(cuts, 1))
        firsts = np.searchsorted(starts, stream.offsets)
        for n, (answer, end) in enumerate(zip(*self.reader.read(stories), strict=True)):
            steps, record = range(*stream.step_offsets[n : n + 2]), stories[n][end]
            for step, symbol in zip(steps, answer or (), strict=False):
                symbols[step] = symbol
                if record:
                    within = record.index(symbol) if symbol in record else 0
                    positions[step] = starts[firsts[n] + end] + within
        return positions, symbols

    def write(self, stream: Stream) -> Array:
        return self.run(stream)[0]

    def definition(self, words: Words) -> list[str]:
        classes, names = self.reader.classes, {}
        for kind in dict.fromkeys(kind for kind, _ in classes.slots):
            members = classes.members(kind)
            shown = [*map(words.symbol, members[:_NAMING_WORDS]), "..."]
            names[kind] = "{" + " ".join(shown[: len(members)]) + "}"
        slots = ["second " * rank + names[kind] for kind, rank in classes.slots]
        cut = words.symbol(self.separator)
        lines = [f"{self.phrase(words)} hops over the sentences between {cut}, from the last."]
        for number, (hops, wiring, table) in enumerate(self.reader.neurons, 1):
            route = ", then ".join(hop_in_words(hop, slots) for hop in hops) or "nowhere"
            reads = "; ".join(wire_in_words(wire, slots, names) for wire in wiring) or "nothing"
            lines += [f"  route {number} goes {route}"]
            lines += [f"    its {_written(table):,} cells are addressed by {reads}"]
        return [*lines, "  the surest cell copies a word of the last sentence, or gives an answer"]


def _written(table: RAMTable) -> int:
    return int(table.memory.contents.reshape(-1, table.memory.labels).any(1).sum())


def _novelty(prompts: Sequence[Ids], separator: int) -> float:
    """The symbols that it takes to list each distinct record once, and then to name each use."""
    records = [record for prompt in prompts for record in _records(prompt, separator)]
    if len(records) < 2 * len(prompts) or max(map(len, records)) > _LONGEST_RECORD:
        return math.inf
    return sum(map(len, set(records))) + len(records)


@dataclass(frozen=True)
class Recalled(Column):
    head: Hopping

    nats = 0.0
    holds_symbols = True

    def write(self, stream: Stream) -> Array:
        return self.head.run(stream)[1]

    def phrase(self, words: Words) -> str:
        return f"what {self.head.phrase(words)} finds"
