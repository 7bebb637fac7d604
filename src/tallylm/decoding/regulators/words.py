"""Words, anchors, repeats, and where a Node ends."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer

from tallylm.errors import require

FEWEST_WORDS, MOST_WORDS = 6, 36
MOST_ANCHORS = 12
REPEATED_SHARE = 0.3
_SYMBOL_SHARE = 0.2  # English prose has about 0.03
_SYMBOLS = frozenset(string.punctuation + string.digits)
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # each such character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])+")
_CONTENT = re.compile(rf"[\u3400-\u9fff]{{2}}|[\u30a1-\u30ff]{{2,}}|[^\W{_UNSPACED}]{{3,}}")
_ENDED = re.compile(r"(?<!\b[A-Z])(?<!\b(?:Mr|Dr|St|vs))(?<!\bMrs)[.!?…।] ?[\"'”’)\]*]*$")
_ENDED_AT_ONCE = re.compile(r"(?:\n|[。！？][」』”）]?)$")
_FUNCTION_WORDS = """
about above after again against all also although among and another any are around because been
before being below between both but can cannot could describe did didn does doesn doing don down
during each either even ever every explain few for from further get give had has have having her
here hers herself him himself his how however into isn its itself just let like made make many may
might more most much must myself name neither nor not now off often once one only other our ours
out over own per please same say shall she should since some such tell than that the their theirs
them themselves then there these they this those though through thus too two under unk until upon
use used very was wasn were what when where whether which while who whom whose why will with
within without would write yet you your yours yourself
"""
_COMMON = frozenset(_FUNCTION_WORDS.split())


class Anchor(NamedTuple):
    text: str
    stems: tuple[str, ...]

    def stands_in(self, stems: Sequence[str]) -> bool:
        return self.stems in grams(stems, len(self.stems))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word[:64]))


def stems_of(text: str) -> list[str]:
    return list(map(_stem, words_of(text)))


def content_words(text: str) -> list[str]:
    return [word for word in _CONTENT.findall(text) if word.casefold() not in _COMMON]


def anchors_of(request: str, given: Sequence[str]) -> list[Anchor]:
    """The caller's, or the request's commonest content words, and of those the latest."""
    if given:
        require(len(given) <= 256, "give at most 256 anchors")
        anchors = [Anchor(text.strip(), tuple(stems_of(text))) for text in given]
        require(all(anchor.stems for anchor in anchors), "an --anchor must hold a word")
        return list({anchor.stems: anchor for anchor in anchors}.values())
    found = [Anchor(word, tuple(stems_of(word))) for word in reversed(content_words(request))]
    spelled: dict[tuple[str, ...], Anchor] = {}
    for anchor in reversed(found):
        spelled.setdefault(anchor.stems, anchor)
    counts = Counter(anchor.stems for anchor in found)
    chosen = {stems for stems, _ in counts.most_common(MOST_ANCHORS)}
    return [anchor for stems, anchor in spelled.items() if stems in chosen]


def grams(words: Sequence[str], size: int = 4) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def repeated_share(words: Sequence[str], earlier: Counter[tuple[str, ...]]) -> float:
    """The share of the words' 4-grams that stood earlier, or earlier among them."""
    own = list(grams(words))
    return 1 - sum(earlier[gram] <= 0 for gram in set(own)) / len(own) if own else 0.0


def is_symbolic(text: str) -> bool:
    """Whether it has the digits and punctuation of data or code, not of prose."""
    return sum(letter in _SYMBOLS for letter in text) > _SYMBOL_SHARE * len(text.strip())


def are_formulaic(passages: Sequence[Sequence[str]]) -> bool:
    """Whether Nodes such as these repeat or open alike as a rule, as records and logs do."""
    repeats, openings = 0, Counter[str]()
    for passage in passages:
        earlier = Counter[tuple[str, ...]]()
        for words in map(words_of, passage):
            repeats += repeated_share(words, earlier) > REPEATED_SHARE
            earlier.update(grams(words))
        openings.update(text.lstrip()[:1] for text in passage)
    nodes, signs = openings.total(), [n for first, n in openings.items() if not first.isalpha()]
    return repeats > nodes / 4 or max(signs, default=0) > nodes * 3 / 4


def ends_node(text: str, following: str) -> bool:
    """Whether a Node ends between these two. Most sentences end only before white space."""
    if not (following[:1].isspace() or _ENDED_AT_ONCE.search(text[-2:])):
        return bool(following) and following[0] >= "\u0e00" and len(words_of(text)) >= MOST_WORDS
    closes = _ENDED.search(text[-10:]) or _ENDED_AT_ONCE.search(text[-2:])
    least = FEWEST_WORDS if closes else MOST_WORDS
    return len(text) >= least and len(words_of(text)) >= least
