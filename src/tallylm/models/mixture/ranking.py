"""Whether a token is a blend's likeliest, with as few whole distributions as can be."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from tallylm.arrays import Array
from tallylm.interface import ALL_TOKENS, PEAK_FLOOR, Groups, LanguageModel, Peaks, State
from tallylm.text.documents import Documents

_NONE = np.zeros(0, np.int64)
_LEAST_FLOOR = 1e-5
_TIE = 1 + 1e-6


class _Known(NamedTuple):
    """Part of a distribution. No token that is not listed passes `ceiling`."""

    tokens: Array
    probs: Array
    ceiling: float


def find_hits(
    models: Sequence[LanguageModel], docs: Documents, peaks: Sequence[Peaks], weights: Array
) -> Array:
    probs = np.exp(np.column_stack([each.log_probs for each in peaks]))
    highest = np.column_stack([each.highest for each in peaks])
    own = (weights * probs).sum(1) * _TIE
    hits: Array = (weights * np.minimum(highest, 1 - probs)).sum(1) <= own
    misses = (weights * highest * (highest > PEAK_FLOOR)).max(1) > own
    places = np.flatnonzero(~hits & ~misses & docs.predicted())
    starts = docs.offsets[np.searchsorted(docs.offsets, places, "right") - 1]
    states, begun, read = [model.start() for model in models], 0, 0
    for place, start in zip(places.tolist(), starts.tolist(), strict=True):
        for state in states:
            if start != begun:
                state.rewind(read - begun)
            for token in docs.tokens[max(start, read) : place].tolist():
                state.push(token)
        begun, read = start, place
        known = [_from_batch(each, place) for each in peaks]
        hits[place] = _decide(states, known, weights[place], int(docs.tokens[place]), own[place])
    return hits


def _from_batch(peaks: Peaks, place: int) -> _Known:
    if peaks.leaders is None or peaks.leader_probs is None:
        return _Known(_NONE, _NONE, peaks.highest[place])
    probs = peaks.leader_probs[place]
    return _Known(peaks.leaders[place], probs, probs[-1])


def _decide(
    states: Sequence[State], known: list[_Known], weights: Array, token: int, own: float
) -> bool:
    """Bound every rival from both sides, and open the vaguest model until that is enough."""
    while True:
        slack = weights * [each.ceiling for each in known]
        size = 1 + max(token, *(each.tokens.max(initial=0) for each in known))
        least, above_slack = np.zeros(size), np.zeros(size)
        for (tokens, probs, ceiling), weight in zip(known, weights, strict=True):
            least[tokens] += weight * probs
            above_slack[tokens] += weight * (probs - ceiling)
        least[token] = above_slack[token] = 0
        if not least.max() <= own:  # a NaN must end the loop too
            return False
        if slack.sum() + above_slack.max() <= own:
            return True
        # A model that listed nothing is a table model, and cheap to ask.
        unasked = [each.tokens is _NONE for each in known]
        vaguest = int((slack + unasked).argmax())
        known[vaguest] = _opened(states[vaguest], min(known[vaguest].ceiling, own) / 8)


def _opened(state: State, floor: float) -> _Known:
    if hasattr(state, "outcomes") and floor > _LEAST_FLOOR:
        ids, probs = cast(Groups, state).outcomes(ALL_TOKENS, floor)
        if (ceiling := probs[ids < 0].max(initial=0)) < 4 * floor:  # or it has hardly opened
            return _Known(ids[ids >= 0], probs[ids >= 0], ceiling)
    probs = np.exp(state.next_log_probs())
    return _Known(np.arange(len(probs)), probs, 0.0)
