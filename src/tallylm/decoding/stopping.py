"""Ending a stream of text at a stop string, or at the end of a sentence.

The result does not depend on how the text is cut into pieces.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

_ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Jr Sr Mt vs cf Fig e.g i.e".split()  # noqa: SIM905
_NOT_ABBREVIATED = "".join(rf"(?<!\b{word})" for word in ["[A-Z]", *map(re.escape, _ABBREVIATIONS)])
_CLOSERS = "[\"'”’»)\\]*」』）]*"
_SENTENCE_END = re.compile(
    rf"(?:{_NOT_ABBREVIATED}(?<!^\d)\.|[!?…।؟۔։።]){_CLOSERS}(?=\s)"
    rf"|[。！？]+{_CLOSERS}(?=[^。！？\"'”’»)\]*」』）])",
    re.MULTILINE,
)
_LOOK_BACK = 32  # characters


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string. What could be the start of one is held back."""
    held, longest = "", max(map(len, stops))
    for piece in pieces:
        held += piece
        if found := [(at + len(stop), at) for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)[1]]
            break
        starts = range(max(0, len(held) - longest + 1), len(held))
        safe = next((at for at in starts if any(s.startswith(held[at:]) for s in stops)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def until_sentences(
    pieces: Iterable[str], count: int, prompt: str = "", by_lines: bool = False
) -> Iterator[str]:
    """The text up to the end of so many sentences.

    A sentence also ends with its paragraph or, `by_lines`, with its line.
    """
    breaks = re.compile(r"(?<=\S)(?=[^\S\n]*\n" + (")" if by_lines else r"[^\S\n]*\n)"))
    text = prompt[-_LOOK_BACK:]
    given = last_end = len(text)  # offsets in `text`: what is out, and what is counted
    for piece in pieces:
        text += piece
        start = max(last_end, given - _LOOK_BACK)
        ends = {m.end() for each in (_SENTENCE_END, breaks) for m in each.finditer(text, start)}
        for end in sorted(end for end in ends if end > last_end):
            count, last_end = count - 1, end
            if not count:
                yield from filter(None, [text[given:end]])
                return
        safe = len(text.rstrip())  # white space may turn out to follow the end
        if safe > given:
            yield text[given:safe]
            given = safe
    yield from filter(None, [text[given:]])
