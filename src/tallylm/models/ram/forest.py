"""The step path of a model with several trees."""

from collections.abc import Sequence

import numpy as np

from tallylm._base.arrays import Array
from tallylm.interface import ALL_TOKENS
from tallylm.models.ram.paths import floored_log
from tallylm.models.ram.state import RamState


class ForestState:
    """The members' groups overlap, so a token counts only in the member that likes it most.

    That member's probability for a group is then a bound on the mean of its tokens, which is all
    that sampling needs.
    """

    def __init__(self, states: Sequence[RamState], tokens: int) -> None:
        self._states, self._tokens = states, tokens
        self._opened: tuple[float, Array, Array] | None = None  # the last split of all tokens

    def push(self, token: int) -> None:
        self._opened = None
        for state in self._states:
            state.push(token)

    def rewind(self, count: int) -> None:
        self._opened = None
        for state in self._states:
            state.rewind(count)

    def next_log_probs(self) -> Array:
        return floored_log(np.mean([np.exp(each.next_log_probs()) for each in self._states], 0))

    def log_probs_of(self, tokens: Array) -> Array:
        probs = [np.exp(each.log_probs_of(tokens)) for each in self._states]
        return floored_log(np.mean(probs, 0))

    def outcomes(self, group: int, min_prob: float) -> tuple[Array, Array]:
        if group != ALL_TOKENS:
            return self._inside(group, min_prob)
        if not (self._opened and self._opened[0] == min_prob):
            self._opened = min_prob, *self._split(min_prob)
        return self._opened[1].copy(), self._opened[2].copy()

    def _split(self, min_prob: float) -> tuple[Array, Array]:
        if min_prob == 0:
            probs = np.exp(self.next_log_probs())
            return np.arange(len(probs)), probs
        opened = [state.outcomes(ALL_TOKENS, min_prob) for state in self._states]
        least = min_prob**0.5 / 8  # each listed token costs a walk in every tree
        listed = np.unique(np.concatenate([ids[(ids >= 0) & (p >= least)] for ids, p in opened]))
        parts = [(listed, self._ask(listed).mean(axis=0))]
        for member, (ids, probs) in enumerate(opened):
            rest = ~np.isin(ids, listed)
            parts.append((self._as_groups(member, ids[rest]), probs[rest]))
        ids, probs = map(np.concatenate, zip(*parts, strict=True))
        return ids, probs

    def _inside(self, group: int, min_prob: float) -> tuple[Array, Array]:
        part, member = divmod(~group, len(self._states))
        if part < self._tokens:
            ids, probs = self._states[member].outcomes(~part, min_prob)
            return self._as_groups(member, ids), probs
        token = np.array([part - self._tokens])
        each = self._ask(token)[:, 0]
        counts_here = each.argmax() == member and not (self._opened and token in self._opened[1])
        return token, np.array([counts_here * each.mean() / max(each[member], 1e-300)])

    def _as_groups(self, member: int, ids: Array) -> Array:
        """A single token is a group too, so that the others are asked only if it is drawn."""
        parts: Array = np.where(ids < 0, ~ids, self._tokens + ids)
        groups: Array = ~(parts * len(self._states) + member)
        return groups

    def _ask(self, tokens: Array) -> Array:
        return np.array([state.probabilities(tokens) for state in self._states])
