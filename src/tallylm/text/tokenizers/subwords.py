"""The `bpe:SIZE` and `hf:NAME` tokenizers, on the `tokenizers` library."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tallylm.arrays import Array, offsets_of
from tallylm.errors import OptionError
from tallylm.text.documents import Documents, Texts, open_characters
from tallylm.text.tokenizers.base import (
    MAX_VOCABULARY,
    NO_TOKEN,
    RECORD_END_PIECE,
    Encoded,
    Framed,
    Tokenizer,
    Unit,
)

_CHUNK = 1 << 14
_MOST_UNUSED = 1 << 16  # ids with no token, each of which costs as much as one with
_WORD_END = re.compile(r"[^\W\d_](?= \w|\n\w)")
_SPACED_WORD_END = re.compile(r"[^\W\d_](?= \w)")


class SubwordTokenizer(Tokenizer):
    """A special token's spelling inside the text is ordinary text."""

    by_subwords = True

    def __init__(self, spec: str, unit: Unit, definition: str) -> None:
        self.spec, self.unit, self.definition = spec, unit, definition
        self._backend = backend = _parse(definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self._byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        newline = backend.encode("\n", add_special_tokens=False).ids[-1:]
        if backend.decode(newline) != "\n":
            backend.add_tokens([tokenizers.AddedToken("\n", normalized=False)])
            newline = [backend.token_to_id("\n")]
        ids = backend.get_vocab().values()
        self._size: int = max(ids) + 1
        if self._size > min(len(ids) + _MOST_UNUSED, MAX_VOCABULARY):
            raise ValueError(f"{len(ids):,} tokens cannot have ids up to {self._size:,}")
        self.end = self._size if unit == "record" else newline[0]
        # A tokenizer that falls back on bytes names an unknown token but never gives it.
        probe = backend.encode("\U00013080", add_special_tokens=False).ids[-1:]
        special = [
            token for token, added in backend.get_added_tokens_decoder().items() if added.special
        ]
        self.unknown = probe[0] if probe and probe[0] in special else NO_TOKEN

    @classmethod
    def untrained(cls, spec: str, unit: Unit) -> Self:
        """Byte-level BPE with no merges yet."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return cls(spec, unit, backend.to_str())

    @classmethod
    def pretrained(cls, spec: str, unit: Unit) -> Self:
        name = spec.removeprefix("hf:")
        local = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        try:
            if local.is_file():
                return cls(spec, unit, local.read_text("utf-8"))
            return cls(spec, unit, tokenizers.Tokenizer.from_pretrained(name).to_str())
        except Exception as error:  # the library raises plain Exception
            reason = " ".join(str(error).split())[:200]
            raise OptionError(f"cannot get the tokenizer of {spec}: {reason}") from None

    def __len__(self) -> int:
        return self._size + (self.unit == "record")

    @cached_property
    def pieces(self) -> Texts:  # type: ignore[override]
        # Decoding after a first token keeps the space that starts a word.
        lead = self._backend.encode("a", add_special_tokens=False).ids
        pairs = [[*lead, token] for token in range(self._size)]
        skip = len(self._backend.decode(lead))
        texts = self._backend.decode_batch(pairs, skip_special_tokens=False)
        extra = [RECORD_END_PIECE] * (self.unit == "record")
        return Texts.of_bytes([text[skip:].encode() for text in texts] + extra)

    def _names(self) -> list[str]:
        return [self._backend.id_to_token(token) or "" for token in range(len(self))]

    def arrays(self) -> dict[str, Array]:
        return {"definition": np.frombuffer(self.definition.encode(), np.uint8)}

    def grown(self, batches: Iterable[Framed]) -> Self:
        if not self.spec.startswith("bpe:") or self._size > 256:
            return self
        backend = _parse(self.definition)
        trainer = trainers.BpeTrainer(
            vocab_size=int(self.spec.removeprefix("bpe:")),
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=64,
            show_progress=False,
        )
        strings = (string for batch in batches for string in batch.texts.strings())
        backend.train_from_iterator(chain.from_iterable(map(self._chunks, strings)), trainer)
        return type(self)(self.spec, self.unit, backend.to_str())

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut a long text where no token can span the cut, so that it encodes in parallel."""
        cuts = _WORD_END if self.spec.startswith("bpe:") else _SPACED_WORD_END
        start = 0
        while self._byte_level and (cut := cuts.search(text, start + _CHUNK)):
            yield text[start : cut.end()]
            start = cut.end()
        yield text[start:]

    def encode(self, framed: Framed) -> Encoded:
        framed = framed._replace(opened=framed.opened and self.leads)
        chunked = [list(self._chunks(text)) for text in framed.texts.strings()]
        fast = self.unknown == NO_TOKEN  # only spelling needs the offsets
        encode = self._backend.encode_batch_fast if fast else self._backend.encode_batch
        encodings = iter(encode(list(chain.from_iterable(chunked)), add_special_tokens=False))
        tokens: list[int] = []
        lengths, oov = np.zeros((2, len(chunked)), np.int64)
        spelling = np.zeros(len(chunked))
        for text, chunks in enumerate(chunked):
            before = len(tokens)
            tokens += [self.end] * framed.opened
            for chunk, encoding in zip(chunks, encodings, strict=False):
                ids = encoding.ids
                tokens += ids
                if not fast and self.unknown in ids:
                    for token, (start, stop) in zip(ids, encoding.offsets, strict=True):
                        if token == self.unknown:
                            spelling[text] += self.spelling_cost(chunk[start:stop].encode())
                            oov[text] += 1
            tokens += [self.end] * framed.closed
            lengths[text] = len(tokens) - before
        given = np.full(len(chunked), framed.opened)
        documents = Documents(np.array(tokens, np.int32), offsets_of(lengths), given)
        return Encoded(documents, oov, spelling)

    def token_stops(self, text: bytes) -> Array:
        chunks = list(self._chunks(text.decode()))
        encodings = self._backend.encode_batch(chunks, add_special_tokens=False)
        ends = [
            start + stop
            for start, own in zip(accumulate(map(len, ["", *chunks])), encodings, strict=False)
            for _, stop in own.offsets
        ]
        characters = np.flatnonzero(open_characters(text + b" "))
        return characters[np.maximum.accumulate(np.array(ends, np.int64))]

    def printer(self, prompt: str) -> Callable[[int], str]:
        stream = decoders.DecodeStream(skip_special_tokens=True)
        for token in self._backend.encode(prompt, add_special_tokens=False).ids:
            stream.step(self._backend, token)

        def print_token(token: int) -> str:
            if token == self._size:
                return RECORD_END_PIECE.decode()
            return stream.step(self._backend, token) or ""

        return print_token


def _parse(definition: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises plain Exception
        raise ValueError(f"not a tokenizer definition: {error}") from None
