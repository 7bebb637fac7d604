"""A text coloured by surprise, as a page and for a terminal.

Both colour *units*: tokens, joined wherever they split a grapheme. The page holds the text as it
is, and its numbers as packed columns, which `templates/explanation.js` reads.
"""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import click
import numpy as np

from tallylm._base.arrays import Array, ranges, spans
from tallylm.analysis.explanation import Aside, Details, Explanation, Word
from tallylm.analysis.pages import render, visible, visible_offsets
from tallylm.decoding.regulators.trace import abridged
from tallylm.text.graphemes import opens_grapheme
from tallylm.text.tokenizers import NO_TOKEN

_LEVELS = (1, 2, 4, 7, 11, 16)  # the bits from which each colour starts
# Details cost ten times as much as scores, so a long text gets them for its greatest surprises.
LONG_TEXT, DETAILED_IF_LONG = 150_000, 50_000  # units
_TERMINAL_COLOURS = (None, 230, 229, 222, 215, 209, 203)
_BLOCK, _LONGEST_LINE = 1000, 20_000  # characters; a browser lays out only the blocks in view
_LISTED_ON_PAGE, _LISTED_IN_TERMINAL = 20, 10
_SEARCHED_FOR_POINTERS = 500  # tokens
_RANKED_AT_ONCE = 1 << 13


class _Mark(NamedTuple):
    """What stands between two units."""

    kind: str  # section, prompt or dropped
    title: str = ""
    aside: Aside | None = None


class _Units(NamedTuple):
    firsts: Array  # each unit's first token, and then the number of tokens
    offsets: Array  # likewise in characters
    bits: Array

    @classmethod
    def of(cls, explanation: Explanation) -> "_Units":
        docs, tokenizer = explanation.scored.docs, explanation.scored.model.tokenizer
        offsets = np.append(np.int32(0), explanation.stops)
        # An end marker may have no text, and is still no part of the character before it.
        apart = (offsets[1:] > offsets[:-1]) | (docs.tokens[docs.predicted()] == tokenizer.end)
        opens = np.append(apart & opens_grapheme(explanation.text)[offsets[:-1]], True)
        opens[[0, *(token for token, _ in explanation.sections)]] = True
        firsts = np.flatnonzero(opens)
        bits = np.add.reduceat(explanation.bits, firsts[:-1]).astype(np.float32)
        return cls(firsts.astype(np.int32), offsets[firsts], bits)

    def holding(self, tokens: Array | list[int]) -> Array:
        return np.searchsorted(self.firsts, tokens, "right") - 1

    def marks(self, explanation: Explanation) -> dict[int, list[_Mark]]:
        """By the unit before which they stand."""
        sections = explanation.sections if len(explanation.sections) > 1 else []
        named = sum(bool(title) for _, title in sections) > 1
        listed = [(token, _Mark("section", title * named)) for token, title in sections]
        if explanation.prompt_tokens is not None:
            listed.append((explanation.prompt_tokens, _Mark("prompt", "End of the prompt")))
        for aside in explanation.asides:
            shown = aside._replace(text=abridged(aside.text))
            listed.append((aside.before, _Mark("dropped", f"Dropped: {aside.reason}", shown)))
        marks = defaultdict(list)
        units = np.searchsorted(self.firsts, [token for token, _ in listed]).tolist()
        for unit, (_, mark) in zip(units, listed, strict=True):
            if unit or mark != _Mark("section"):
                marks[unit].append(mark)
        return dict(marks)


def explanation_page(explanation: Explanation) -> str:
    """The text is plain in the page, and its script colours the part that is in view."""
    units = _Units.of(explanation)
    if len(units.bits) > LONG_TEXT:
        detailed = np.sort(np.argpartition(units.bits, -DETAILED_IF_LONG)[-DETAILED_IF_LONG:])
    else:
        detailed = np.arange(len(units.bits))
    tokens = _worst_tokens(explanation, units, detailed)
    columns, data = _detail_columns(explanation.scored.details(tokens))
    packed = {name: _packed(columns.pop(name)) for name in list(columns)}
    for name, column in _columns(explanation, units, detailed, tokens):
        packed[name] = _packed(column)
    noun, listed = _noun(explanation), _distinct_words(explanation, _LISTED_ON_PAGE)
    listed_units = units.holding([word.token for word in listed]).tolist()
    start = "line" if explanation.scored.model.tokenizer.unit == "line" else "text"
    return render(
        "explanation.html",
        "explanation.js",
        title=f"What surprised {explanation.model}",
        summary=[_summary(explanation), *explanation.trace_summary],
        noun=noun,
        levels=_LEVELS,
        words=list(zip(listed, listed_units, strict=True)),
        blocks=_blocks(explanation, units),
        data=data | {"levels": _LEVELS, "noun": noun, "start": start, "columns": packed},
    )


