"""The step path of a model with several trees."""

from collections.abc import Sequence

import numpy as np

from tallylm.arrays import Array
from tallylm.interface import ALL_TOKENS
from tallylm.models.ram.paths import floored_log
from tallylm.models.ram.state import RamState


class ForestState:
    """The members' groups overlap, so a token counts only in the member that likes it most.

    That member's probability for a group is then a bound on the mean of its tokens, which is all
    that sampling needs.
    """

    def __init__(self, states: Sequence[RamState]) -> None:
        self._states = states
        self._listed = np.zeros(0, np.int64)

    def push(self, token: int) -> None:
        for state in self._states:
            state.push(token)

    def rewind(self, count: int) -> None:
        for state in self._states:
            state.rewind(count)

    def next_log_probs(self) -> Array:
        return floored_log(np.mean([np.exp(each.next_log_probs()) for each in self._states], 0))

    def outcomes(self, group: int, floor: float) -> tuple[Array, Array]:
        if group != ALL_TOKENS:
            return self._inside(group, floor)
        if floor == 0:
            probs = np.exp(self.next_log_probs())
            return np.arange(len(probs)), probs
        own = [self._outcomes_of(member, group, floor) for member in range(len(self._states))]
        ids, probs = map(np.concatenate, zip(*own, strict=True))
        self._listed, groups = np.unique(ids[ids >= 0]), ids < 0
        means = self._ask(self._listed).mean(axis=0)
        return np.append(self._listed, ids[groups]), np.append(means, probs[groups])

    def _inside(self, group: int, floor: float) -> tuple[Array, Array]:
        node, member = divmod(~group, len(self._states))
        ids, probs = self._outcomes_of(member, ~node, floor)
        tokens = np.flatnonzero(ids >= 0)
        each = self._ask(ids[tokens])
        counts_here = (each.argmax(axis=0) == member) & ~np.isin(ids[tokens], self._listed)
        probs[tokens] *= counts_here * each.mean(axis=0) / np.maximum(each[member], 1e-300)
        return ids, probs

    def _outcomes_of(self, member: int, group: int, floor: float) -> tuple[Array, Array]:
        ids, probs = self._states[member].outcomes(group, floor)
        return np.where(ids < 0, ~(~ids * len(self._states) + member), ids), probs.copy()

    def _ask(self, tokens: Array) -> Array:
        return np.array([state.probabilities(tokens) for state in self._states])
