"""Held-out text for the mixer: folds of long blocks, read in every way that the model will be."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, offsets_of, ranges
from tallylm._runtime import scratch
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

FOLDS = 6
# Blocks are long, so that the tables know as little of their subject as of a new document's.
_BLOCKS = 12
MOST_HELD_OUT = 600_000
_TEST_SHARE = 0.04
_SHORTEST_PIECE, _LONGEST_PIECE = 16, 512
_LINES_CUT, _STRETCH = 0.7, 4096
_LARGE_SCRIPT, _UNSEEN_KINDS = 0.1, 0.4  # shares of the tokens, and of the vocabulary
_RUN = 8  # neighbouring tokens are drawn together, which spares the cache


class FoldSplit(NamedTuple):
    """Positions of the counted tokens: in each fold's blocks, and in no fold."""

    folds: list[list[Array]]
    rest: Array


class FoldSample(NamedTuple):
    """A fold's text, and runs of it as (start, stop)."""

    docs: Documents
    training: Array  # in random order, and all in the whole text
    test: Array

    def mixed(self, share: float = 0.45) -> Array:
        """The training runs, with a share of them moved to the text in pieces."""
        moved = np.diff(np.floor(np.arange(len(self.training) + 1) * share)) > 0
        runs: Array = self.training + len(self.docs.tokens) // 2 * moved[:, None]
        return runs


def split_text(counted: Array, most: int = MOST_HELD_OUT, shift: float = 0.0) -> FoldSplit:
    """Hold out up to `most` tokens. A `shift` from 0 to 1 moves the blocks along the text."""
    edges = np.arange(_BLOCKS + 1) * len(counted) // _BLOCKS
    sizes = np.minimum(np.diff(edges), max(1, most // _BLOCKS))
    starts = np.minimum(edges[:-1] + (shift * np.diff(edges)).astype(int), edges[1:] - sizes)
    blocks = [
        counted[start : start + size] for start, size in zip(starts, sizes, strict=True) if size
    ]
    folds = [blocks[fold::FOLDS] for fold in range(min(FOLDS, len(blocks)))]
    gaps = zip(np.append(0, starts + sizes), np.append(starts, len(counted)), strict=True)
    rest = [counted[start:stop] for start, stop in gaps]
    return FoldSplit(folds, np.concatenate(rest, out=scratch.empty(sum(map(len, rest)), np.int64)))


def draw_sample(
    docs: Documents, blocks: list[Array], newline: int, tokens: int, rng: np.random.Generator
) -> FoldSample:
    """Draw about `tokens` tokens of the blocks, and keep the end of each block for a test.

    The text stands twice: whole, and cut into pieces as windows and single lines cut it.
    """
    sections, training, test, size = [], [], [], 0
    for block in blocks:
        # Long stretches of copied text between two counted tokens are left out.
        for part in np.split(np.arange(len(block)), np.flatnonzero(np.diff(block) > 4096) + 1):
            start, stop = int(block[part[0]]), int(block[part[-1]]) + 1
            sections.append(docs.section(start, stop, 1))
            size += len(sections[-1].tokens)
            positions, tested = block[part] + size - stop, part >= (1 - _TEST_SHARE) * len(block)
            training.append(positions[~tested])
            test.append(positions[tested])
    whole = Documents.join(sections)

    runs = _runs_of(np.concatenate(training), _RUN if size > 5_000 else 1)
    passes = tokens / (runs[:, 1] - runs[:, 0]).sum()
    order = np.concatenate([rng.permutation(len(runs)) for _ in range(int(passes) + 1)])
    runs = runs[order[: max(1, round(passes * len(runs)))]]
    both = Documents.join([whole, _in_pieces(whole, newline, rng)])
    return FoldSample(both, runs, _runs_of(np.concatenate(test), size))


def with_unseen_characters(
    sample: FoldSample, tokenizer: Tokenizer, rng: np.random.Generator
) -> FoldSample | None:
    """The sample with some kinds of character spelled in bytes, if it is in a large script.

    New text in such a script often has characters that the vocabulary lacks. Their bytes stand in
    no table, so only the caches can predict them, and no fold would show the mixer that.
    """
    sizes, docs = tokenizer.pieces.sizes, sample.docs
    if tokenizer.spec != "char+byte" or np.mean(sizes[docs.tokens] >= 3) < _LARGE_SCRIPT:
        return None
    spelled = (sizes >= 3) & (rng.random(len(sizes)) < _UNSEEN_KINDS)
    lengths = np.where(spelled, sizes, 1)[docs.tokens]
    tokens, moved = np.repeat(docs.tokens, lengths), offsets_of(lengths)
    unseen = docs.tokens[spelled[docs.tokens]]
    pieces = tokenizer.pieces
    # Each byte's token is its value.
    tokens[spelled[tokens]] = pieces.array[ranges(pieces.starts[unseen], sizes[unseen])]
    docs = Documents(tokens, moved[docs.offsets], docs.given * 0)
    return FoldSample(docs, moved[sample.training[::2]], sample.test[:0])


def _runs_of(positions: Array, longest: int) -> Array:
    """Rising positions as (start, stop) runs."""
    if not len(positions):
        return np.zeros((0, 2), np.int64)
    first = np.flatnonzero((np.diff(positions, prepend=-2) > 1) | (positions % longest == 0))
    return np.column_stack(
        [positions[first], np.append(positions[first[1:] - 1], positions[-1]) + 1]
    )


def _in_pieces(docs: Documents, newline: int, rng: np.random.Generator) -> Documents:
    size = len(docs.tokens)
    bounds = np.log(_SHORTEST_PIECE), np.log(_LONGEST_PIECE)
    cuts = np.cumsum(np.exp(rng.uniform(*bounds, size // _SHORTEST_PIECE + 1)).astype(np.int64))
    newlines = np.flatnonzero(docs.tokens == newline)
    # Lines are cut in every other stretch alone, or no piece would be as long as a window.
    line_starts = newlines[rng.random(len(newlines)) < _LINES_CUT * (newlines // _STRETCH % 2)]
    offsets = np.union1d(docs.offsets, np.append(cuts[cuts < size], line_starts))
    return Documents(docs.tokens, offsets, np.zeros(len(offsets) - 1))
