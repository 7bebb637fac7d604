"""The encoded texts that a classifier trains on, with a row for each feature that is kept."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime import scratch
from tallylm._runtime.budget import working_bytes
from tallylm._runtime.parallel import map_anywhere
from tallylm.models.classifier import scoring
from tallylm.models.classifier.examples import Block, Examples, Ragged, Tokens, encode
from tallylm.models.classifier.features import (
    KINDS,
    WORD,
    WORD_PAIR,
    kinds_of,
)
from tallylm.models.classifier.folds import Part, View
from tallylm.models.classifier.rows import Rows
from tallylm.tables.counts import Counts, merge
from tallylm.text.documents import Texts

SMALL_BYTES = 1 << 20  # a set this small has time and room for more
_MOST_ENTRIES, _BYTES_FOR_AN_ENTRY = 1 << 24, 16
_SPARE_SLOTS = 15
_SAMPLED_BLOCKS, _MOST_RECORD_WORDS = 32, 3 << 20


class TrainingSet(NamedTuple):
    views: Sequence[View]
    lengths: Array  # float32[texts]: log(1 + distinct tokens)
    label_counts: Array
    tokens: Tokens  # the common ones, commonest first
    size: int  # in bytes

    @classmethod
    def of(cls, examples: Iterable[Examples], labels: int) -> "TrainingSet":
        parts: list[list[Part]] = [[], []]
        samples: list[Tokens] = []
        style_counts: list[Counts] = []
        lengths, size = [], 0

        def content_counts() -> Iterator[Counts]:
            nonlocal size
            for block in progress.track(map_anywhere(encode, examples), "Encoding", None):
                targets = Ragged(*map(scratch.keep, block.labels))
                for view, (arrays, addresses, _) in enumerate(block.views):
                    kept = Block(*map(scratch.keep, arrays))
                    by_feature = map(scratch.keep, (addresses, kinds_of(addresses) != WORD_PAIR))
                    parts[view].append(Part._make([kept, *by_feature, targets, block.ranks]))
                lengths.append(scratch.keep(np.log1p(block.lengths, dtype=np.float32)))
                style_counts[:] = [merge([*style_counts, block.views[1].counts])]
                if len(samples) < _SAMPLED_BLOCKS:
                    samples.append(block.tokens)
                size += len(block.tokens.spellings.data)
                yield block.views[0].counts

        counts = [merge(content_counts()), *style_counts]
        most_labels = max(int(np.diff(part.labels.offsets).max(initial=0)) for part in parts[0])
        slots = min(labels, most_labels + _SPARE_SLOTS)
        views = [_view_of(each, counts.pop(0), labels, slots, size) for each in parts]
        seen = sum(np.bincount(part.labels.values, minlength=labels) for part in parts[0])
        tokens = _commonest(samples, _MOST_RECORD_WORDS // scoring.record_words(labels))
        return cls(views, scratch.concatenate(lengths, np.float32), np.asarray(seen), tokens, size)


def _view_of(parts: list[Part], counts: Counts, labels: int, slots: int, size: int) -> View:
    """The parts come with their features' addresses, which become rows."""
    rarity = np.where(np.arange(KINDS) < WORD_PAIR, 1, 2)
    least_cut = int(size > SMALL_BYTES)  # pairs that are seen once help only a small set
    affordable = working_bytes() // _BYTES_FOR_AN_ENTRY
    rows = Rows.of(counts, labels, rarity, least_cut, min(_MOST_ENTRIES, affordable))
    if affordable < _MOST_ENTRIES and rows.least_counts[WORD] > 1:
        progress.notice("Left out the rarest features, to stay within the memory.")
    for index, part in enumerate(parts):
        found = np.searchsorted(rows.addresses, part.rows).clip(max=len(rows.addresses) - 1)
        found[rows.addresses[found] != part.rows] = 0
        parts[index] = part._replace(rows=scratch.keep(found.astype(np.int32)))
    return View(parts, rows, labels, slots)


def _commonest(samples: Sequence[Tokens], most: int) -> Tokens:
    addresses = np.concatenate([sample.addresses for sample in samples])
    distinct, firsts, ids = np.unique(addresses, return_index=True, return_inverse=True)
    counts = np.bincount(ids, np.concatenate([sample.counts for sample in samples]))
    chosen = np.argsort(-counts, kind="stable")[:most]
    spellings = sum((sample.spellings for sample in samples), Texts.of([]))
    return Tokens(distinct[chosen], counts[chosen], spellings[firsts[chosen]])
