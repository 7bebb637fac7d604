"""The overfitting monitor: is the search fitting the text that it selects on?"""

import math

from tallylm.search.methods import Score

STOP = 0
_STRONG, _FATAL, _RELIEF = 0.01, 0.03, -0.01
_PATIENCE = 10


def drift(start: Score, now: Score) -> float:
    """How far validation perplexity over selection perplexity has risen from its start."""
    return math.expm1(min(now.validation_loss - now.loss - start.validation_loss + start.loss, 9))


def next_heat(heat: int, risen: float, idle_rounds: int) -> int:
    """The most moves that a mutation makes: 1 normally, more for diversity, or `STOP`.

    On little data the ratio moves by chance, so a search goes on while validation still gains.
    """
    if risen > _FATAL and idle_rounds >= _PATIENCE:
        return STOP
    if risen > _STRONG:
        return 3
    if risen > 0:
        return 2
    return 1 if risen <= _RELIEF else heat
