"""What places a sentence: an embedder, and thresholds that suit it."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from tallylm._base.arrays import Array, sums_between
from tallylm._base.errors import OptionError, needing_extra, require
from tallylm.decoding.regulators.gates import (
    FEWEST_WORDS,
    MOST_WORDS,
    Goal,
    Measure,
    Signals,
    assess,
    grams,
    stems_of,
    words_of,
)
from tallylm.decoding.regulators.settings import Regulation
from tallylm.interface import LanguageModel
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed

Embedder = Callable[[Sequence[str]], Array]
"""A unit vector for each text."""

Checker = Callable[[Sequence[str], Sequence[str]], Array]
"""For each premise and claim, from -1 for a contradiction to 1 for entailment."""

PASSAGES, PASSAGE_NODES = 24, 6
_FEATURES = 4096
_MOST_NATS = 14.0
_LETTER_WEIGHT = 0.25
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")


class TfIdf:
    """Hashed stems and their letter triples. A word's weight is the model's own surprise at it
    with no context, which is its inverse frequency in whatever language the model knows."""

    name = "tfidf"

    def __init__(self, model: LanguageModel) -> None:
        self._model = model.with_options(recency=False)
        self._weights: dict[str, float] = {}

    def __call__(self, texts: Sequence[str]) -> Array:
        words = [words_of(text)[-2000:] for text in texts]
        self._weigh({word for own in words for word in own})
        vectors = np.zeros((len(texts), _FEATURES), np.float32)
        for vector, own in zip(vectors, words, strict=True):
            for word in own:
                positions, shares = _features(word)
                vector[positions] += self._weights[word] * shares
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
        return vectors

    def _weigh(self, words: set[str]) -> None:
        if new := sorted(words - self._weights.keys()):
            spaced = Texts.of([f" {word[:32]}" for word in new])
            docs, oov, _ = self._model.tokenizer.encode(Framed(spaced))
            nats = -sums_between(self._model.log_probs(docs), docs.offsets, np.float64)
            weights = np.where(oov, _MOST_NATS, np.minimum(nats, _MOST_NATS)) ** 2
            self._weights.update(zip(new, weights.tolist(), strict=True))


@lru_cache(1 << 14)
def _features(word: str) -> tuple[Array, Array]:
    stem = "".join(stems_of(word))
    parts = [f"={stem}", *map("".join, grams(f" {stem} ", 3))]
    positions = np.array([zlib.crc32(part.encode()) % _FEATURES for part in parts])
    return positions, np.where(np.arange(len(parts)), _LETTER_WEIGHT, 1.0)


def open_embedder(name: object, model: LanguageModel | None) -> Embedder:
    if callable(name):
        return name
    if name == "tfidf" and model:
        return TfIdf(model)
    if not (isinstance(name, str) and name.startswith("hf:")):
        raise OptionError(f"--embedder takes tfidf or hf:NAME, not {name!r}")
    with needing_extra("neural", f"--embedder {name}"):
        from tallylm.models.neural.pretrained import sentence_embedder
    return sentence_embedder(name.removeprefix("hf:"))


def open_checker(name: object) -> Checker | None:
    if name is None or callable(name):
        return name
    require(str(name).startswith("hf:"), f"--checker takes hf:NAME, not {name!r}")
    with needing_extra("neural", f"--checker {name}"):
        from tallylm.models.neural.pretrained import entailment_checker
    return entailment_checker(str(name).removeprefix("hf:"))


def sentences_of(text: str) -> list[str]:
    """Those of a Node's size."""
    spaced = (" ".join(part.split()) for part in _SENTENCE_END.split(text))
    return [part for part in spaced if FEWEST_WORDS <= len(words_of(part)) <= 2 * MOST_WORDS]


def passages_in(text: str) -> list[list[str]]:
    """Runs of sentences from all over a text. The first of each stands for a request."""
    sentences = sentences_of(text[:1_000_000])
    require(len(sentences) >= 2 * PASSAGE_NODES, "--good-text needs a dozen sentences or more")
    starts = np.unique(np.linspace(0, len(sentences) - PASSAGE_NODES, PASSAGES).astype(int))
    return [sentences[start : start + PASSAGE_NODES] for start in starts]


def built_in_passages() -> list[list[str]]:
    """The openings of the topics of Python's language reference."""
    from pydoc_data.topics import topics

    found = (sentences_of(topics[name])[:PASSAGE_NODES] for name in sorted(topics))
    return list(islice((own for own in found if len(own) == PASSAGE_NODES), PASSAGES))


def thresholds(embedder: Embedder, passages: Iterable[Sequence[str]]) -> tuple[float, float]:
    """δ_risk and μ_wdt: the 90th percentile of δ on good text, and the 95th of d."""
    seen: list[Signals] = []
    for texts in passages:
        request, *nodes = embedder(texts)
        kept: list[Signals] = []
        for embedding in nodes:
            kept.append(assess(Regulation(), Goal(request, ()), kept, Measure("", embedding)))
        seen += kept
    if not seen:
        return 1.0, 1.0
    deltas, distances = np.array([(each.delta, each.d) for each in seen]).T
    return float(np.quantile(deltas, 0.90)), float(np.quantile(distances, 0.95))
