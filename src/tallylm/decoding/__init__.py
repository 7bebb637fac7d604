"""Generating text: the sampling options here, and the sampler and the regulators below."""

from dataclasses import dataclass
from typing import Annotated

from tallylm._base.errors import require
from tallylm._base.options import Options, Range

_GREEDY_BELOW = 1e-4


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """How each token is drawn.

    Attributes:
        temperature: Below 1 sharpens the distribution, and 0 takes the likeliest token.
        top_k: Keep only so many of the likeliest tokens.
        top_p: Keep the likeliest tokens up to this total probability.
        min_p: Drop tokens whose probability is below this share of the likeliest one's.
        allow_loops: Let the text repeat itself word for word.
        dry: The DRY penalty: the nats that a token loses where it first extends a repeat. Try 0.8.
        dry_base: The factor by which that penalty grows with each further token of the repeat.
        dry_allowed: The longest repeat that has no such penalty.
    """

    temperature: Annotated[float, Range(0)] = 0.8
    top_k: Annotated[int | None, Range(1)] = None
    top_p: float = 1.0
    min_p: Annotated[float, Range(0, 1)] = 0.0
    allow_loops: bool = False
    dry: Annotated[float, Range(0, 100)] = 0.0
    dry_base: Annotated[float, Range(1, 10)] = 1.75
    dry_allowed: Annotated[int, Range(1, 32)] = 2

    def check(self) -> None:
        require(0 < self.top_p <= 1, "--top-p must be above 0 and at most 1")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1 or self.min_p > 0 or self.is_greedy

    @property
    def guards_loops(self) -> bool:
        """Loops come from narrowing the model's distribution, so an exact draw needs no guard."""
        return not self.allow_loops and (self.truncates or self.temperature < 1)
