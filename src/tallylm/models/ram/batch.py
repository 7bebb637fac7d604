"""The batch path: what the members of a model make of the tokens of a text."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Literal

import numpy as np

from tallylm._base.arrays import Array, ranges, spans
from tallylm.models.ram.features import HORIZON, ContextFeatures
from tallylm.models.ram.frontier import Frontier, list_likely
from tallylm.models.ram.mixer import COLUMNS, INPUTS
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, walk_paths
from tallylm.text.documents import Documents

Sought = Literal["any likelier"] | float | None
"""What to find beside a token: any that is likelier, or the likeliest above a probability."""

_SAMPLED_TOKENS = 1000


class Reader:
    """One member on one text, for one thread."""

    def __init__(self, network: Network, features: ContextFeatures) -> None:
        self.network, self.features, self.work = network, features, network.workspace()

    @cached_property
    def _frontier(self) -> Frontier:
        return Frontier.for_network(self.network)

    @cached_property
    def bounds(self) -> Array:
        """For `Walk.bounds`. It serves for one walk over each position."""
        return np.zeros((len(self.features.tokens), 2))

    def walk(self, runs: Array, probs: Array, walk: Walk) -> None:
        walk_paths(self.network, self.features, runs, self.work, probs, walk)

    def sample_inputs(self, runs: Array) -> Array:
        """The mixer's inputs along the first of these runs, for `AdamState`."""
        tree, rows = self.network.tree, self.network.mixer.layers[0, INPUTS]
        runs = runs[:_SAMPLED_TOKENS]
        positions = ranges(runs[:, 0], runs[:, 1] - runs[:, 0])[:_SAMPLED_TOKENS]
        tiles = tree.depths()[self.features.tokens[positions]].sum() // COLUMNS
        record, tokens = np.empty((tiles, 2, rows, COLUMNS), np.float32), self.features.tokens
        walk = Walk.plain(tree.leaves[tokens[positions]], record)
        if tiles:
            self.walk(runs_at(positions), np.ones(len(positions)), walk)
        return record[:, 1]

    def ask(self, positions: Array, tokens: Array) -> Array:
        """The probability of each token at its position."""
        probs = np.ones(len(tokens))
        self.walk(runs_at(positions), probs, Walk.plain(asked=self.network.tree.leaves[tokens]))
        return probs

    def likely(
        self, positions: Array, min_probs: Array, any_other: bool = False
    ) -> tuple[Array, Array]:
        """What `list_likely` finds, and the probability of each."""
        most = np.minimum(1 / np.maximum(min_probs, 1e-9) + 1, len(self.network.tree.tokens))
        found = np.empty(len(positions) if any_other else int(most.sum()), np.int64)
        probs, text = np.empty(len(found)), (self.features, runs_at(positions))
        size = list_likely(
            self.network, *text, self.work, self._frontier, min_probs, any_other, found, probs
        )
        return found[:size], probs[:size]


def runs_in(docs: Documents, span: tuple[int, int]) -> Array:
    """The predicted tokens of a span, as (start, stop) runs."""
    first = np.searchsorted(docs.offsets, span[0], "right") - 1
    offsets = docs.offsets[first : np.searchsorted(docs.offsets, span[1]) + 1]
    starts = offsets[:-1] + docs.given[first : first + len(offsets) - 1]
    return np.column_stack([starts, offsets[1:]]).clip(*span)


def runs_at(positions: Array) -> Array:
    """The positions in order, with neighbours joined so that they are looked up together."""
    starts = positions[np.diff(positions, prepend=-2) != 1]
    return np.column_stack([starts, positions[np.diff(positions, append=-2) != 1] + 1])


def score_sections(
    docs: Documents, size: int, reach: int, score: Callable[[Documents], Array]
) -> Array:
    """The rows of `score_span`, from sections that have all the context that they need."""
    if 0 < len(docs.tokens) <= size:
        return score(docs)
    found = np.empty((2, len(docs.tokens)))
    for start, stop in spans(len(docs.tokens), size):
        found[:, start:stop] = score(docs.section(start, stop, HORIZON + reach))[:, start - stop :]
    return found


def score_span(
    readers: Sequence[Reader],
    docs: Documents,
    span: tuple[int, int],
    sought: Sought,
    found: Array,
    walks: Sequence[Walk] = (),
) -> None:
    """Fill a span of `found`, which is all ones, with two rows of probabilities.

    The first is each token's. The second is that of what is `sought`, or else the bar to pass.
    With `walks`, one for each reader, they learn on the way.
    """
    (probs, best), part, runs = found, slice(*span), runs_in(docs, span)
    total, any_other = np.zeros(span[1] - span[0]), sought == "any likelier"
    for reader, walk in zip(readers, walks or repeat(Walk.plain()), strict=False):
        probs[part] = 1
        reader.walk(runs, probs, walk._replace(bounds=reader.bounds) if any_other else walk)
        total += probs[part]
    probs[part] = total / len(readers)
    if not sought:
        return
    best[part] = probs[part] if any_other else np.maximum(probs[part], sought)
    positions = span[0] + np.flatnonzero(probs[part] <= 0.5)
    if any_other:  # the branches beside the path often settle it
        bounds, bar = np.array([each.bounds[positions] for each in readers]), probs[positions]
        least, most = bounds[..., 0].max(axis=0) / len(readers), bounds[..., 1].mean(axis=0)
        best[positions] = np.maximum(bar, least)
        positions = positions[(least <= bar) & (bar < most)]
        listed, ahead = readers[0].likely(positions, probs[positions], True)
        if len(readers) == 1:
            best[listed >> 32] = ahead
            return
        at, tokens = listed >> 32, listed & 0xFFFFFFFF
        best[at] = ahead / len(readers)
        for reader in readers[1:]:  # the others are asked only until the mean is past the bar
            still = best[at] <= probs[at]
            at, tokens = at[still], tokens[still]
            best[at] += reader.ask(at, tokens) / len(readers)
    # A token can pass a bar in the mean only if it does so in some member. The first member's
    # favourites mostly settle it, so they are tried first.
    for proposers in filter(None, (readers[:1], readers[1:])):
        if any_other:
            positions = positions[best[positions] <= probs[positions]]
        at, tokens, means = likely_in_mean(readers, proposers, positions, best[positions])
        other = tokens != readers[0].features.tokens[at]
        np.maximum.at(best, at[other], means[other])


def likely_in_mean(
    readers: Sequence[Reader], proposers: Sequence[Reader], positions: Array, min_probs: Array
) -> tuple[Array, Array, Array]:
    """The positions and tokens that pass `min_probs` for a proposer, and their mean probability."""
    proposed = [each.likely(positions, min_probs) for each in proposers]
    if len(readers) == 1:
        listed, probs = proposed[0]
        return listed >> 32, listed & 0xFFFFFFFF, probs
    listed = np.unique(np.concatenate([pairs for pairs, _ in proposed]))
    at, tokens = listed >> 32, listed & 0xFFFFFFFF
    return at, tokens, np.mean([each.ask(at, tokens) for each in readers], axis=0)
