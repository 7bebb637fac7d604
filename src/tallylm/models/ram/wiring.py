"""Wirings: which parts of the context each neuron reads.

A neuron is written as its taps. `2` is the token two back, `1-3` the last three, `1-3:4` the
first four code bits of each of them, `word` a derived field and `shapes:12` its first 12 bits.
With `once`, a table does not count what it has just seen: `once:256` within 256 tokens.
With `continuation:4`, it counts a token once for each distinct run of 4 tokens that it followed.
With `min:2`, it forgets the contexts that it has seen fewer than 2 times. With `max:511`, it
scales a context's counts down to that total, which keeps its entries short.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm.models.ram.fields import Field
from tallylm.models.ram.mixer import Mixer
from tallylm.models.ram.neurons.vectors import MAX_WIDTH
from tallylm.models.ram.text_index import MAX_LENGTH
from tallylm.models.ram.tree import CODE_BITS
from tallylm.tables.counts import Tap, Taps

MAX_NEURONS = 1024
MAX_TAPS = 1024
MAX_DISTANCE = 1024
MAX_RECALL = 1 << 16
SETTINGS = ("once", "continuation", "min", "max")  # written like taps, but they read nothing
_ONCE_WITHIN, _MOST_COUNTED = 4096, 511
_PART = re.compile(r"(?:([a-z_]+)|(\d{1,9})(?:-(\d{1,9}))?)(?::(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Wiring:
    """`recent` gives, with each recency neuron's taps, how many occurrences it recalls and the
    distances at which they count half in its slow and its fast tally."""

    counted: tuple[str, ...]
    recent: tuple[tuple[str, int, float, float], ...]
    hidden: tuple[int, ...]  # the mixer's layers
    vectors: int = 0  # the width of the vector neuron, if there is one
    lessons: int = 450_000  # the tokens that the mixer learns from; twice as many without recency
    matches: tuple[tuple[int, int], ...] = ()  # each match model's order, and its index's stride
    plain_hidden: tuple[int, ...] = ()  # the layers of the mixer without recency, if they differ
    tallies: int = 2  # from each neuron but the caches, which always give two

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Wiring":
        """Take a wiring from a file. `ValueError` says what is wrong with it."""
        defaults = {"recent": [], "vectors": 0, "matches": [], "plain_hidden": [], "tallies": 2}
        match {**defaults, "lessons": cls.lessons, **stored}:
            case {
                "counted": [*counted],
                "recent": [*recent],
                "hidden": [*hidden],
                "vectors": int(vectors),
                "lessons": int(lessons),
                "matches": [*matches],
                "plain_hidden": [*plain_hidden],
                "tallies": 1 | 2 as tallies,
                **rest,
            } if not rest:
                pass
            case _:
                raise ValueError(
                    "it takes the lists counted, recent, matches, hidden and plain_hidden, "
                    "the numbers vectors and lessons, and 1 or 2 tallies"
                )
        if not (counted and len(counted) + len(recent) + len(matches) < MAX_NEURONS):
            raise ValueError(f"it needs a counted neuron, and fewer than {MAX_NEURONS} in all")
        for layers in (hidden, plain_hidden):
            if len(layers) > 8 or not all(size in range(4, 1025, 4) for size in layers):
                raise ValueError("hidden takes up to 8 multiples of 4, each up to 1024")
        if vectors not in range(0, MAX_WIDTH + 1, 16):
            raise ValueError(f"vectors takes a multiple of 16, up to {MAX_WIDTH}")
        if not 1000 <= lessons <= 10**8:
            raise ValueError("lessons takes 1,000 to 100,000,000 tokens")
        for neuron in counted:
            parse_taps(neuron)
        return cls(
            tuple(counted),
            tuple(map(_recent, recent)),
            tuple(map(int, hidden)),
            vectors,
            lessons,
            tuple(map(_match, matches)),
            tuple(map(int, plain_hidden)),
            int(tallies),
        )

    @property
    def lasting(self) -> int:
        """The neurons that speak without recency: the tables, the vectors, then the matches."""
        return len(self.counted) + bool(self.vectors) + len(self.matches)

    @property
    def neurons(self) -> int:
        return self.lasting + len(self.recent)

    def mixer(self, recency: bool, coarse: bool = True) -> Mixer:
        """One of the right shape, with weights of zero."""
        single = self.lasting * (self.tallies == 1)
        if recency:
            return Mixer.shaped(self.neurons, self.hidden, single, coarse)
        return Mixer.shaped(self.lasting, self.plain_hidden or self.hidden, single, coarse)

    @property
    def reach(self) -> int:
        """The farthest tap."""
        return int(self.taps.wires[:, 1].max(initial=0))

    @cached_property
    def taps(self) -> Taps:
        untapped = [""] * (self.lasting - len(self.counted))
        neurons = [*self.counted, *untapped, *(taps for taps, *_ in self.recent)]
        return Taps.of([parse_taps(neuron) for neuron in neurons])

    @cached_property
    def recall(self) -> Array:
        return frozen(np.reshape([numbers for _, *numbers in self.recent], (-1, 3)), np.float32)

    def once_within(self, table: int) -> int:
        """The distance within which a table does not count the same thing again."""
        return self._setting(table, "once", _ONCE_WITHIN)

    def continuation(self, table: int) -> int:
        """If not 0, a table counts a token once for each distinct run of so many before it."""
        return min(self._setting(table, "continuation", 1), MAX_DISTANCE)

    def count_limits(self, table: int) -> tuple[int, int]:
        """The least total of a row that a table keeps, and the most; 0 for no limit."""
        return self._setting(table, "min", 2), self._setting(table, "max", _MOST_COUNTED)

    def _setting(self, table: int, word: str, default: int) -> int:
        parts = (part.partition(":") for part in self.counted[table].lower().split())
        return max((int(n or default) for name, _, n in parts if name == word), default=0)


def _match(neuron: object) -> tuple[int, int]:
    match neuron:
        case [int(order), int(stride)] if 1 <= order <= MAX_LENGTH and 1 <= stride <= MAX_DISTANCE:
            return int(order), int(stride)
    raise ValueError(
        f"{neuron!r:.60} is not a match model: it takes an order from 1 to {MAX_LENGTH}, and a "
        f"stride from 1 to {MAX_DISTANCE}"
    )


def _recent(neuron: object) -> tuple[str, int, float, float]:
    match neuron:
        case [str(taps), int(recall), int(slow) | float(slow), int(fast) | float(fast)] if (
            1 <= recall <= MAX_RECALL and 1 <= slow <= 1e9 and 1 <= fast <= 1e9
        ):
            parse_taps(taps)
            return taps, recall, slow, fast
    raise ValueError(
        f"{neuron!r:.60} is not a recency neuron: it takes taps, a recall from 1 to "
        f"{MAX_RECALL}, and two distances"
    )


def parse_taps(neuron: str) -> list[Tap]:
    if not isinstance(neuron, str):
        raise ValueError(f"{neuron!r:.60} is not a neuron: its taps stand in quotes")
    taps = []
    for part in neuron.split():
        match = _PART.fullmatch(part.lower())
        name, first, last, bits = match.groups() if match else ("?", None, None, None)
        if name in SETTINGS:
            continue
        field = Field.__members__.get(name.upper()) if name else Field.CODE if bits else Field.TOKEN
        distances = range(int(first or 1), int(last or first or 1) + 1)
        dropped = CODE_BITS - int(bits or CODE_BITS)
        inside = 1 <= distances.start < distances.stop <= MAX_DISTANCE + 1
        if field is None or not (inside and 0 <= dropped < CODE_BITS):
            raise ValueError(f"{part!r:.60} is not a tap")
        taps += [Tap(int(field), distance, dropped) for distance in distances]
        if len(taps) > MAX_TAPS:
            raise ValueError(f"a neuron has at most {MAX_TAPS} taps")
    return taps
