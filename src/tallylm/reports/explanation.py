"""A text coloured by surprise."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import click
import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.regulators.trace import abridged
from tallylm.evaluation.explaining import Aside, Explanation
from tallylm.reports.pages import macro, render, visible

_LEVELS = (1, 2, 4, 7, 11, 16)  # bits
_TERMINAL_COLOURS = (None, 230, 229, 222, 215, 209, 203)
_BLOCK, _LONGEST_BLOCK = 500, 5000  # a browser lays out only the blocks in view
_LISTED = 10


def _levels(explanation: Explanation) -> list[int]:
    levels: list[int] = np.searchsorted(_LEVELS, explanation.bits, "right").tolist()
    return levels


def _asides(explanation: Explanation) -> dict[int, list[Aside]]:
    asides = defaultdict(list)
    for aside in explanation.asides:
        asides[aside.before].append(aside._replace(text=abridged(aside.text)))
    return asides


def _summary(explanation: Explanation) -> str:
    unknown = f", {count:,} unknown" if (count := int(explanation.unknown.sum())) else ""
    tokens = f"{len(explanation.texts):,} tokens{unknown}"
    return f"{tokens}; {explanation.bits_per_byte:.3f} bits a byte"


def explanation_page(explanation: Explanation) -> str:
    token, dropped = (macro("tokens.html", name) for name in ("token", "dropped"))
    marked = cache(lambda text, level: str(token(text, level)))  # few tokens are new
    blocks: list[list[str]] = [[]]
    asides, texts = _asides(explanation), explanation.texts
    for place, (text, level) in enumerate(zip(texts, _levels(explanation), strict=True)):
        if place in asides:
            blocks[-1] += map(dropped, asides.pop(place))
        blocks[-1].append(marked(text, level))
        full = len(blocks[-1]) >= (_BLOCK if text.endswith("\n") else _LONGEST_BLOCK)
        if full and place + 1 < len(texts):
            blocks.append([])
    blocks[-1] += (dropped(aside) for own in asides.values() for aside in own)
    return render(
        "explanation.html",
        "explanation.js",
        title=explanation.model,
        summary=[_summary(explanation), *explanation.trace_summary],
        levels=_LEVELS,
        blocks=map("".join, blocks),
        data=_page_data(explanation),
    )


def _page_data(explanation: Explanation) -> dict[str, Any]:
    """Flat lists of whole numbers, which keep the page small."""

    def whole(values: Array, scale: float = 1) -> Array:
        numbers: Array = np.nan_to_num(values * scale).round().astype(np.int64).ravel()
        return numbers

    data = {
        "bits": whole(explanation.bits, 100),
        "logs": whole(-np.log2(np.maximum(explanation.probs, 1e-300)), 10_000),
        "unknown": np.flatnonzero(explanation.unknown).tolist(),
        "names": list(map(visible, explanation.names)),
        "alternatives": whole(explanation.alternatives),
        "chances": whole(explanation.alternative_probs, 1000),
    }
    if evidence := explanation.evidence:
        chosen = explanation.witnesses()
        sources = list(map(visible, evidence.names))
        data |= {"sources": sources, "unit": evidence.unit, "witnesses": whole(chosen)}
        for name, scale in (("say", 100), ("own", 10), ("totals", 10)):
            if (column := getattr(evidence, name)) is not None:
                data[name] = whole(np.take_along_axis(column, chosen, 1), scale)
    return data


def explanation_text(explanation: Explanation, colour: bool) -> Iterator[str]:
    """Pieces with ANSI colours: the text, a key, and the most surprising tokens."""

    def coloured(text: str, level: int) -> str:
        if not (level and colour):
            return text
        colours: Any = {"fg": 16, "bg": _TERMINAL_COLOURS[level]}
        lines = (text[:-1] + " \n" if text.endswith("\n") else text).split("\n")
        return "\n".join(line and click.style(line, **colours) for line in lines)

    asides, levels = _asides(explanation), _levels(explanation)
    for place, (text, level) in enumerate(zip([*explanation.texts, ""], [*levels, 0], strict=True)):
        for aside in asides.get(place, ()):
            struck = click.style(visible(aside.text), dim=True, strikethrough=True)
            yield f" [{visible(aside.gate)}: {struck}]"
        yield coloured(visible(text), level)
    key = " ".join(coloured(f" {bits}+ ", level) for level, bits in enumerate(_LEVELS, 1))
    yield "\n" * (2 - explanation.texts[-1].endswith("\n"))
    yield f"{_summary(explanation)}." + f" Surprise in bits: {key}" * colour + "\n"
    yield from (visible(line) + "\n" for line in explanation.trace_summary)
    places = np.argsort(-explanation.bits, kind="stable")[:_LISTED].tolist()
    yield "\n bits  after, token, and what was likeliest\n"
    for place, record in zip(places, explanation.records(places), strict=True):
        before = "".join(explanation.texts[max(0, place - 24) : place])[-24:]
        likely = ", ".join(f"{name!r} {prob:.0%}" for name, prob in record["alternatives"][:3])
        yield f"{record['bits']:5.1f}  {before!r} {record['text'][:40] or '·'!r}  {likely}\n"
