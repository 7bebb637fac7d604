"""What `kn` models and KenLM binaries share: the batch path, and the way back to a trie."""

from collections.abc import Iterable
from functools import cached_property
from typing import BinaryIO, Self

import numpy as np

from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import ModelFileError, require
from tallylm._runtime.parallel import map_shards
from tallylm.interface import LanguageModel
from tallylm.models.kneser_ney.arpa_syntax import NEVER
from tallylm.models.kneser_ney.arpa_writer import write_arpa
from tallylm.models.kneser_ney.block import ScoringBlock
from tallylm.models.kneser_ney.ngrams import unpacked, with_every_suffix
from tallylm.models.kneser_ney.packed import HASHED
from tallylm.models.kneser_ney.scoring import LN_10, Store, score_tokens
from tallylm.models.kneser_ney.trie import Trie
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN

_SHARD = 1 << 17


class BackoffModel(LanguageModel):
    reveals_text = True
    writes_arpa = True
    ngrams: Store

    @property
    def order(self) -> int:
        return len(self.ngrams.layout)

    def up_to(self, order: int) -> Self:
        """The model without its longer n-grams."""
        raise NotImplementedError

    def tallies(self) -> Iterable[Array] | None:
        """For each level of `trie`, how often each n-gram was seen, if that is known."""
        return None

    @cached_property
    def trie(self) -> Trie:
        """Packed n-grams are unpacked for what needs to list them."""
        if isinstance(self.ngrams, Trie):
            return self.ngrams
        problem = "a probing binary holds only hashes of its n-grams, so they cannot be listed"
        require(self.ngrams.search != HASHED, problem)
        try:
            return unpacked(self.ngrams, self.tokenizer.unknown)
        except ValueError as error:
            raise ModelFileError(f"the model's file is altered ({error})") from None

    def closed_trie(self) -> Trie:
        """`trie`, with every suffix of its n-grams."""
        return with_every_suffix(self.trie)

    def write_arpa(self, file: BinaryIO) -> None:
        self.tokenizer.check_spelling()
        write_arpa(self.closed_trie(), self.tokenizer, file)

    @property
    def _lead(self) -> int:
        return NO_TOKEN if self.tokenizer.unit == "stream" else self.tokenizer.end

    def _score(
        self, ngrams: Store, docs: Documents, start: int, block: ScoringBlock, logs: Array
    ) -> int:
        offsets = docs.offsets[np.searchsorted(docs.offsets, start - self.order) :]
        return score_tokens(ngrams, docs.tokens, offsets, self._lead, start, block, logs)

    def _read_context(self, ngrams: Store, context: list[int], block: ScoringBlock) -> None:
        """With one token more than the order reads, a cut context cannot seem to start at <s>."""
        tokens, offsets = frozen(context, np.int32), frozen([0, len(context)], np.int64)
        score_tokens(ngrams, tokens, offsets, self._lead, 0, block, np.empty(len(context)))

    def log_probs(self, docs: Documents) -> Array:
        ngrams, logs = self.ngrams, np.empty(len(docs.tokens))
        if len(logs) <= _SHARD:
            score_tokens(ngrams, docs.tokens, docs.offsets, self._lead, 0, ngrams.new_block(), logs)
        else:

            def score(span: tuple[int, int]) -> None:
                self._score(ngrams, docs, span[0], ngrams.new_block(), logs[slice(*span)])

            list(map_shards(score, spans(len(logs), _SHARD)))
        return logs if isinstance(ngrams, Trie) else checked(logs)


def checked(logs: Array) -> Array:
    """Packed values are read unseen, and may be KenLM's -inf or the work of a damaged disk."""
    if not logs.max(initial=0) < 1e4:
        raise ModelFileError("the model's file is altered (it holds an impossible probability)")
    logs[logs < -1e4] = NEVER * LN_10
    return logs
