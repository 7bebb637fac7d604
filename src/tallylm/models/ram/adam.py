"""The mixer's gradient by backpropagation, and Adam's update of its weights.

The neurons mostly agree, so the mixer's inputs are nearly collinear, and what there is to learn
lies in their small differences. Adam therefore works on whitened inputs, which takes a third of
the steps. The whitening is linear, so it is applied to the gradient and not to every tile.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, load, splat, sqrt, store, where_less
from tallylm._kernels.matrices import multiply, whole_blocks
from tallylm._kernels.memory import array_at, keep_rolled, read, write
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
    input_whitening: Array  # float32[inputs, inputs], of the first layer
    term_whitening: Array  # float32[signed, pitch], of the numbers that the last layer weighs

    @classmethod
    def for_mixer(
        cls, mixer: Mixer, sample: Array | None = None, damping: float = 1.0
    ) -> "AdamState":
        """Whiten by a `sample` of tiles as `forward` leaves them. More `damping` whitens less."""
        sample = mixer.new_tile()[None] if sample is None else sample
        gradient, momentum, variance = (aligned_zeros(len(mixer.weights)) for _ in range(3))
        errors = aligned_zeros(mixer.new_tile().size)
        transposed = aligned_zeros(max(COLUMNS * mixer.layers[:, PITCH].max(), len(gradient)))
        terms = np.zeros((mixer.signed, mixer.layers[-1, PITCH]), np.float32)
        terms[:, : mixer.signed] = _whitening(sample[:, : mixer.signed], damping)
        inputs, steps = (
            _whitening(sample[:, : mixer.layers[0, INPUTS]], damping),
            np.zeros(2, np.int64),
        )
        return cls(
            gradient, momentum, variance, errors, transposed, steps, inputs.ravel(), terms.ravel()
        )

    @classmethod
    def idle(cls) -> "AdamState":
        """For a walk that only scores."""
        return cls.for_mixer(Mixer.shaped(0, ()))


def _whitening(sample: Array, damping: float) -> Array:
    """The symmetric matrix that decorrelates the rows, or the identity if the sample is small."""
    tiles, rows, _ = sample.shape
    if tiles < 4:
        return np.eye(rows, dtype=np.float32)
    columns = sample.swapaxes(0, 1).reshape(rows, -1).astype(np.float64)
    variances, axes = np.linalg.eigh(columns @ columns.T / columns.shape[1])
    matrix: Array = (axes * np.sqrt((1 + damping) / (variances + damping))) @ axes.T
    return matrix.astype(np.float32)


@subroutine
def _product(
    out: Array,
    out_at: tuple[int, int],
    left: Array,
    left_at: tuple[int, int, int],
    right: Array,
    right_at: tuple[int, int],
    shape: tuple[int, int, int],
    add: bool,
) -> None:
    """`multiply` on flat arrays, compiled once."""
    multiply(out, out_at, left, left_at, right, right_at, shape, add, 1.0, int64(0))


@subroutine
def backward(mixer: Mixer, tile: Array, adam: AdamState) -> None:
    """Add a full tile's gradient, given the loss's derivatives in the logit row."""
    errors, flat = adam.errors, array_at(tile.ctypes.data, tile.size, np.float32)
    zero, one, stride = int64(0), int64(1), int64(STRIDE)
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
        _product(
            adam.gradient,
            (at[OFFSET], pitch),
            flat,
            (inputs, stride, one),
            adam.transposed,
            (zero, pitch),
            (at[INPUTS], int64(COLUMNS), padded),
            layer >= 0,
        )
        if layer > 0:
            units = mixer.layers[layer - 1, OUTPUTS]
            _product(
                errors,
                (inputs, stride),
                mixer.weights,
                (at[OFFSET], pitch, one),
                errors,
                (outputs, stride),
                (units, at[OUTPUTS], int64(COLUMNS)),
                layer < 0,
            )
            for cell in range(inputs, inputs + units * STRIDE, WIDTH):
                slope = where_less(0.0, load(tile, cell), 1.0, LEAK)
                store(errors, cell, load(errors, cell) * slope)


@subroutine
def _whiten(mixer: Mixer, adam: AdamState) -> None:
    """Carry `adam.gradient` over to the weights of whitened inputs, or a step of those back."""
    values, spare, zero, one = adam.gradient, adam.transposed, int64(0), int64(1)
    rows, pitch = mixer.layers[0, INPUTS], mixer.layers[0, PITCH]
    for i in range(0, rows * pitch, WIDTH):
        store(spare, i, load(values, i))
    shape = rows, rows, whole_blocks(mixer.layers[0, OUTPUTS])
    whitening, add = adam.input_whitening, rows < 0
    _product(values, (zero, pitch), whitening, (zero, rows, one), spare, (zero, pitch), shape, add)
    last = mixer.layers[len(mixer.layers) - 1]
    rows, pitch = last[INPUTS], last[PITCH]
    for i in range(0, rows * pitch, WIDTH):
        store(spare, i, load(values, last[OFFSET] + i))
    shape, at = (rows, mixer.signed, whole_blocks(mixer.signed)), (last[OFFSET], pitch)
    _product(values, at, spare, (zero, pitch, one), adam.term_whitening, (zero, pitch), shape, add)


@subroutine
def step(mixer: Mixer, adam: AdamState, rate: float) -> None:
    """One Adam update from the gradient so far."""
    adam.steps[0] += 1
    updates = float(adam.steps[0])
    rate *= np.sqrt(1 - _VARIANCE_MEMORY**updates) / (1 - _MOMENTUM**updates)
    _whiten(mixer, adam)
    for i in range(0, len(mixer.weights), WIDTH):
        gradient = load(adam.gradient, i) + 1e-12  # keeps dead units clear of slow subnormals
        momentum = load(adam.momentum, i) * _MOMENTUM + gradient * (1 - _MOMENTUM)
        variance = load(adam.variance, i) * _VARIANCE_MEMORY
        variance += gradient * gradient * (1 - _VARIANCE_MEMORY)
        store(adam.momentum, i, momentum)
        store(adam.variance, i, variance)
        store(adam.gradient, i, momentum * rate / (sqrt(variance) + 1e-4))
    _whiten(mixer, adam)
    for i in range(0, len(mixer.weights), WIDTH):
        store(mixer.weights, i, load(mixer.weights, i) - load(adam.gradient, i))
        store(adam.gradient, i, splat(0.0))


@kernel
def apply_gradient(mixer: Mixer, adam: AdamState, rate: float) -> None:
    step(mixer, adam, rate)
