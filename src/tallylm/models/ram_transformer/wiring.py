"""What each counting neuron and each head reads, the defaults, and the same in plain words.

Taps are written as for `ram`: `2` is the token two back, `1-3` the last three, `1:6` the class of
the last token among 64, and `word` a column that is derived from the text.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from tallylm.models.common import read_wiring
from tallylm.models.options import WiringSource
from tallylm.models.ram import wiring as ram
from tallylm.models.ram.counting import Text
from tallylm.models.ram.efforts import token_kind
from tallylm.models.ram.features import HORIZON
from tallylm.models.ram.fields import Field
from tallylm.models.ram.tree import CODE_BITS

KIND = "ram-transformer"
MAX_NEURONS, MAX_LAYERS, MAX_POSITIONS = ram.MAX_NEURONS - 2, 4, 4096

_COLUMN_NAMES = {
    Field.WORD: "the word so far",
    Field.LAST_WORD: "the last word",
    Field.EARLIER_WORD: "the word before last",
    Field.SHAPES: "the pattern of letters and punctuation",
    Field.RARE: "the last uncommon token",
    Field.COLUMN: "the position in the line",
    Field.INDENT: "the start of the line",
    Field.LAST_LINE: "the shape of the line above",
    Field.BRACKETS: "the open brackets",
    Field.BACKDROP: "the word before last, or in an indentation the line above",
}


class Head(NamedTuple):
    """Points at the nearest earlier positions where its taps read what they read now."""

    taps: str
    positions: int
    half_distance: int  # a position this far back counts half


@dataclass(frozen=True)
class Wiring:
    """A table of token frequencies always comes first, and is not listed."""

    tables: tuple[str, ...]
    heads: tuple[Head, ...]
    layers: int = 2  # how often the belief passes through all the neurons

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Wiring":
        """Take a wiring from a file. `ValueError` says what is wrong with it."""
        match {"tables": [], "heads": [], "layers": cls.layers, **stored}:
            case {"tables": [*tables], "heads": [*heads], "layers": int(layers), **rest} if (
                not rest and 1 <= layers <= MAX_LAYERS
            ):
                pass
            case _:
                raise ValueError(
                    f"it takes the lists tables and heads, and 1 to {MAX_LAYERS} layers"
                )
        if len(tables) + len(heads) > MAX_NEURONS:
            raise ValueError(f"it has more than {MAX_NEURONS} tables and heads")
        for taps in tables:
            ram.parse_taps(taps)
        return cls(tuple(tables), tuple(map(_head, heads)), int(layers))

    def settings(self) -> dict[str, Any]:
        heads = list(map(list, self.heads))
        return {"tables": list(self.tables), "heads": heads, "layers": self.layers}

    @cached_property
    def as_ram(self) -> ram.Wiring:
        """The same neurons, for the code that counts and links them."""
        recent = tuple((taps, positions, half, half) for taps, positions, half in self.heads)
        return ram.Wiring(("", *self.tables), recent, ())

    @property
    def stages(self) -> list[int]:
        """The neuron that each stage of the blend reads. The frequencies are neuron 0."""
        return list(range(1, 1 + len(self.tables) + len(self.heads))) * self.layers

    def in_words(self) -> list[str]:
        lines = ["table 0 counts how often each token occurs"]
        for number, taps in enumerate(self.tables, 1):
            once = ", and close repeats only once" * ("once" in taps.lower())
            lines.append(f"table {number} counts the next token by {_read(taps)}{once}")
        for number, (taps, positions, half) in enumerate(self.heads, 1):
            alike = f" that agree on {_read(taps)}" if ram.parse_taps(taps) else ""
            lines.append(
                f"head {number} finds the nearest {positions:,} positions{alike}, and reads the "
                f"next token; one {half:,} back counts half"
            )
        return lines


def _head(head: object) -> Head:
    match head:
        case [str(taps), int(positions), int(half)] if (
            1 <= positions <= MAX_POSITIONS and 1 <= half <= HORIZON
        ):
            ram.parse_taps(taps)
            return Head(taps, int(positions), int(half))
    raise ValueError(
        f"{head!r:.60} is not a head: it takes taps, 1 to {MAX_POSITIONS} positions, and a "
        f"distance from 1 to {HORIZON}"
    )


def _read(neuron: str) -> str:
    """What a neuron's taps read."""
    phrases = []
    taps = sorted({(field, dropped, back) for field, back, dropped in ram.parse_taps(neuron)})
    for (field, dropped, _), run in groupby(
        enumerate(taps), lambda pair: (*pair[1][:2], pair[1][2] - pair[0])
    ):
        near, *others = (tap[2] for _, tap in run)
        if field in _COLUMN_NAMES:
            phrase = _COLUMN_NAMES[Field(field)]
        elif near == 1:
            phrase = f"the last {others[-1]} tokens" if others else "the last token"
        else:
            phrase = (
                f"the tokens {near} to {others[-1]} back" if others else f"the token {near} back"
            )
        bits = f" ({CODE_BITS - dropped} bits)" * bool(dropped)
        phrases.append("the class of " * (field == Field.CODE) + phrase + bits)
    return " and ".join(phrases) or "nothing"


def _wiring(tables: tuple[str, ...], *heads: tuple[str, int, int]) -> Wiring:
    return Wiring(tables, tuple(Head(*head) for head in heads))


_FAR = 65536
_DEFAULTS = {
    "letters": _wiring(
        (
            *("1", "1-2", "1-3", "1-4", "1-6", "1-8", "1-12"),
            *("word 1", "word 1 last_word", "word 1 earlier_word"),
            *("shapes:24 1 brackets:4", "column shapes:4", "1 indent last_line"),
        ),
        ("", 64, 32),
        ("1", 24, 128),
        ("1-2", 24, 512),
        ("1-3", 16, _FAR),
        ("1-4", 16, 512),
        ("1-6", 12, _FAR),
        ("1-10", 8, 512),
        ("1-20", 4, _FAR),
        ("word 1", 24, 512),
        ("column 1", 8, 128),
    ),
    "syllables": _wiring(
        (
            *("once:256", "1 once", "1:7", "1", "1-2:6", "1 2:5", "1-2", "1-3", "1-4", "1-6"),
            *("2", "1 3", "2-3", "shapes:24 1 brackets:4", "column shapes:4", "1 indent last_line"),
        ),
        ("", 1024, 1024),
        ("1:6", 128, 512),
        ("2", 32, 512),
        ("1", 64, 512),
        ("1-2", 32, 512),
        ("1-3", 16, 512),
        ("1-6", 8, 512),
        ("word 1", 16, 512),
        ("", 64, 16),
        ("column 1", 8, 128),
    ),
    "words": _wiring(
        (
            *("once", "1:4", "1:9", "1", "1-2:10", "1 2:6", "1:6 2", "1-2", "1-3", "1-4"),
            *("2", "1 3", "rare", "shapes:16 brackets:4"),
        ),
        ("", 2048, 2048),
        ("1:4", 256, 2048),
        ("1:9", 32, 2048),
        ("2", 32, 2048),
        ("1", 64, 2048),
        ("1-2", 16, 2048),
        ("1-3", 8, 2048),
        ("1-6", 4, 2048),
        ("", 128, 32),
    ),
}


def choose_wiring(source: WiringSource | None, text: Text) -> Wiring:
    if source is None:
        return _DEFAULTS[token_kind(text)]
    return read_wiring(source, KIND, Wiring.restore)
