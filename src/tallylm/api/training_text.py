"""Text that is about to be fitted or added: reading it once, checking it and encoding it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError, require
from tallylm._runtime import scratch
from tallylm._runtime.budget import too_little
from tallylm._runtime.parallel import map_shards
from tallylm.api.storage import Origin
from tallylm.interface import LanguageModel, ModelKind
from tallylm.text.documents import Documents, Texts
from tallylm.text.formats.readers import Inputs, read_inputs
from tallylm.text.formats.records import Batch, Reading
from tallylm.text.framing import frame, in_form
from tallylm.text.sketch import Sketch
from tallylm.text.tokenizers import MAX_VOCABULARY, Framed, Tokenizer, Unit
from tallylm.text.tokenizers.words import TooManyWords, WordTokenizer

# --- Text that is read once and gone through several times, whatever its size.


class Spool:
    """The texts of some batches, without their records' other fields."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._parts: list[tuple[Array, Array, bool, bool, bool]] = []
        self.size = 0  # bytes, with one for each end marker
        self.has_text = self.has_records = False
        for batch in batches:
            texts, filled = batch.texts, int(batch.texts.sizes.sum())
            bounds = np.array([texts.starts, texts.stops], np.min_scalar_type(len(texts.data)))
            flags = batch.closed, batch.one_line_each, batch.continues
            self._parts.append((scratch.keep(texts.array), scratch.keep(bounds), *flags))
            self.size += filled + batch.closed * len(texts)
            self.has_text |= filled > 0
            self.has_records |= batch.closed

    def __iter__(self) -> Iterator[Batch]:
        return self.sample(len(self._parts))

    def sample(self, count: int) -> Iterator[Batch]:
        """About so many of the batches, from all over the text."""
        step = max(1, len(self._parts) // max(1, count))
        for data, bounds, closed, one_line_each, continues in self._parts[::step]:
            texts = Texts(data.tobytes(), *bounds.astype(np.int64))
            yield Batch(texts, closed, one_line_each=one_line_each, continues=continues)

    def framed(self, unit: Unit) -> "FramedSpool":
        return FramedSpool(self, unit)

    def rejoined(self, docs: Documents, unit: Unit) -> Documents:
        """The encoded text, with the pieces of each long file as one document again."""
        continues = [part[-1] for part in self._parts]
        if unit == "line" or not any(continues):
            return docs
        opens = ~np.repeat(continues, [part[1].shape[1] for part in self._parts])
        return Documents(docs.tokens, docs.offsets[np.append(opens, True)], docs.given[opens])


class FramedSpool:
    def __init__(self, spool: Spool, unit: Unit) -> None:
        self._spool, self._unit = spool, unit

    def __iter__(self) -> Iterator[Framed]:
        return (frame(batch, self._unit).framed for batch in self._spool)


# --- Checks on text that is about to be fitted, and what is recorded of it.

# Runs of Thai, Lao, Tibetan, Burmese, Khmer, kana or Chinese that are too long to be one word.
_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff1f]{4,}")
_SAMPLED_BYTES, _ESTIMATE_MARGIN = 1 << 22, 1.03


def read_spool(texts: Inputs, reading: Reading, tokenizer: Tokenizer, form: str) -> Spool:
    """A subword can span a line end, so those tokenizers get whole files."""
    batches = read_inputs(texts, replace(reading, in_pieces=not tokenizer.by_subwords), "Reading")
    return Spool(in_form(batch, form) for batch in batches)


