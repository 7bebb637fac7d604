"""Training hand-assembled blocks, by trying each way in which they could share the work."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import product
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.ramnet.attention import SoftRAMAttention

if TYPE_CHECKING:
    from tallylm.ramnet.transformer import RAMTransformerBlock

CANCELS = (False, False), (False, True), (True, False), (True, True)  # attention, then FFN
_TELLING_GAIN = 0.1  # in the share right, for a mask to be named as the cause

Plan = TypeVar("Plan")
Shares = tuple[float, float]
"""Of the sequences that come out right, and of the tokens."""


def shares_right(outputs: Iterable[Array], targets: Sequence[Array]) -> Shares:
    right = [(got == wanted).all(1) for got, wanted in zip(outputs, targets, strict=True)]
    return float(np.mean([row.all() for row in right])), float(np.concatenate(right).mean())


def fit_best(plans: Iterable[Plan], fit: Callable[[Plan], Shares]) -> Shares:
    """Fit by each plan until one is perfect, and else end on the first of the best."""
    tried = []
    for plan in plans:
        tried.append((fit(plan), plan))
        if tried[-1][0][0] == 1:
            break
    best = max(tried, key=lambda pair: pair[0])
    return best[0] if best is tried[-1] else fit(best[1])


def fit_stack(blocks: Sequence["RAMTransformerBlock"], xs: list[Array], ys: list[Array]) -> float:
    """Return the share of the sequences that come out right. Warn if a mask is to blame."""
    alike = xs and [x.shape for x in xs] == [y.shape for y in ys]
    require(alike, "give some sequences, each with a target of the same shape")
    share = _fit_stack(blocks, xs, ys)
    if share < 1 and (masked := _masked(blocks)):
        unmasked = deepcopy(blocks)
        for attention in _masked(unmasked):
            attention.mask = "full"
        if (possible := _fit_stack(unmasked, xs, ys)) > share + _TELLING_GAIN:
            progress.warn(
                f'Only {share:.0%} of the sequences come out right, since mask="{masked[0].mask}" '
                f'hides tokens that the targets need. With mask="full", {possible:.0%} do.'
            )
    return share


def _masked(blocks: Sequence["RAMTransformerBlock"]) -> list[SoftRAMAttention]:
    parts = (block.attention for block in blocks)
    return [part for part in parts if isinstance(part, SoftRAMAttention) and part.mask != "full"]


def _fit_stack(blocks: Sequence["RAMTransformerBlock"], xs: list[Array], ys: list[Array]) -> float:
    """A block that cannot reach the targets may spoil the input of one that can.

    So a plan has some of the lowest blocks only copy. It also says whether the blocks with nothing
    to learn cancel their input, which pays only once those above them are trained.
    """
    computed = [block for block in blocks if block.residual and not block.trainable]
    learned = [block for block in blocks if block.trainable]

    def fit(plan: tuple[tuple[bool, bool], int]) -> Shares:
        cancels, copying = plan
        for block in computed:
            block.cancels = cancels
        below, goals, inputs = list(blocks), ys, xs
        while learned and below[-1].attention is None and not below[-1].trainable:
            goals = below.pop()._before_ffn(goals)
        for block in blocks:
            if block.trainable:
                block._fit(inputs, inputs if block in learned[:copying] else goals)
            inputs = list(map(block, inputs))
        return shares_right(inputs, ys)

    ways = CANCELS if computed else CANCELS[:1]
    return fit_best(product(ways, range(len(learned) or 1)), fit)[0]
