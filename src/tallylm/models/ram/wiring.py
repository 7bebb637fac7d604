"""Wirings: which parts of the context each neuron reads, and the defaults.

A neuron is written as its taps. `2` is the token two back, `1-3` the last three, `1-3:4` the
first four code bits of each of them, `word` a derived field and `shapes:12` its first 12 bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tallylm.arrays import Array, frozen
from tallylm.models.ram.fields import Field
from tallylm.models.ram.tree import CODE_BITS
from tallylm.tables.addresses import Tap, Taps
from tallylm.text.tokenizers import Tokenizer

MAX_NEURONS = 1024
MAX_DISTANCE = 1024
MAX_RECALL = 1 << 16


@dataclass(frozen=True)
class Wiring:
    """`recent` gives, with each recency neuron's taps, how many occurrences it recalls and the
    distances at which they count half in its slow and its fast tally."""

    counted: tuple[str, ...]
    recent: tuple[tuple[str, int, float, float], ...]
    hidden: tuple[int, ...]  # the gate's layers

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Wiring":
        wiring = cls(*(tuple(stored[name]) for name in ("counted", "recent", "hidden")))
        if not (wiring.counted and wiring.neurons <= MAX_NEURONS and len(wiring.hidden) <= 8):
            raise ValueError("the wiring has an impossible size")
        return wiring

    @property
    def neurons(self) -> int:
        return len(self.counted) + len(self.recent)

    @property
    def reach(self) -> int:
        """The farthest tap."""
        return int(self.taps.wires[:, 1].max(initial=0))

    @cached_property
    def taps(self) -> Taps:
        neurons = [*self.counted, *(taps for taps, *_ in self.recent)]
        return Taps.of([parse_taps(neuron) for neuron in neurons])

    @cached_property
    def recall(self) -> Array:
        recall = np.array([numbers for _, *numbers in self.recent], np.float32).reshape(-1, 3)
        if not ((recall >= 1).all() and (recall[:, 0] <= MAX_RECALL).all()):
            raise ValueError("a recency neuron is out of range")
        return frozen(recall, np.float32)


def parse_taps(neuron: str) -> list[Tap]:
    taps = []
    for part in neuron.split():
        name, _, bits = part.partition(":")
        dropped = CODE_BITS - int(bits or CODE_BITS)
        if name.upper() in Field.__members__:
            field, first, last = Field[name.upper()], 1, 1
        else:
            field = Field.CODE if bits else Field.TOKEN
            first, last = int(name.split("-")[0]), int(name.split("-")[-1])
        if not (1 <= first <= last <= MAX_DISTANCE and 0 <= dropped < CODE_BITS):
            raise ValueError(f"{part!r} is not a tap")
        taps += [Tap(int(field), distance, dropped) for distance in range(first, last + 1)]
    return taps


_FAR = 65536

LETTERS = Wiring(
    counted=(
        *("", "1", "1-2", "1-3", "1-4", "1-6", "1-8", "1-12", "1-28"),
        *("word 1", "word 1 last_word", "word 1 earlier_word"),
        *("shapes:24 1 brackets:4", "column shapes:4", "1 indent last_line"),
    ),
    recent=(
        ("", 128, _FAR, 32),
        ("1", 24, _FAR, 32),
        ("1-2", 24, _FAR, 64),
        ("1-3", 16, _FAR, 128),
        ("1-4", 16, _FAR, 128),
        ("1-6", 12, _FAR, 128),
        ("1-10", 8, _FAR, 128),
        ("1-20", 4, _FAR, 128),
        ("word 1", 24, _FAR, 128),
        ("word 1 last_word", 8, _FAR, 128),
        ("column 1", 8, 4096, 64),
    ),
    hidden=(32,),
)

SYLLABLES = Wiring(
    counted=(
        *("", "1", "1-2", "1-3", "1-4", "1-6", "1-10", "1-22"),
        *("2", "1 3", "2-3", "1:7", "1-2:6", "1 2:5"),
        *("word 1", "shapes:24 1 brackets:4", "column shapes:4", "1 indent last_line"),
    ),
    recent=(
        ("", 2048, 2048, 32),
        ("1", 64, _FAR, 64),
        ("1-2", 32, _FAR, 64),
        ("1-3", 16, _FAR, 128),
        ("1-4", 16, _FAR, 128),
        ("1-6", 12, _FAR, 128),
        ("1-12", 8, _FAR, 128),
        ("2", 32, 4096, 128),
        ("1:6", 128, 4096, 128),
        ("word 1", 16, _FAR, 128),
        ("column 1", 8, 4096, 64),
    ),
    hidden=(64,),
)

WORDS = Wiring(
    counted=(
        *("", "1", "1-2", "1-3", "1-4", "1-8", "2", "3", "1 3", "2-3"),
        *("1:4", "1:9", "1-2:10", "1 2:6", "1:6 2", "1-2:5 3:4"),
        *("rare", "shapes:16 brackets:4"),
    ),
    recent=(
        ("", 3072, 2048, 32),
        ("1", 64, 8192, 128),
        ("1-2", 16, _FAR, 128),
        ("1-3", 8, _FAR, 128),
        ("1-6", 4, _FAR, 128),
        ("2", 32, 4096, 128),
        ("1:9", 32, 4096, 128),
        ("1:4", 256, 4096, 128),
        ("rare", 16, 4096, 128),
    ),
    hidden=(96, 48),
)


def default_wiring(tokenizer: Tokenizer, counts: Array) -> Wiring:
    """By the kind of token. Subwords, and scripts with thousands of characters, are syllables."""
    if tokenizer.spec == "word":
        return WORDS
    beyond_an_alphabet = np.sort(counts)[:-256].sum() / counts.sum()
    return SYLLABLES if beyond_an_alphabet > 0.01 else LETTERS