def refuse_unspaced(spool: Spool) -> None:
    """Stop where splitting at white space would give whole phrases as words."""
    samples = [
        text[:2000].decode(errors="ignore")
        for batch in spool.sample(32)
        for text in batch.texts[:: 1 + len(batch.texts) // 32]
    ]
    words = " ".join(samples).split()
    phrases = [
        word
        for word in words
        if sum(map(len, _UNSPACED.findall(word))) >= (9 if word < "\u3000" else 4)
    ]
    if 2 * len("".join(phrases).encode()) > len("".join(words).encode()):
        raise InputError(
            "this text has few spaces between words, so word tokens would be useless; "
            "use --tokens char or --tokens bpe:SIZE, or insist with --tokens word"
        )


@contextmanager
def learning_words(
    tokenizer: Tokenizer, spool: Spool, kind: type[ModelKind] | None
) -> Iterator[None]:
    """If the words outgrow the budget, say what all of them need. `kind` may spend more on each."""
    try:
        yield
        return
    except TooManyWords:
        assert isinstance(tokenizer, WordTokenizer)
    words = tokenizer.estimate_size(spool.framed(tokenizer.unit), 1 + spool.size // _SAMPLED_BYTES)
    size = (kind or ModelKind).bytes_for_a_word * words * _ESTIMATE_MARGIN
    raise too_little(f"a vocabulary of about {words:,} words", size)


def count_tokens(docs: Documents, tokenizer: Tokenizer, spool: Spool) -> int:
    """The number of tokens to learn from, once it is clear that a model can."""
    predicted = len(docs.tokens) - int(docs.given.sum())
    if not predicted or not spool.has_text:
        raise InputError("there is no text to fit")
    if len(tokenizer) > MAX_VOCABULARY:
        raise InputError(f"the vocabulary passes the limit of {MAX_VOCABULARY:,}; try --vocab-size")
    if len(docs.tokens) + 2 * len(docs) >= 2**31:
        raise InputError("the text passes the limit of 2,147,483,647 tokens")
    return predicted


def limit_vocabulary(
    tokenizer: Tokenizer, docs: Documents, size: int
) -> tuple[Tokenizer, Documents]:
    """Keep the `size` commonest tokens beside the markers. The rest become the unknown token."""
    require(tokenizer.spec in ("word", "char"), "--vocab-size needs --tokens word or char")
    require(size >= 1, "--vocab-size must be at least 1")
    counts = scratch.histogram(docs.tokens, len(tokenizer))
    counts[[tokenizer.unknown, tokenizer.end]] = -1
    smaller, kept = tokenizer.keeping(np.argsort(np.argsort(-counts, kind="stable")) < size)
    ids = np.where(kept, np.cumsum(kept) - 1, smaller.unknown).astype(np.int32)
    tokens = scratch.concatenate((ids[chunk] for chunk in scratch.chunks(docs.tokens)), np.int32)
    return smaller, Documents(tokens, docs.offsets, docs.given)


def sketch_of(spool: Spool, earlier: Sketch | None = None) -> Sketch:
    size = spool.size + (earlier.size if earlier else 0)
    parts = list(map_shards(lambda batch: Sketch.of(batch.texts, size), spool))
    return Sketch.merge([*parts, earlier] if earlier else parts, size)


# --- Adding text to a model.


def updated(
    model: LanguageModel, origin: Origin, texts: Inputs, reading: Reading, seed: int
) -> tuple[LanguageModel, Origin]:
    model.check_updatable()
    tokenizer, form = model.tokenizer, model.tokenizer.normalization
    spool = read_spool(texts, reading, tokenizer, form)
    if origin.fixed_vocabulary or tokenizer.by_subwords:
        docs = tokenizer.encode_all(spool.framed(tokenizer.unit))
    else:
        with learning_words(tokenizer, spool, cast(type[ModelKind], type(model))):
            tokenizer, docs = tokenizer.learn(spool.framed(tokenizer.unit))
    docs = spool.rejoined(docs, tokenizer.unit)
    tokens = (origin.tokens or 0) + count_tokens(docs, tokenizer, spool)
    origin = replace(origin, tokens=tokens, sketch=sketch_of(spool, origin.sketch))
    del spool
    return model.updated(docs, tokenizer.normalizing(form), seed=seed), origin
