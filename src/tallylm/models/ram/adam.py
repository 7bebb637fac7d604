"""The mixer's gradient by backpropagation, and Adam's update of its weights."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import int64, subroutine
from tallylm._kernels.lanes import WIDTH, load, splat, sqrt, store, where_less
from tallylm._kernels.matrices import multiply, whole_blocks
from tallylm._kernels.memory import keep_rolled, read, write
from tallylm.models.ram.mixer import (
    COLUMNS,
    IN_ROW,
    INPUTS,
    LEAK,
    OFFSET,
    OUT_ROW,
    OUTPUTS,
    PITCH,
    STRIDE,
    Mixer,
    aligned_zeros,
    flip_row,
    logit_row,
)

_MOMENTUM, _VARIANCE_MEMORY = 0.9, 0.998


class AdamState(NamedTuple):
    """What Adam needs beside the weights."""

    gradient: Array
    momentum: Array
    variance: Array
    errors: Array  # the loss's derivative by each number of the tile
    transposed: Array
    steps: Array  # updates made, and tiles since the last one

    @classmethod
    def for_mixer(cls, mixer: Mixer) -> "AdamState":
        gradient, momentum, variance = (aligned_zeros(len(mixer.weights)) for _ in range(3))
        errors = mixer.new_tile()
        errors[:] = 0
        transposed = aligned_zeros(COLUMNS * mixer.layers[:, PITCH].max())
        return cls(gradient, momentum, variance, errors, transposed, np.zeros(2, np.int64))

    @classmethod
    def idle(cls) -> "AdamState":
        """For a walk that only scores."""
        return cls.for_mixer(Mixer.shaped(0, ()))


@subroutine
def backward(mixer: Mixer, tile: Array, adam: AdamState) -> None:
    """Add a full tile's gradient, given the loss's derivatives in the logit row."""
    errors = adam.errors
    last = len(mixer.layers) - 1
    weights = mixer.layers[last, OUT_ROW] * STRIDE
    for column in range(0, COLUMNS, WIDTH):
        error = load(tile, logit_row(tile) + column) * load(tile, flip_row(tile) + column)
        for cell in range(column, mixer.signed * STRIDE, STRIDE):
            store(errors, weights + cell, error * load(tile, cell))
    for layer in range(last, -1, -1):
        at = mixer.layers[layer]
        inputs, outputs, pitch = at[IN_ROW] * STRIDE, at[OUT_ROW] * STRIDE, at[PITCH]
        padded = whole_blocks(at[OUTPUTS])
        for column in range(COLUMNS):
            for output in range(at[OUTPUTS]):
                error_of_one = read(errors, outputs + output * STRIDE + column)
                write(adam.transposed, column * pitch + output, error_of_one)
            for padding in range(at[OUTPUTS], padded):
                keep_rolled()
                write(adam.transposed, column * pitch + padding, 0.0)
        multiply(
            adam.gradient,
            (at[OFFSET], pitch),
            tile,
            (inputs, STRIDE, 1),
            adam.transposed,
            (0, pitch),
            (at[INPUTS], COLUMNS, padded),
            layer >= 0,
            1.0,
            int64(0),
        )
        if layer > 0:
            units = mixer.layers[layer - 1, OUTPUTS]
            multiply(
                errors,
                (inputs, STRIDE),
                mixer.weights,
                (at[OFFSET], pitch, 1),
                errors,
                (outputs, STRIDE),
                (units, at[OUTPUTS], COLUMNS),
                layer < 0,
                1.0,
                int64(0),
            )
            for cell in range(inputs, inputs + units * STRIDE, WIDTH):
                slope = where_less(0.0, load(tile, cell), 1.0, LEAK)
                store(errors, cell, load(errors, cell) * slope)


@subroutine
def step(mixer: Mixer, adam: AdamState, rate: float) -> None:
    """One Adam update from the gradient so far."""
    adam.steps[0] += 1
    updates = float(adam.steps[0])
    rate *= np.sqrt(1 - _VARIANCE_MEMORY**updates) / (1 - _MOMENTUM**updates)
    for i in range(0, len(mixer.weights), WIDTH):
        gradient = load(adam.gradient, i) + 1e-12  # keeps dead units clear of slow subnormals
        momentum = load(adam.momentum, i) * _MOMENTUM + gradient * (1 - _MOMENTUM)
        variance = load(adam.variance, i) * _VARIANCE_MEMORY
        variance += gradient * gradient * (1 - _VARIANCE_MEMORY)
        store(adam.gradient, i, splat(0.0))
        store(adam.momentum, i, momentum)
        store(adam.variance, i, variance)
        store(mixer.weights, i, load(mixer.weights, i) - momentum * rate / (sqrt(variance) + 1e-4))
