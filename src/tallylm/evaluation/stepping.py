"""Moving the step path among sequences of tokens, and every way to spell a text's tail."""

import math
from heapq import nlargest
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from tallylm._base.arrays import Array
from tallylm.interface import State
from tallylm.text.prefixes import TokenIndex, shared_length

Path = tuple[int, ...]
"""Tokens after a `Stepper`'s context."""

_PATHS_FOR_AN_OFFSET = 2
_NEGLIGIBLE = math.log(1e-4)


@runtime_checkable
class ScoresFewTokens(Protocol):
    """A state that scores a few next tokens far sooner than all."""

    def log_probs_of(self, tokens: Array) -> Array:
        """`next_log_probs()[tokens]`."""


class Stepper:
    """A state that goes to any context and any path after it, rewinding no more than it must."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._context: list[int] = []
        self._path: Path = ()
        self._of_few = state.log_probs_of if isinstance(state, ScoresFewTokens) else None

    def set_context(self, tokens: list[int], unchanged: int = 0) -> None:
        """The context becomes its first `unchanged` tokens and then these."""
        kept = shared_length(self._context[unchanged:], tokens)
        self.state.rewind(len(self._context) - unchanged - kept + len(self._path))
        self._context[unchanged:], self._path = tokens, ()
        for token in tokens[kept:]:
            self.state.push(token)

    def go(self, path: Path) -> None:
        state, old = self.state, self._path
        if (kept := shared_length(old, path)) < len(old):
            state.rewind(len(old) - kept)
        for token in path[kept:]:
            state.push(token)
        self._path = path

    def log_probs_of(self, tokens: Array) -> Array:
        return self._of_few(tokens) if self._of_few else self.state.next_log_probs()[tokens]


class Opening(NamedTuple):
    """Tokens that spell the start of a tail, from which one more may spell the rest."""

    path: Path
    log_prob: float
    missing: bytes
    next_probs: Array  # of the tokens that start with `missing`, in the index's order


def spell_tail(stepper: Stepper, index: TokenIndex, tail: bytes) -> tuple[list[Opening], float]:
    """The ways into a tail, and the log probability that the text after the context starts so.

    It is a beam search along the tail's bytes, since the ways to cut them grow exponentially.
    """
    reached: list[list[tuple[float, Path]]] = [[] for _ in tail]
    reached[0].append((0.0, ()))
    openings, total = [], -math.inf
    for offset in range(len(tail)):
        missing = tail[offset:]
        for log_prob, path in nlargest(_PATHS_FOR_AN_OFFSET, reached[offset]):
            further = (each for paths in reached[offset:] for each, _ in paths)
            if log_prob < max(total, *further) + _NEGLIGIBLE:
                break
            stepper.go(path)
            ending = index.starting_with(missing)
            parts = [
                (size, token)
                for size in range(1, len(missing))
                for token in index.spelling(missing[:size]).tolist()
            ]
            logs = stepper.log_probs_of(
                np.append(ending, np.array([t for _, t in parts], np.int64))
            )
            probs = np.exp(logs[: len(ending)], dtype=np.float64)
            if mass := probs.sum():
                openings.append(Opening(path, log_prob, missing, probs))
                total = float(np.logaddexp(total, log_prob + math.log(mass)))
            for (size, token), log in zip(parts, logs[len(ending) :].tolist(), strict=True):
                reached[offset + size].append((log_prob + log, (*path, token)))
    return openings, total