def _worst_tokens(explanation: Explanation, units: _Units, chosen: Array) -> Array:
    """The most surprising token of each of these units."""
    sizes = np.diff(units.firsts)[chosen]
    tokens = ranges(units.firsts[chosen].astype(np.int64), sizes)
    order = np.lexsort((-explanation.bits[tokens], np.repeat(chosen, sizes)))
    worst: Array = tokens[order[np.cumsum(sizes) - sizes]]
    return worst


def _columns(
    explanation: Explanation, units: _Units, detailed: Array, tokens: Array
) -> Iterator[tuple[str, Array]]:
    """The page's columns by unit, one at a time, which keeps a long text's memory low.

    `tokens` has the most surprising token of each unit in `detailed`.
    """
    docs, firsts = explanation.scored.docs, units.firsts[:-1]
    yield "widths", np.diff(visible_offsets(explanation.text, units.offsets))  # in UTF-16 units
    yield "sizes", np.diff(units.firsts)  # in tokens
    yield "bits", units.bits.clip(0, 4e6) * 1000
    yield "spelling", np.add.reduceat(explanation.spelling_bits, firsts).clip(0, 4e6) * 1000
    yield "unknown", np.logical_or.reduceat(explanation.unknown, firsts)
    yield "gaps", np.diff(detailed, prepend=0)  # from one detailed unit to the next
    yield "within", tokens - firsts[detailed]  # which of its tokens the details are about
    yield "history", np.minimum(docs.history()[docs.predicted()][tokens], 255)
    yield "opens", np.cumsum(docs.lengths - docs.given)  # the first token of each later document
    yield "stops", np.unique(units.holding([word.token for word in explanation.words]))


def _detail_columns(details: Details) -> tuple[dict[str, Array], dict[str, Any]]:
    columns = {"alternatives": details.alternatives + 1, "probs": details.alternative_probs * 1000}
    data: dict[str, Any] = {"names": list(map(visible, details.names))}
    if (evidence := details.evidence) is None:
        return columns, data
    parts = spans(len(evidence.attribution), _RANKED_AT_ONCE)
    sources = np.concatenate([details.witnesses(slice(*part)).astype(np.int16) for part in parts])
    weights = np.abs(np.take_along_axis(evidence.attribution, sources, 1))
    if evidence.unit == "bits":  # neurons offset each other, so one's sign says little of its count
        weights /= np.maximum(np.linalg.norm(evidence.attribution, 1, axis=1, keepdims=True), 1e-30)
    columns |= {"sources": sources, "weights": np.nan_to_num(weights) * 100}
    if evidence.counts is not None and evidence.totals is not None:
        for name, tallies in (("counts", evidence.counts), ("totals", evidence.totals)):
            # An occurrence that has faded with age still happened.
            listed = np.take_along_axis(tallies, sources, 1)
            columns[name] = np.ceil(listed - 0.01).astype(np.uint32)
    if evidence.pointers is not None:
        columns["pointers"] = np.take_along_axis(evidence.pointers, sources, 1)
    if evidence.backs_off:
        columns["matched"] = ((evidence.attribution > 0) * np.arange(len(evidence.names))).max(
            axis=1
        )
    sentences = list(map(visible, evidence.sentences or evidence.names))
    return columns, data | {"sentences": sentences, "worded": bool(evidence.sentences)}


def _packed(column: Array) -> tuple[int, str]:
    """Whole numbers: the bytes that each takes, and their planes of bytes, deflated."""
    numbers = (column + 0.5 if column.dtype.kind == "f" else column).ravel().astype(np.uint32)
    width = np.min_scalar_type(int(numbers.max(initial=0))).itemsize
    planes = numbers.astype(f"<u{width}").view(np.uint8).reshape(-1, width).T.tobytes()
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return width, base64.b64encode(deflater.compress(planes) + deflater.flush()).decode()


def _blocks(explanation: Explanation, units: _Units) -> Iterator[list[Any]]:
    """Each is a list of marks and of runs: a first unit, the one after the last, and their text."""
    text, marks, offsets = explanation.text, units.marks(explanation), units.offsets
    sections = {unit for unit, listed in marks.items() if listed[0].kind == "section"}
    breaks = sections | set(_breaks(text, offsets))
    block: list[Any] = []
    for first, last in pairwise(sorted({0, len(units.bits), *breaks, *marks})):
        if first in breaks and block:
            yield block
            block = []
        block += [*marks.get(first, ()), (first, last, text[offsets[first] : offsets[last]])]
    yield [*block, *marks.get(len(units.bits), ())]


def _breaks(text: str, offsets: Array) -> Iterator[int]:
    """The units that start a block: after a line's end, or in a very long line after a word."""
    position = 0
    while (position := position + _BLOCK) < len(text):
        limit = position + _LONGEST_LINE
        end = text.find("\n", position, limit) + 1
        if not end and limit >= len(text):
            return
        position = end or text.rfind(" ", position, limit) + 1 or limit
        yield int(offsets.searchsorted(np.int32(position), "right")) - 1


