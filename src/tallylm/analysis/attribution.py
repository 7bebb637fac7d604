"""Which words decided a classifier's labels, as data, coloured text or a page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import InputError
from tallylm.analysis.pages import render, visible
from tallylm.models.classifier.base import NO_LABEL, Labeller
from tallylm.text.documents import Texts, open_characters

MAX_BYTES, MAX_DOCUMENTS = 2_000_000, 10_000
_SHADES, _LISTED = 4, 5
# Blue for the label and orange against it, as terminal colours. Both suit black text.
_FOR, _AGAINST = (189, 153, 117, 75), (230, 223, 216, 209)


@dataclass(frozen=True, eq=False)
class Attributed:
    """One text. Its words are `text[starts[i]:stops[i]]`."""

    text: str
    label: str
    probability: float
    against: str | None
    """The best other label, unless each label is a question of its own."""
    starts: Array
    stops: Array
    weights: Array
    """What each word adds to the log odds of `label` over `against`."""

    @property
    def _spans(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.stops.tolist(), strict=True)

    @property
    def words(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self._spans]

    @property
    def verdict(self) -> str:
        rival = "" if self.against is None else f", against {self.against}"
        return visible(f"{self.label} ({self.probability:.1%}){rival}".replace("\n", " "))

    def strongest(self, sign: int) -> str:
        """The words that most speak for the label, or for -1 against it."""
        totals: dict[str, float] = {}
        for word, weight in zip(self.words, self.weights.tolist(), strict=True):
            totals[word] = totals.get(word, 0) + weight
        ranked = sorted(totals.items(), key=lambda pair: -sign * pair[1])[:_LISTED]
        return visible(", ".join(f"{word[:30]} {w:+.2f}" for word, w in ranked if sign * w > 0.005))

    def pieces(self) -> Iterator[tuple[str, float, int]]:
        """All of the text, each piece with its weight and a signed shade."""
        strongest, done = np.abs(self.weights).max(initial=0.05), 0
        shades = np.round(self.weights / strongest * _SHADES).astype(int).tolist()
        marks = zip(self._spans, self.weights.tolist(), shades, strict=True)
        for (start, stop), weight, shade in marks:
            yield visible(self.text[done:start]), 0, 0
            yield visible(self.text[start:stop]), weight, shade
            done = stop
        yield visible(self.text[done:]), 0, 0


@dataclass(frozen=True, eq=False)
class Attribution:
    """What `Classifier.explain` found. It prints as text.

    Examples:
        >>> print(classifier.explain("the cat"))  # doctest: +ELLIPSIS
        pets (...%), against money
        the cat
          for: cat +...
    """

    model: str
    documents: list[Attributed]

    def facts(self, by_word: bool = True) -> dict[str, Any]:
        """As `tallylm explain --json` prints them."""
        if not by_word:
            return {"model": self.model, "documents": len(self.documents)}
        return {"model": self.model, "documents": list(map(_facts_of, self.documents))}

    def lines(self, color: bool) -> Iterator[str]:
        for number, each in enumerate(self.documents):
            yield "\n" * bool(number) + each.verdict + "\n"
            for text, _, shade in each.pieces():
                code = (_FOR if shade > 0 else _AGAINST)[abs(shade) - 1]
                yield f"\x1b[38;5;16;48;5;{code}m{text}\x1b[0m" if color and shade else text
            yield "\n"
            for side, sign in (("for", 1), ("against", -1)):
                yield f"  {side}: {words}\n" if (words := each.strongest(sign)) else ""

    def page(self) -> str:
        """A self-contained HTML page."""
        summary = [
            "Blue words speak for the label, and orange ones against it. Hover for log odds."
        ]
        title = f"What decided for {self.model}"
        return render("attribution.html", title=title, summary=summary, documents=self.documents)

    def __str__(self) -> str:
        return "".join(self.lines(color=False)).removesuffix("\n")


def _facts_of(each: Attributed) -> dict[str, Any]:
    columns = each.words, each.starts.tolist(), each.weights.tolist()
    words = [
        dict(zip(("text", "start", "weight"), row, strict=True))
        for row in zip(*columns, strict=True)
    ]
    facts = {name: getattr(each, name) for name in ("text", "label", "probability", "against")}
    return facts | {"words": words}


def attribute(model: Labeller, name: str, parts: Iterable[Texts], label: int | None) -> Attribution:
    """For this label, or else for each text's likeliest."""
    texts: list[bytes] = []
    for part in parts:
        texts += part
        if len(texts) > MAX_DOCUMENTS or sum(map(len, texts)) > MAX_BYTES:
            raise InputError(
                f"explain takes up to {MAX_DOCUMENTS:,} documents and {MAX_BYTES:,} bytes; "
                "give it a sample, or use `classify`"
            )
    if not texts:
        raise InputError("there is no text to explain")
    rows = chain.from_iterable(map(model.probabilities, model.portions(Texts.of_bytes(texts))))
    pairs = zip(texts, rows, strict=True)
    return Attribution(name, [_attributed(model, *pair, label) for pair in pairs])


def _attributed(
    model: Labeller, text: bytes, probabilities: Array, label: int | None
) -> Attributed:
    ranked = np.argsort(-probabilities, kind="stable").tolist()
    label = ranked[0] if label is None else label
    rivals = [] if model.multilabel else [each for each in ranked[:2] if each != label]
    starts, stops, weights = model.word_weights(text, label, (*rivals, NO_LABEL)[0])
    characters = offsets_of(open_characters(text))
    against = model.labels[rivals[0]] if rivals else None
    found = model.labels[label], float(probabilities[label]), against
    return Attributed(text.decode(), *found, characters[starts], characters[stops], weights)
