"""What each `--effort` spends on each kind of token: its wiring, trees and training."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm.models.common import read_wiring
from tallylm.models.options import WiringSource
from tallylm.models.ram.counting import Text
from tallylm.models.ram.similarity import Similarity
from tallylm.models.ram.wiring import Wiring

EFFORTS = ("fast", "default", "max")


class Plan(NamedTuple):
    wiring: Wiring
    trees: tuple[Similarity, ...] = (Similarity(),)


_FAR = 65536

LETTERS = Wiring(
    counted=(
        *(
            "1 continuation:3 max:8191",
            "1-2 continuation:4 max:4095",
            "1-3 continuation:6 max:4095",
        ),
        *("1-4 continuation:8 max:2047", "1-6 min max", "1-11 min:3 max"),
        *("word 1 max:4095", "word 1 last_word min max", "word 1 backdrop min max"),
        *("shapes:24 1 brackets:4 min max:4095", "line_shapes:12 line_brackets:4 max:8191"),
        "column shapes:4 max:8191",
    ),
    matches=((8, 3),),
    recent=(
        ("", 96, _FAR, 32),
        ("1", 20, _FAR, 32),
        ("1-2", 20, _FAR, 64),
        ("1-3", 12, _FAR, 128),
        ("1-4", 12, _FAR, 128),
        ("1-6", 8, _FAR, 128),
        ("1-10", 8, _FAR, 128),
        ("1-20", 4, _FAR, 128),
        ("word 1", 20, _FAR, 128),
        ("word 1 last_word", 8, _FAR, 128),
        ("column 1", 8, 4096, 64),
        ("1 indent last_line", 8, _FAR, 256),
    ),
    hidden=(32,),
    plain_hidden=(16,),
    lessons=350_000,
    tallies=1,
)

# In a long text the last letter alone says little, and longer contexts recur.
_FOR_MANY_LETTERS = replace(
    LETTERS,
    counted=(*LETTERS.counted[1:5], "1-9 min:3 max", "1-16 min:3 max", *LETTERS.counted[6:]),
    matches=((10, 4),),
)

SYLLABLES = Wiring(
    counted=(
        *("continuation:1 max:65535", "1 continuation:3 max:4095", "1-2 continuation:4 max:2047"),
        *("1-3 min max", "1-4 min max", "1-7 min:3 max", "word 1 min max:2047"),
        *("1-2:6 continuation:3 max:4095", "1 2:5 min max:2047", "2 continuation:3 max:4095"),
        *("shapes:24 1 brackets:4 min max", "line_shapes:12 line_brackets:4 max:8191"),
    ),
    matches=((5, 3),),
    recent=(
        ("", 2048, 4096, 32),
        ("1", 160, _FAR, 64),
        ("1-2", 64, _FAR, 64),
        ("1-3", 12, _FAR, 128),
        ("1-4", 12, _FAR, 128),
        ("1-6", 8, _FAR, 128),
        ("1-12", 6, _FAR, 128),
        ("2", 24, 4096, 128),
        ("1:6", 64, 4096, 128),
        ("word 1", 12, _FAR, 128),
        ("column 1", 6, 4096, 64),
    ),
    hidden=(48,),
    plain_hidden=(20,),
    lessons=200_000,
    tallies=1,
)

WORDS = Wiring(
    counted=(
        *("", "1", "1-2", "1-3 min max", "2", "1 3 min", "2-3 min"),
        *("1:4", "1:9", "1 2:6", "1:6 2 min", "1-2:5 3:4"),
        *("rare min", "shapes:16 brackets:4", "once"),
    ),
    matches=((3, 1),),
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
    hidden=(64, 32),
    plain_hidden=(32,),
    lessons=400_000,
)

_NEAR_LETTERS = (("1-3", 8, _FAR, 128), ("1-6", 4, _FAR, 128))
_NEAR_WORDS = (("", 192, 2048, 32), ("1", 8, _FAR, 128))
_FAST_LETTERS = Wiring(
    counted=(
        *("1-2 continuation:4 max:4095", "1-4 continuation:7 max:2047", "1-7 min max"),
        *("word 1 max:4095", "word 1 last_word min max", "line_shapes:12 line_brackets:4 max:8191"),
    ),
    recent=_NEAR_LETTERS,
    hidden=(8,),
    lessons=150_000,
    tallies=1,
)
_FAST_SYLLABLES = Wiring(
    counted=(
        *SYLLABLES.counted[:3],
        *("1-4 min max", "word 1 min max:2047", "line_shapes:12 line_brackets:4 max:8191"),
    ),
    matches=SYLLABLES.matches,
    recent=_NEAR_WORDS,
    hidden=(8,),
    lessons=150_000,
    tallies=1,
)
_FAST_WORDS = Wiring(("", "1", "1-2", "1-3", "1:8"), _NEAR_WORDS, (12,), lessons=300_000)
_FEW_LETTERS, _MANY_LETTERS = 300_000, 2_000_000
_FEW_FOR_VECTORS = 150_000


def _at_most(wiring: Wiring, counted: tuple[str, ...]) -> Wiring:
    return Wiring(counted, wiring.recent, (64, 32), 128, 700_000, wiring.matches, (32,))


_MAX_LETTERS = Wiring(
    counted=(
        *LETTERS.counted[:4],
        *("1-3 max:4095", "1-5 continuation:9 max", "1-6 max", "1-8 min max", "1-12 min max"),
        *("word 1 max:4095", "word 1 once max:4095", "word 1 shapes:12 max:4095"),
        *("word 1 last_word max", "word 1 earlier_word max", "last_word max:4095"),
        *(
            "word 1 last_word earlier_word min max",
            "word 1 indent min max",
            "1 indent last_line max",
        ),
        *("shapes:24 1 brackets:4 max:4095", *LETTERS.counted[-2:]),
    ),
    matches=((7, 2), (16, 4)),
    recent=(
        *((taps, recall * 3 // 2, slow, fast) for taps, recall, slow, fast in LETTERS.recent),
        ("word 1 backdrop", 8, _FAR, 256),
        ("word 1 shapes:12", 32, 2048, 512),
        ("shapes:16", 32, _FAR, 256),
        ("column shapes:4", 32, 4096, 256),
    ),
    hidden=(64, 32),
    plain_hidden=(32,),
    lessons=1_200_000,
    tallies=1,
)
_MAX_SYLLABLES = _at_most(
    SYLLABLES,
    (*SYLLABLES.counted, "1:7", "1 3 min", "1 indent last_line", "shapes:16", "once", "1 once"),
)
_MAX_WORDS = _at_most(
    WORDS, (*(taps for taps in WORDS.counted if taps != "1:6 2 min"), "once:256", "1 once")
)

_LETTER_TREES = tuple(map(Similarity, [(1, -1), (-1,), (1, -1, 2, -2), (1,)]))
_WORD_TREE = Similarity((1, -1, 2, -2), spelling=0.7)
_WORD_TREES = (
    Similarity((1, -1, 2, -2), 0.5, 0.7),
    Similarity((-1, -2), 0.5, 0.7),
    Similarity((1, -1), 1.5, 0.5),
    Similarity((1, -1), 0.0, 0.7),
    Similarity((-1, -2, 1), 1.0, 0.7),
)
_PLANS = {
    "letters": (Plan(_FAST_LETTERS), Plan(LETTERS), Plan(_MAX_LETTERS, _LETTER_TREES)),
    "syllables": (Plan(_FAST_SYLLABLES), Plan(SYLLABLES), Plan(_MAX_SYLLABLES, _WORD_TREES)),
    "words": (Plan(_FAST_WORDS), Plan(WORDS, (_WORD_TREE,)), Plan(_MAX_WORDS, _WORD_TREES)),
}


def token_kind(text: Text) -> str:
    """Letters, words, or syllables: subwords, and scripts with thousands of characters."""
    if text.tokenizer.spec == "word":
        return "words"
    beyond_an_alphabet = np.sort(text.counts)[:-256].sum() / text.counts.sum()
    return "syllables" if beyond_an_alphabet > 0.01 else "letters"


def choose_plan(effort: str, wiring: WiringSource | None, text: Text) -> Plan:
    plan = _PLANS[token_kind(text)][EFFORTS.index(effort)]
    if wiring is not None:
        return plan._replace(wiring=read_wiring(wiring, "ram", Wiring.restore))
    if plan.wiring is LETTERS and len(text.counted) < _FEW_LETTERS:
        return Plan(replace(LETTERS, plain_hidden=(24,)))  # small tables leave the time for it
    if plan.wiring is LETTERS and len(text.counted) > _MANY_LETTERS:
        return Plan(_FOR_MANY_LETTERS)
    if plan.wiring.vectors and len(text.counted) < _FEW_FOR_VECTORS:
        return plan._replace(wiring=replace(plan.wiring, vectors=0))
    return plan
