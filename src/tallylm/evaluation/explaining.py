"""What a model made of each token of a text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import InputError
from tallylm.evaluation.placing import compacted, placed
from tallylm.interface import Evidence, Explains, LanguageModel
from tallylm.models.leaders import leaders_of
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents, open_characters
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

MAX_TOKENS = 1_000_000
_MAX_BYTES = 20 * MAX_TOKENS
ALTERNATIVES, WITNESSES = 5, 5
_LEAST_ALTERNATIVE = 0.01


class Aside(NamedTuple):
    """A sentence that the regulators dropped, and the token before which it would have stood."""

    before: int
    text: str
    gate: str
    signals: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """One entry in each column for each token. The texts, joined, are the text that was read."""

    model: str
    texts: list[str]
    bits: Array
    """The surprise, with the cost of spelling out an unknown token."""
    probs: Array
    unknown: Array
    alternatives: Array
    """`[tokens, 5]` places in `names`, best first, or -1."""
    alternative_probs: Array
    names: list[str]
    evidence: Evidence | None
    size: int
    """In bytes."""
    asides: Sequence[Aside] = ()
    trace_summary: Sequence[str] = ()

    @property
    def bits_per_byte(self) -> float:
        return float(self.bits.sum() / self.size)

    def witnesses(self) -> Array:
        """`[tokens, up to 5]`: the neurons or orders with the most say, as places in `evidence`."""
        if self.evidence is None:
            return np.zeros((len(self.texts), 0), np.int64)
        return np.argsort(-np.abs(self.evidence.say), axis=1, kind="stable")[:, :WITNESSES]

    def records(self, places: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """What `explain --json` prints of each token."""
        witnesses = self.witnesses()
        for i in range(len(self.texts)) if places is None else places:
            ranked = zip(self.alternatives[i], self.alternative_probs[i].tolist(), strict=True)
            yield {
                "text": self.texts[i],
                "bits": float(self.bits[i]),
                "probability": float(self.probs[i]),
                "unknown": bool(self.unknown[i]),
                "alternatives": [(self.names[n], p) for n, p in ranked if n != NO_TOKEN],
                "decided_by": list(map(partial(self._witness, i), witnesses[i].tolist())),
            }

    def facts(self, by_token: bool = True) -> dict[str, Any]:
        """What `explain --json` prints."""
        facts: dict[str, Any] = {"tokens": len(self.texts), "bits_per_byte": self.bits_per_byte}
        if by_token:
            facts["by_token"] = list(self.records())
            facts["dropped"] = [aside._asdict() for aside in self.asides]
        return facts

    def _witness(self, token: int, source: int) -> dict[str, Any]:
        assert self.evidence
        names, unit, *columns = self.evidence
        named = zip((unit, "counted", "of"), columns, strict=True)
        values = {key: float(own[token, source]) for key, own in named if own is not None}
        return {"name": names[source], **values}

    def __repr__(self) -> str:
        return f"<Explanation of {len(self.texts):,} tokens, {self.bits_per_byte:.3f} bits a byte>"


def explain(model: LanguageModel, name: str, batches: Iterable[Batch]) -> Explanation:
    tokenizer, parts, texts, size, tokens = model.tokenizer, [], [], 0, 0
    for batch in map(compacted, batches):
        size += len(batch.texts.data)
        _within_limit(size <= _MAX_BYTES)
        parts.append(own := placed(tokenizer, batch))
        predicted, size = own.docs.predicted(), size + int(own.invented.sum())
        tokens += int(predicted.sum())
        _within_limit(tokens <= MAX_TOKENS)
        texts += _pieces(batch.texts.data, own.stops[predicted])
    if not texts:
        raise InputError("there is no text to explain")
    docs = Documents.join(part.docs for part in parts)
    shown = docs.predicted()
    found = leaders_of(model, docs, ALTERNATIVES, _LEAST_ALTERNATIVE)
    logs, leaders, probs = (column[shown] for column in found)
    leaders[probs < _LEAST_ALTERNATIVE] = NO_TOKEN
    listed = np.unique(leaders[leaders != NO_TOKEN])
    evidence = model.evidence(docs).of(shown) if isinstance(model, Explains) else None
    return Explanation(
        name,
        texts,
        (np.concatenate([part.spelling for part in parts])[shown] - logs) / math.log(2),
        np.exp(logs),
        docs.tokens[shown] == tokenizer.unknown,
        np.where(leaders == NO_TOKEN, NO_TOKEN, np.searchsorted(listed, leaders)),
        probs,
        _names(tokenizer, listed),
        evidence,
        size,
    )


def _within_limit(condition: bool) -> None:
    if not condition:
        limits = f"{MAX_TOKENS:,} tokens and {_MAX_BYTES // 10**6} MB"
        raise InputError(f"explain takes up to {limits}; give it a part of the text")


def _pieces(data: bytes, stops: Array) -> list[str]:
    """A character goes to the token that has its first byte, and the last token takes the rest."""
    starts = np.append(0, np.cumsum(open_characters(data)))
    cuts, text = starts[np.minimum(stops[:-1], len(data))].tolist(), data.decode()
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)][: len(stops)]


def _names(tokenizer: Tokenizer, tokens: Array) -> list[str]:
    names = []
    for token, piece in zip(tokens.tolist(), tokenizer.pieces[tokens], strict=True):
        ends = token == tokenizer.end and tokenizer.unit == "record"
        text = piece.decode(errors="backslashreplace")
        names.append("</s>" if ends else tokenizer.vocabulary[token] if "\ufffd" in text else text)
    return names
