"""Scoring a few short texts without recency, where setting up would take longer than scoring."""

from collections.abc import Sequence

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import specialised
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.fields import fill_fields
from tallylm.models.ram.member import Member
from tallylm.models.ram.paths import Walk, walk_paths
from tallylm.models.ram.text_index import follow_matches
from tallylm.text.documents import Documents

MOST_TOKENS = 4096


class ShortReader:
    """One member, with arrays and chosen kernels that serve for text after text."""

    def __init__(self, member: Member) -> None:
        network = self._network = member.network
        self._traits, self._work, self._walk = member.traits, network.workspace(), Walk.plain()
        self._features = ContextFeatures.allocate(MOST_TOKENS, 0, len(network.text_index.layout))
        tokens, _, history, _, coded, matches, *_ = self._features
        matching = network.text_index, tokens, history, 0, 0, coded, matches
        walking = network, self._features, np.zeros((0, 2), np.int64), self._work, np.ones(0)
        self._follow_matches = specialised(follow_matches, *matching)
        self._walk_paths = specialised(walk_paths, *walking, self._walk)

    def probs(self, docs: Documents) -> Array:
        network, size = self._network, len(docs.tokens)
        tokens, leaves, history, fields, coded, matches, *_ = self._features
        tokens[:size], history[:size] = docs.tokens, docs.history()
        network.tree.leaves.take(docs.tokens, out=leaves[:size], mode="clip")
        fill_fields(self._traits, tokens, history, 0, size, fields)
        self._follow_matches(network.text_index, tokens, history, 0, size, coded, matches)
        runs, probs = np.empty((len(docs), 2), np.int64), np.ones(size)
        runs[:, 0], runs[:, 1] = docs.offsets[:-1] + docs.given, docs.offsets[1:]
        self._walk_paths(network, self._features, runs, self._work, probs, self._walk)
        return probs


class ShortReaders:
    """A model's idle readers. Each thread takes a set of its own, and puts it back."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._idle: list[list[ShortReader]] = []

    def __reduce__(self) -> tuple[type["ShortReaders"], tuple[Sequence[Member]]]:
        return ShortReaders, (self._members,)

    def mean_probs(self, docs: Documents) -> Array:
        try:
            readers = self._idle.pop()
        except IndexError:
            readers = list(map(ShortReader, self._members))
        total = readers[0].probs(docs)
        for reader in readers[1:]:
            total += reader.probs(docs)
        self._idle.append(readers)
        return total / len(readers)
