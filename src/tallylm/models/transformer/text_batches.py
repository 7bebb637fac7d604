"""Windows of a text to train on, and some of it held out."""

from typing import NamedTuple

import numpy as np
import torch

from tallylm.arrays import Array, ranges, spans
from tallylm.budget import MEGABYTE, require_memory
from tallylm.models.duplicates import later_copies
from tallylm.models.transformer.design import Design
from tallylm.models.transformer.network import Network
from tallylm.models.transformer.training import IGNORED, Rows, summed_loss
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_HELD_OUT_SHARE, _HELD_OUT_MOST, _HELD_OUT_BLOCKS = 0.05, 1 << 14, 16
_TOO_FEW_TO_HOLD_OUT = 500
_LOGITS_AT_ONCE = 1 << 24
_TORCH_BYTES, _BYTES_FOR_A_TOKEN = 300 * MEGABYTE, 24


class Stream(NamedTuple):
    """Documents end to end. No loss falls on the first token of one, or on a given token."""

    tokens: Array
    targets: Array
    openings: Array  # where documents start

    def part(self, kept: Array) -> "Stream":
        """The tokens of a mask. A gap starts a new document."""
        opens = ~np.append(False, kept[:-1])
        opens[self.openings] = True
        opens = opens[kept]
        targets = np.where(opens, IGNORED, self.targets[kept])
        return Stream(self.tokens[kept], targets, np.flatnonzero(opens))

    def rows(self, starts: Array, length: int) -> Rows:
        places = starts[:, None] + np.arange(length)
        last = len(self.tokens) - 1
        targets = np.where(places < last, self.targets[np.minimum(places + 1, last)], IGNORED)
        return Rows(self.tokens[np.minimum(places, last)], targets)


class TextBatches:
    """The network knows only the tokens that the text has. `counts` says which those are."""

    def __init__(self, docs: Documents, tokenizer: Tokenizer, design: Design, seed: int) -> None:
        require_memory(_TORCH_BYTES + _BYTES_FOR_A_TOKEN * len(docs.tokens), "training a network")
        fresh = ~later_copies(docs.tokens, tokenizer.pieces.sizes, tokenizer.end)
        self.counts = np.bincount(docs.tokens[fresh], minlength=len(tokenizer))
        self.counts[docs.tokens[~fresh]] = self.counts[docs.tokens[~fresh]].clip(1)
        tokens = (np.cumsum(self.counts > 0, dtype=np.int32) - 1)[docs.tokens]
        targets = np.where(docs.predicted(), tokens, IGNORED)
        whole = Stream(tokens, targets, docs.offsets[:-1][docs.lengths > 0]).part(fresh)
        held = _held_out(len(whole.tokens))
        self.holds_out = bool(held.any())
        self._training = whole.part(~held)
        self._validation = whole.part(held) if self.holds_out else whole
        self._length = max(1, min(design.shape.context, len(self._training.tokens) - 1))
        self._rows = design.recipe.batch or max(1, design.recipe.batch_tokens // self._length)
        self._seed = seed
        self.steps_in_a_pass = len(self._training.tokens) / (self._rows * self._length)

    def __call__(self, step: int, done: float) -> list[Rows]:
        stream = self._training
        chance = np.random.default_rng([self._seed, step])
        starts = chance.integers(max(1, len(stream.tokens) - self._length), size=self._rows)
        # A short document is read from its start, as it will be when it is scored.
        openings = stream.openings[np.searchsorted(stream.openings, starts, "right") - 1]
        starts = np.where(starts - openings < self._length, openings, starts)
        return [stream.rows(starts, self._length)]

    def validate(self, network: Network) -> dict[str, float]:
        starts = np.arange(0, len(self._validation.tokens), self._length)
        rows = self._validation.rows(starts, self._length)
        tokens = min(4096, _LOGITS_AT_ONCE // len(network.tokens))
        total = torch.zeros((), device=network.tokens.device)
        for span in spans(len(starts), max(1, tokens // self._length)):
            inputs, targets, _ = rows.tensors(total.device, slice(*span))
            total += summed_loss(network(inputs), targets)
        return {"loss": total.item() / max(1, int((rows.targets != IGNORED).sum()))}


def _held_out(size: int) -> Array:
    """A mask of the ends of evenly spaced stretches."""
    mask = np.zeros(size, np.bool_)
    if size >= _TOO_FEW_TO_HOLD_OUT:
        total = min(int(size * _HELD_OUT_SHARE), _HELD_OUT_MOST)
        blocks = int(np.clip(total // 256, 1, _HELD_OUT_BLOCKS))
        stops = np.arange(1, blocks + 1) * size // blocks
        mask[ranges(stops - total // blocks, np.full(blocks, total // blocks))] = True
    return mask
