"""What a model made of each token of a text.

`explain` gives each token's surprise at once. The alternatives, the evidence and the most
surprising words are worked out when they are first asked for.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import regex

from tallylm._base.arrays import Array, spans
from tallylm._base.errors import InputError
from tallylm.analysis.alignment import align, compacted
from tallylm.interface import Evidence, LanguageModel, TokenScores, TopK
from tallylm.text.documents import Documents, Texts, open_characters
from tallylm.text.formats.records import Batch
from tallylm.text.framing import normalize
from tallylm.text.tokenizers import NO_TOKEN, Framed, Tokenizer

MAX_TOKENS = 1_000_000
_MAX_BYTES = 20 * MAX_TOKENS
_ALTERNATIVES = TopK(5, min_prob=0.01)
_TOP_SOURCES = 5
_RECORDS_AT_ONCE = 4096
_FEWEST_WORDS, _SHARE_OF_WORDS = 20, 0.02
# In scripts that put no space between words, each character stands for one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}&&\p{L}]"
_LETTER = rf"[A-Za-z[\p{{L}}--{_UNSPACED}]]"
_REST = rf"[{_LETTER}\p{{M}}\p{{N}}\u200c]*"
_APOSTROPHES = "'\u2019"
_WORD = regex.compile(
    r"<(?:/?s|unk)>(*SKIP)(*FAIL)|"  # markers are no words
    rf"{_LETTER}{_REST}(?:[{_APOSTROPHES}]{_LETTER}{_REST})*|{_UNSPACED}\p{{M}}*",
    regex.V1,
)


class Word(NamedTuple):
    text: str
    bits: float
    start: int  # in characters
    token: int  # the most surprising of its tokens


def surprising_words(
    text: str, stops: Array, bits: Array, spelling: Array, tokenizer: Tokenizer
) -> list[Word]:
    """The worst 2% of the words, or 20 if that is more. `bits` include `spelling`."""
    bounds = np.fromiter(chain.from_iterable(m.span() for m in _WORD.finditer(text)), np.int32)
    starts, ends = bounds.reshape(-1, 2).T
    firsts = np.searchsorted(stops, starts, "right")
    if tokenizer.spec == "word":
        lasts, costs = firsts + 1, bits[firsts] - spelling[firsts]
        unknown = np.flatnonzero(spelling[firsts])
        costs[unknown] += _spelling([text[starts[i] : ends[i]] for i in unknown], tokenizer)
    else:
        # Each token is charged to its last character. A space says that the word ends here.
        last = np.frombuffer(text.encode("utf-32-le"), np.uint32)[stops - 1]
        bits = np.where(
            np.isin(last, list(map(ord, _APOSTROPHES))), np.float32(0), bits.astype(np.float32)
        )
        lasts = np.maximum(np.searchsorted(stops, ends, "right"), firsts + 1)
        lasts += last.take(lasts, mode="clip") == ord(" ")
        sums = np.zeros(len(bits) + 1)
        np.cumsum(bits, dtype=np.float64, out=sums[1:])
        costs = sums.take(lasts, mode="clip") - sums[firsts]
    worst = np.argsort(-costs, kind="stable")[
        : max(_FEWEST_WORDS, int(_SHARE_OF_WORDS * len(costs)))
    ]
    return [
        Word(text[start:end], cost, start, first + int(bits[first:after].argmax()))
        for start, end, cost, first, after in zip(
            *(column[worst].tolist() for column in (starts, ends, costs, firsts, lasts)),
            strict=True,
        )
    ]


def _spelling(words: list[str], tokenizer: Tokenizer) -> Array:
    """The bits to spell each word. One that is known without a capital or a curly mark is free."""
    plain = [word.replace("\u2019", "'") for word in words]
    forms = normalize(Texts.of([*words, *plain, *map(str.lower, plain)]), tokenizer.normalization)
    nats = tokenizer.encode(Framed(forms)).spelling.reshape(3, -1)
    bits: Array = nats.min(axis=0) / math.log(2)
    return bits


class Aside(NamedTuple):
    """A sentence that the regulators dropped, and the token before which it would have stood."""

    before: int
    text: str
    gate: str
    signals: str
    reason: str
    measures: Sequence[tuple[str, float]]


class Details(NamedTuple):
    """The alternatives and the evidence for some tokens, as in `Explanation`."""

    alternatives: Array
    alternative_probs: Array
    names: list[str]
    evidence: Evidence | None

    def witnesses(self, rows: Array | slice = slice(None)) -> Array:
        if self.evidence is None:
            return np.zeros_like(self.alternatives[rows, :0], np.int64)
        return np.argsort(-np.abs(self.evidence.attribution[rows]), axis=1, kind="stable")[
            :, :_TOP_SOURCES
        ]


class Scored:
    """A model's scores of some documents. Details cost many times more, so they wait for a call."""

    def __init__(self, model: LanguageModel, docs: Documents) -> None:
        self.model, self.docs = model, docs

    @cached_property
    def _everywhere(self) -> TokenScores:
        """Where a few positions cost as much as all, one pass serves every later call."""
        return self.model.score_tokens(self.docs, _ALTERNATIVES)

    def _at(self, positions: Array, k: int) -> TokenScores:
        if not self.model.scores_sparsely:
            return self._everywhere.at(positions)
        return self.model.score_tokens(self.docs, _ALTERNATIVES._replace(k=k, positions=positions))

    def log_probs(self) -> Array:
        return self._at(np.flatnonzero(self.docs.predicted()).astype(np.int32), 0).log_probs

    def tokens_before(self, chosen: Array, distances: Array) -> list[str]:
        """The tokens at `[chosen, n]` distances before some of the predicted ones, row by row."""
        positions = np.flatnonzero(self.docs.predicted())[chosen, None] - distances
        return _names(self.model.tokenizer, self.docs.tokens[positions.ravel()])

    def details(self, chosen: Array, evidence: bool = True) -> Details:
        """For these rising indices among the predicted tokens."""
        positions = np.flatnonzero(self.docs.predicted())[chosen]
        top_k = _ALTERNATIVES._replace(positions=positions)
        found = self.model.evidence(self.docs, top_k) if evidence else None
        *_, probs, tokens = (found and found.top_k) or self._at(positions, top_k.k)
        tokens[probs < top_k.min_prob] = NO_TOKEN
        listed = np.unique(tokens[tokens != NO_TOKEN])
        indices = np.where(tokens == NO_TOKEN, NO_TOKEN, np.searchsorted(listed, tokens))
        return Details(indices, probs, _names(self.model.tokenizer, listed), found)


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `Model.explain` found, as columns with one entry for each token.

    The tokens' `texts`, joined, are the text as it was typed.

    Examples:
        >>> explanation = model.explain("the cat flew")
        >>> explanation.texts[explanation.bits.argmax()].strip()
        'flew'
    """

    model: str
    text: str
    stops: Array
    """The character of `text` before which each token ends."""
    bits: Array
    """The surprise, with the cost of spelling out an unknown token."""
    spelling_bits: Array
    unknown: Array
    size: int
    """The bytes that count, as in `eval`."""
    sections: Sequence[tuple[int, str]]
    """The first token of each file, with its name, and of each further record of several lines."""
    scored: Scored
    asides: Sequence[Aside] = ()
    trace_summary: Sequence[str] = ()
    prompt_tokens: int | None = None

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / self.size)

    @cached_property
    def probs(self) -> Array:
        """Of the tokens themselves, apart from any spelling."""
        probs: Array = np.exp2(self.spelling_bits - self.bits)
        return probs

    @cached_property
    def texts(self) -> list[str]:
        return [self.text[a:b] for a, b in pairwise([0, *self.stops.tolist()])]

    @cached_property
    def words(self) -> list[Word]:
        """The most surprising words, the worst first."""
        tokenizer = self.scored.model.tokenizer
        return surprising_words(self.text, self.stops, self.bits, self.spelling_bits, tokenizer)

    @cached_property
    def _details(self) -> Details:
        return self.scored.details(np.arange(len(self.bits)))

    @property
    def alternatives(self) -> Array:
        """`[tokens, 5]` indices into `names`, best first, or -1."""
        return self._details.alternatives

    @property
    def alternative_probs(self) -> Array:
        return self._details.alternative_probs

    @property
    def names(self) -> list[str]:
        return self._details.names

    @property
    def evidence(self) -> Evidence | None:
        return self._details.evidence

    def witnesses(self) -> Array:
        """`[tokens, up to 5]`: the sources that weighed most, as indices into `evidence`."""
        return self._details.witnesses()

    def records(self, positions: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """What `explain --json` prints of each token."""
        chosen = (
            np.arange(len(self.bits)) if positions is None else np.fromiter(positions, np.int64)
        )
        for span in spans(len(chosen), _RECORDS_AT_ONCE):
            rows = chosen[slice(*span)]
            ranked = zip(
                self.alternatives[rows].tolist(), self.alternative_probs[rows].tolist(), strict=True
            )
            names = self.names
            columns = {
                "text": [self.texts[row] for row in rows.tolist()],
                "bits": self.bits[rows].tolist(),
                "spelling_bits": self.spelling_bits[rows].tolist(),
                "probability": self.probs[rows].tolist(),
                "unknown": self.unknown[rows].tolist(),
                "alternatives": [
                    [(names[n], p) for n, p in zip(*row, strict=True) if n != NO_TOKEN]
                    for row in ranked
                ],
                "decided_by": self._decided_by(rows),
            }
            yield from _rows(columns)

    def _decided_by(self, rows: Array) -> list[list[dict[str, Any]]]:
        if (evidence := self.evidence) is None:
            return [[] for _ in rows]
        sources = self._details.witnesses(rows)
        columns = {"name": [evidence.names[source] for source in sources.ravel().tolist()]}
        named = {
            evidence.unit: evidence.attribution,
            "counted": evidence.counts,
            "of": evidence.totals,
        }
        for key, column in named.items():
            if column is not None:
                columns[key] = column[rows[:, None], sources].astype(float).ravel().tolist()
        flat = _rows(columns)
        if evidence.pointers is not None:
            pointers = evidence.pointers[rows[:, None], sources]
            read = self.scored.tokens_before(rows, pointers)
            for source, back, name in zip(flat, pointers.ravel().tolist(), read, strict=True):
                source |= {"tokens_back": back, "pointed_at": name} if back else {}
        return [flat[start:stop] for start, stop in spans(len(flat), sources.shape[1])]

    def facts(self, by_token: bool = True, *, records: bool = True) -> dict[str, Any]:
        """What `explain --json` prints. `records=False` leaves out the list `by_token` alone."""
        facts: dict[str, Any] = {"tokens": len(self.bits), "bits_per_byte": self.bits_per_byte}
        if by_token:
            facts["surprising_words"] = [word._asdict() for word in self.words]
            facts["files"] = [{"name": name, "token": at} for at, name in self.sections if name]
            facts["prompt_tokens"] = self.prompt_tokens
            facts["dropped"] = [aside._asdict() for aside in self.asides]
        if by_token and records:
            facts["by_token"] = list(self.records())
        return facts

    def __repr__(self) -> str:
        return f"<Explanation of {len(self.bits):,} tokens, {self.bits_per_byte:.3f} bits a byte>"


def explain(model: LanguageModel, name: str, batches: Iterable[Batch]) -> Explanation:
    parts, titles, source = [], dict[int, str](), None
    size = tokens = characters = 0
    for batch in batches:
        _within_limit(size + batch.texts.sizes.sum() <= _MAX_BYTES)
        parts.append(part := _read(model.tokenizer, batch, characters))
        titles |= dict.fromkeys((tokens + part.firsts).tolist(), "")
        if batch.source and batch.source != source and len(part.stops):
            source, titles[tokens] = batch.source, batch.source.name
        size, characters = size + part.size, characters + len(part.text)
        tokens += len(part.stops)
        _within_limit(tokens <= MAX_TOKENS)
    if not tokens:
        raise InputError("there is no text to explain")
    docs = Documents.join(part.docs for part in parts)
    stops = np.concatenate([part.stops for part in parts])
    stops[-1] = characters
    spelling = np.concatenate([part.spelling for part in parts])
    text = "".join(part.text for part in parts)
    del parts, part
    scored = Scored(model, docs)
    return Explanation(
        model=name,
        text=text,
        stops=stops,
        bits=spelling - scored.log_probs() / math.log(2),
        spelling_bits=spelling,
        unknown=docs.tokens[docs.predicted()] == model.tokenizer.unknown,
        size=size,
        sections=sorted(titles.items()),
        scored=scored,
    )


class _Part(NamedTuple):
    docs: Documents
    text: str
    stops: Array
    spelling: Array  # in bits
    size: int
    firsts: Array  # the token that opens each document, unless line ends show that


def _read(tokenizer: Tokenizer, batch: Batch, origin: int) -> _Part:
    """One batch, whose text follows `origin` characters."""
    batch = compacted(batch)
    tokens, texts = align(tokenizer, batch), batch.texts
    predicted = tokens.docs.predicted()
    ends = np.minimum(tokens.stops[predicted], len(texts.data))
    firsts = np.searchsorted(ends, texts.starts, "right")
    are_lines = batch.closed and texts.data.count(b"\n") == len(texts)
    # A character goes to the token that has its first byte.
    stops = origin + np.searchsorted(np.flatnonzero(open_characters(texts.data)), ends)
    return _Part(
        tokens.docs,
        texts.data.decode(),
        stops.astype(np.int32),
        (tokens.spelling[predicted] / math.log(2)).astype(np.float32),
        tokens.size - tokens.erased,
        firsts[(firsts < len(ends)) & (not are_lines)],
    )


def _within_limit(condition: bool) -> None:
    if not condition:
        limits = f"{MAX_TOKENS:,} tokens and {_MAX_BYTES // 10**6} MB"
        raise InputError(f"explain takes up to {limits}; give it a part of the text")


def _rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _names(tokenizer: Tokenizer, tokens: Array) -> list[str]:
    names = []
    for token, piece in zip(tokens.tolist(), tokenizer.pieces[tokens], strict=True):
        ends = token == tokenizer.end and tokenizer.unit == "record"
        text = piece.decode(errors="backslashreplace")
        names.append("</s>" if ends else tokenizer.vocabulary[token] if "\ufffd" in text else text)
    return names