def explanation_text(explanation: Explanation, colour: bool) -> Iterator[str]:
    """Pieces with ANSI colours: the text, a key, and the most surprising words."""

    def coloured(text: str, level: int) -> str:
        if not (level and colour):
            return text
        colours: Any = {"fg": 16, "bg": _TERMINAL_COLOURS[level]}
        lines = (text[:-1] + " \n" if text.endswith("\n") else text).split("\n")
        return "\n".join(line and click.style(line, **colours) for line in lines)

    text, units = explanation.text, _Units.of(explanation)
    marks, offsets = units.marks(explanation), units.offsets
    levels = np.searchsorted(_LEVELS, units.bits, "right") * colour
    changes = np.flatnonzero(np.diff(levels)) + 1
    for first, last in pairwise(sorted({0, len(levels), *changes.tolist(), *marks})):
        for mark in marks.get(first, ()):
            yield _marked(mark, not first or text[offsets[first] - 1] == "\n")
        yield coloured(visible(text[offsets[first] : offsets[last]]), levels[first])
    closing = marks.get(len(levels), ())
    yield from (_marked(mark, False) for mark in closing)
    key = " ".join(coloured(f" {bits}+ ", level) for level, bits in enumerate(_LEVELS, 1))
    yield "\n" * (2 - (text.endswith("\n") and not closing))
    yield f"{_summary(explanation)}." + f" Surprise in bits: {key}" * colour + "\n"
    yield from (visible(line) + "\n" for line in explanation.trace_summary)
    yield from _word_lines(explanation)
    if explanation.scored.model.has_pointers:
        yield from _pointer_lines(explanation)


def _marked(mark: _Mark, starts_line: bool) -> str:
    title = visible(mark.title)
    if mark.aside:
        return f" [{title}: {click.style(visible(mark.aside.text), dim=True, strikethrough=True)}]"
    if mark.kind == "prompt":
        return f" [{title}]"
    return "\n" * (not starts_line) + (f"==> {title} <==\n" if title else "\n")


def _word_lines(explanation: Explanation) -> Iterator[str]:
    if not (words := _distinct_words(explanation, _LISTED_IN_TERMINAL)):
        return
    text, tokens = explanation.text, np.unique([word.token for word in words])
    details = explanation.scored.details(tokens, evidence=False)
    yield "\nThe most surprising words:\n"
    width = min(max(len(word.text) for word in words), 40)
    for word in words:
        row = np.searchsorted(tokens, word.token)
        ranked = zip(details.alternatives[row, :3], details.alternative_probs[row], strict=False)
        likely = ", ".join(f"{details.names[n]!r} {p:.0%}" for n, p in ranked if n != NO_TOKEN)
        start = explanation.stops[word.token - 1] if word.token else 0
        expected = likely and f"after {text[max(0, start - 24) : start]!r} it expected {likely}"
        yield f"{word.bits:5.1f} bits  {word.text[:40]:{width}}  {expected}".rstrip() + "\n"


def _pointer_lines(explanation: Explanation) -> Iterator[str]:
    """Among the last tokens, those that a head did most to predict."""
    size, lines = len(explanation.bits), []
    chosen = np.arange(max(0, size - _SEARCHED_FOR_POINTERS), size)
    evidence = explanation.scored.details(chosen).evidence
    if evidence is None or evidence.pointers is None:
        return
    names, bits, pointers = evidence.names, evidence.attribution, evidence.pointers
    leading = (pointers > 0) & (bits >= bits.max(axis=1, keepdims=True)) & (bits > 0)
    for row in np.flatnonzero(leading.any(axis=1))[-_LISTED_ON_PAGE:].tolist():
        distances = pointers[row, leading[row]]
        read = explanation.scored.tokens_before(chosen[[row]], distances[None])
        heads = zip(np.flatnonzero(leading[row]).tolist(), read, distances, strict=True)
        where = "; ".join(
            f"{names[head]} at {token!r}, {back:,} back" for head, token, back in heads
        )
        lines.append(f"{explanation.texts[chosen[row]]!r:>6}  {where}\n")
    yield from ["\nWhere the heads pointed, at the last tokens that they decided:\n"] * bool(lines)
    yield from lines


def _noun(explanation: Explanation) -> str:
    tokenizer = explanation.scored.model.tokenizer
    return "word" if tokenizer.spec == "word" else "character" if tokenizer.by_letters else "piece"


def _summary(explanation: Explanation) -> str:
    unknown = f", {count:,} unknown" if (count := int(explanation.unknown.sum())) else ""
    tokens = f"{len(explanation.bits):,} tokens{unknown}"
    return f"{tokens}; {explanation.bits_per_byte:.3f} bits a byte"


def _distinct_words(explanation: Explanation, count: int) -> list[Word]:
    worst: dict[str, Word] = {}
    for word in explanation.words:
        worst.setdefault(word.text, word)
    return list(worst.values())[:count]
