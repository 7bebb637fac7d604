"""Training again on the examples that a layer is closest to confusing."""

import numpy as np
from numpy.typing import ArrayLike

from tallylm.errors import require
from tallylm.ramnet.bits import as_bits
from tallylm.ramnet.layers import RAMLayer

_RIVALS = 256


def train_contrastive(
    layer: RAMLayer,
    inputs: ArrayLike,
    targets: ArrayLike,
    *,
    margin: float = 0.25,
    epochs: int = 3,
    seed: int = 0,
) -> int:
    """Set each example beside one with its target, and the most confusable one with another.

    Where its output is not nearer the first by `margin`, a share of the bits, all three are
    written again. Return how often that was so in the last epoch.
    """
    x, y = as_bits(inputs, layer.inputs), as_bits(targets, len(layer))
    require(
        x.ndim == y.ndim == 2 and len(x) == len(y), "give rows of inputs, and a target for each"
    )
    kinds = np.unique(y, axis=0, return_inverse=True)[1].ravel()
    chance, missed = np.random.default_rng(seed), 0
    for _ in range(epochs if kinds.any() else 0):
        missed = 0
        for anchor in chance.permutation(len(x)):
            like = chance.choice(np.flatnonzero(kinds == kinds[anchor]))
            others = chance.permutation(np.flatnonzero(kinds != kinds[anchor]))[:_RIVALS]
            outputs = layer(x[[anchor, like, *others]])
            nearness = (outputs[1:] == outputs[0]).mean(1)
            if nearness[0] - nearness[1:].max() < margin:
                three = [like, others[nearness[1:].argmax()], anchor]
                layer.write(x[three], y[three], overwrite=True)
                missed += 1
    return missed
