"""What makes tokens alike: vectors from counted neighbours, passages and spelling."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm._kernels.lanes import WIDTH, load, store
from tallylm.text.documents import Texts

_NEIGHBOURS = 2048  # a token is described by how often the commonest tokens stand beside it
_DIMENSIONS = 64
_PASSAGE, _MOST_PASSAGES = 400, 1 << 13
_ENDINGS = (1, 2, 3)


class Likeness(NamedTuple):
    """How much each kind of resemblance counts. Trees that differ here make different mistakes."""

    neighbours: tuple[int, ...] = (1, -1)  # their places, from the token's own
    passages: float = 0.0
    spelling: float = 0.0


def token_vectors(
    likeness: Likeness,
    tokens: Array,
    places: Array,
    counts: Array,
    pieces: Texts,
    rng: np.random.Generator,
) -> Array:
    """A vector for each token, from the text at `places`."""
    size, own, sides = len(counts), tokens[places], len(likeness.neighbours)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    beside = [rank[tokens.take(places + offset, mode="clip")] for offset in likeness.neighbours]
    columns = np.concatenate([sides * ranks + side for side, ranks in enumerate(beside)])
    common = columns < sides * _NEIGHBOURS
    parts = [_embed(np.tile(own, sides)[common], columns[common], size, rng)]
    if likeness.passages:
        passages = places // max(_PASSAGE, len(tokens) // _MOST_PASSAGES)
        # Tokens that stand everywhere would all look alike, and tell nothing of a subject.
        rarity = np.clip(np.log1p(rank) / np.log(_NEIGHBOURS), 0, 1)[:, None] ** 2
        parts.append(likeness.passages * rarity * _embed(own, passages, size, rng, 0.0))
    if likeness.spelling:
        marks = [(piece[-n:], piece.lstrip()[:1].isupper()) for piece in pieces for n in _ENDINGS]
        numbers: dict[tuple[bytes, bool], int] = {}
        columns = np.array([numbers.setdefault(mark, len(numbers)) for mark in marks])
        spelled = _embed(np.repeat(np.arange(size), len(_ENDINGS)), columns, size, rng)
        parts.append(likeness.spelling * spelled * (4 / (4 + counts[:, None])) ** 0.5)
    return np.column_stack(parts).astype(np.float32)


def _embed(
    rows: Array, columns: Array, size: int, rng: np.random.Generator, power: float = 0.5
) -> Array:
    """Square-rooted frequencies of the columns in each row, cut to their main directions and to
    unit length. A row's total to this `power` is its say in those directions."""
    width = int(columns.max(initial=0)) + 1
    keys, tallies = np.unique(rows.astype(np.int64) * width + columns, return_counts=True)
    rows, columns = np.divmod(keys, width)
    totals = np.bincount(rows, tallies, size)[rows]
    profile = np.sqrt(tallies / totals)
    basis = rng.standard_normal((width, _DIMENSIONS), np.float32)
    for _ in range(3):
        vectors = sparse_product(rows, columns, profile, basis, size)
        turned = sparse_product(columns, rows, profile * totals**power, vectors, width)
        axes = np.linalg.qr(turned)[0]
        basis[:] = 0
        basis[:, : axes.shape[1]] = axes
    vectors = sparse_product(rows, columns, profile, basis, size)
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return unit


def sparse_product(rows: Array, columns: Array, values: Array, dense: Array, height: int) -> Array:
    """The matrix that has `values` at `rows, columns`, times vectors such as those above."""
    product = np.zeros((height, dense.shape[1]), np.float32)
    _add_rows(rows, columns, values.astype(np.float32), np.ascontiguousarray(dense, "f"), product)
    return product


@kernel
def _add_rows(rows: Array, columns: Array, values: Array, dense: Array, product: Array) -> None:
    width = dense.shape[1]
    for i in range(len(rows)):
        for lane in range(0, width, WIDTH):
            at, part = rows[i] * width + lane, load(dense, columns[i] * width + lane)
            store(product, at, load(product, at) + part * values[i])
