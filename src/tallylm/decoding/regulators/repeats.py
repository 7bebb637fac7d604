"""Whether a Node repeats without reason, which depends on its form.

Words are compared by their stems, so that a loop cannot hide behind a plural or a capital.
"""

import re
from collections import Counter
from collections.abc import Sequence

from tallylm.decoding.regulators.embedders import (
    REPEATED_SHARE,
    content_words,
    repeated_share,
    stems_of,
)
from tallylm.decoding.regulators.layout import MARKER

_STRETCH, _FEWEST_STEMS = 16, 6  # so many words in a row must have so many different stems
_REWORDED_SHARE, _FEWEST_TERMS = 0.8, 4  # of two sentences' terms together, those that both have
_FEWEST_ITEM_WORDS = 5  # a shorter item may be an answer, such as "true", that is given again
_LAPS, _CYCLE_WORDS, _LONGEST_LAP = 3, 24, 200
_NUMBER = re.compile(r"\d+")


def prose_repeats(text: str, earlier: Sequence[str], seen: Counter[tuple[str, ...]]) -> bool:
    """It copies phrases, dwells on a few words, or says an earlier sentence in another order.

    `earlier` has the last Nodes of prose, and `seen` the 4-grams of them all.
    """
    stems = stems_of(text)
    if repeated_share(stems, seen) > REPEATED_SHARE:
        return True
    run = stems_of("".join(earlier[-2:]))[-_STRETCH // 2 :] + stems
    stretches = (run[start : start + _STRETCH] for start in range(len(run) - _STRETCH + 1))
    if any(len(set(stretch)) < _FEWEST_STEMS for stretch in stretches):
        return True
    terms = _terms(text)
    return len(terms) >= _FEWEST_TERMS and any(
        len(terms & other) >= _REWORDED_SHARE * len(terms | other) for other in map(_terms, earlier)
    )


def list_repeats(text: str, before: str) -> bool:
    """An item has just the words of an earlier one of its list, or the list goes round."""
    items: set[frozenset[str]] = set()
    end = 0
    for line in (before + text).split("\n"):
        end += len(line) + 1
        if not (marker := MARKER.match(line)) or line.startswith("#"):
            items = items if not line[:1].strip() else set()
        elif not line.startswith(("  ", "\t")):  # each item may have the same points below it
            stems = frozenset(stems_of(line[marker.end() :]))
            if stems in items and len(stems) >= _FEWEST_ITEM_WORDS and end > len(before) + 1:
                return True
            items.add(stems)
    return data_repeats(text, before)


def data_repeats(text: str, before: str) -> bool:
    """It ends a third lap of the very same words, apart from the numbers of a list."""
    lines = (before + text).split("\n")
    unmarked = (line[marker.end() :] if (marker := MARKER.match(line)) else line for line in lines)
    stems = stems_of("\n".join(unmarked))
    for lap in range(1, min(_LONGEST_LAP, len(stems) // _LAPS) + 1):
        span = max(_LAPS * lap, _CYCLE_WORDS)
        if span <= len(stems) and stems[-span:-lap] == stems[lap - span :]:
            return bool(stems_of(text))
    return False


def _terms(text: str) -> set[str]:
    return {*stems_of(" ".join(content_words(text))), *_NUMBER.findall(text)}
