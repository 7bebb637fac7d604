"""What the regulators read off a text: its words, anchors, repeats and embedding.

An *anchor* is a key term of the request, which the text should keep using. The passages at the end
are the good text on which thresholds are calibrated.
"""

import re
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import snowballstemmer

from tallylm._base.arrays import Array, sums_between
from tallylm._base.errors import OptionError, needing_extra, require
from tallylm.interface import LanguageModel
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed

FEWEST_WORDS, MOST_WORDS = 6, 36  # in a Node
_MOST_ANCHORS = 12
REPEATED_SHARE = 0.3  # of its word 4-grams, above which a Node is a repeat
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # each such character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])+")
_CONTENT = re.compile(rf"[\u3400-\u9fff]{{2}}|[\u30a1-\u30ff]{{2,}}|[^\W{_UNSPACED}]{{3,}}")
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

_FEATURES = 4096  # of a tfidf vector
_COMMON_NATS, _MOST_NATS = 4.0, 14.0  # the surprise at a function word, and at an unknown word
_LETTER_WEIGHT = 0.25  # of a letter triple, beside 1 for the stem

_PASSAGES, PASSAGE_NODES = 24, 6
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")

_loading = threading.Lock()  # the threads of a proxy may all want an embedder at once

Embedder = Callable[[Sequence[str]], Array]
"""A unit vector for each text."""

Checker = Callable[[Sequence[str], Sequence[str]], Array]
"""For each premise and claim, from -1 for a contradiction to 1 for entailment."""


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word[:64]))


def stems_of(text: str) -> list[str]:
    return list(map(_stem, words_of(text)))


def content_words(text: str) -> list[str]:
    return [word for word in _CONTENT.findall(text) if word.casefold() not in _COMMON]


def grams(words: Sequence[str], size: int = 4) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


class Anchor(NamedTuple):
    text: str
    stems: tuple[str, ...]

    def stands_in(self, stems: Sequence[str]) -> bool:
        return self.stems in grams(stems, len(self.stems))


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
    chosen = {stems for stems, _ in counts.most_common(_MOST_ANCHORS)}
    return [anchor for stems, anchor in spelled.items() if stems in chosen]


def repeated_share(words: Sequence[str], earlier: Counter[tuple[str, ...]]) -> float:
    """The share of the words' 4-grams that stood earlier, or earlier among them."""
    found = list(grams(words))
    return 1 - sum(earlier[gram] <= 0 for gram in set(found)) / len(found) if found else 0.0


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


@dataclass(frozen=True)
class NamedEmbedder:
    """An embedder, and the name by which its thresholds are chosen and a trace records it."""

    name: str
    embed: Embedder

    def __call__(self, texts: Sequence[str]) -> Array:
        return self.embed(texts)


class _TfIdf:
    """Hashed stems and their letter triples. A word's weight is the model's surprise at it
    with no context, which is its inverse frequency in whatever language the model knows."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model.with_options(recency=False)
        self._weights: dict[str, float] = {}

    def __call__(self, texts: Sequence[str]) -> Array:
        words = [words_of(text)[-2000:] for text in texts]
        self._weigh({word for listed in words for word in listed})
        return _bags(words, self._weights.__getitem__)

    def _weigh(self, words: set[str]) -> None:
        if new := sorted(words - self._weights.keys()):
            spaced = Texts.of([f" {word[:32]}" for word in new])
            docs, oov, _ = self._model.tokenizer.encode(Framed(spaced))
            nats = -sums_between(self._model.log_probs(docs), docs.offsets, np.float64)
            weights = np.where(oov, _MOST_NATS, np.minimum(nats, _MOST_NATS)) ** 2
            self._weights.update(zip(new, weights.tolist(), strict=True))


def _tfidf_by_length(texts: Sequence[str]) -> Array:
    """For a model on a server, which cannot be asked for its surprise. Rare words are long."""

    def weight(word: str) -> float:
        return min(_MOST_NATS, _COMMON_NATS + len(word) * bool(content_words(word))) ** 2

    return _bags([words_of(text)[-2000:] for text in texts], weight)


def _bags(words: Sequence[Sequence[str]], weight: Callable[[str], float]) -> Array:
    vectors = np.zeros((len(words), _FEATURES), np.float32)
    for vector, listed in zip(vectors, words, strict=True):
        for word in listed:
            positions, shares = _features(word)
            vector[positions] += weight(word) * shares
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return vectors


@lru_cache(1 << 14)
def _features(word: str) -> tuple[Array, Array]:
    stem = "".join(stems_of(word))
    parts = [f"={stem}", *map("".join, grams(f" {stem} ", 3))]
    positions = np.array([zlib.crc32(part.encode()) % _FEATURES for part in parts])
    return positions, np.where(np.arange(len(parts)), _LETTER_WEIGHT, 1.0)


def open_embedder(name: object, model: LanguageModel | None) -> NamedEmbedder:
    """From `tfidf`, `hf:NAME` or the caller's function."""
    if isinstance(name, NamedEmbedder):
        return name
    if callable(name):
        return NamedEmbedder("custom", name)
    if name == "tfidf":
        return NamedEmbedder("tfidf", _TfIdf(model) if model else _tfidf_by_length)
    if not (isinstance(name, str) and name.startswith("hf:")):
        raise OptionError(f"--embedder takes tfidf or hf:NAME, not {name!r}")
    with _loading:
        return _pretrained_embedder(name)


@cache
def _pretrained_embedder(name: str) -> NamedEmbedder:
    with needing_extra("neural", f"the embedder {name!r}, unlike tfidf,"):
        from tallylm.models.neural.pretrained import sentence_embedder
    embedder = NamedEmbedder(name, sentence_embedder(name.removeprefix("hf:")))
    embedder(["a"])  # its tokenizer changes its own settings on first use
    return embedder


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
    starts = np.unique(np.linspace(0, len(sentences) - PASSAGE_NODES, _PASSAGES).astype(int))
    return [sentences[start : start + PASSAGE_NODES] for start in starts]


def built_in_passages() -> list[list[str]]:
    """The openings of the topics of Python's language reference."""
    from pydoc_data.topics import topics

    found = (sentences_of(topics[name])[:PASSAGE_NODES] for name in sorted(topics))
    return list(islice((run for run in found if len(run) == PASSAGE_NODES), _PASSAGES))
