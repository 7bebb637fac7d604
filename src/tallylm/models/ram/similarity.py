"""What makes tokens alike: vectors from counted neighbours, passages and spelling."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm._kernels.lanes import WIDTH, load, store
from tallylm._runtime import scratch
from tallylm.tables.counts import count_keys, merge
from tallylm.text.documents import Texts

_NEIGHBOURS = 2048  # a token is described by how often the commonest tokens stand beside it
_DIMENSIONS = 64
_PASSAGE, _MOST_PASSAGES = 400, 1 << 13
_ENDINGS = (1, 2, 3)


class Similarity(NamedTuple):
    """How much each kind of resemblance counts. Trees that differ here make different mistakes."""

    neighbours: tuple[int, ...] = (1, -1)  # their positions, from the token's own
    passages: float = 0.0
    spelling: float = 0.0


def token_vectors(
    similarity: Similarity,
    tokens: Array,
    positions: Array,
    counts: Array,
    pieces: Texts,
    rng: np.random.Generator,
) -> Array:
    """A vector for each token, from the text at `positions`."""
    size, sides = len(counts), len(similarity.neighbours)
    rank = np.argsort(np.argsort(-counts, kind="stable"))

    def neighbours() -> Iterator[tuple[Array, Array]]:
        for chunk in scratch.chunks(positions):
            for side, offset in enumerate(similarity.neighbours):
                ranks = rank[tokens.take(chunk + offset, mode="clip")]
                common = ranks < _NEIGHBOURS
                yield tokens[chunk[common]], sides * ranks[common] + side

    parts = [_embed(neighbours(), size, rng)]
    if similarity.passages:
        length = max(_PASSAGE, len(tokens) // _MOST_PASSAGES)
        passages = ((tokens[chunk], chunk // length) for chunk in scratch.chunks(positions))
        # Tokens that stand everywhere would all look alike, and tell nothing of a subject.
        rarity = np.clip(np.log1p(rank) / np.log(_NEIGHBOURS), 0, 1)[:, None] ** 2
        parts.append(similarity.passages * rarity * _embed(passages, size, rng, 0.0))
    if similarity.spelling:
        marks = [(piece[-n:], piece.lstrip()[:1].isupper()) for piece in pieces for n in _ENDINGS]
        numbers: dict[tuple[bytes, bool], int] = {}
        columns = np.array([numbers.setdefault(mark, len(numbers)) for mark in marks])
        spelled = _embed([(np.repeat(np.arange(size), len(_ENDINGS)), columns)], size, rng)
        parts.append(similarity.spelling * spelled * (4 / (4 + counts[:, None])) ** 0.5)
    return np.column_stack(parts).astype(np.float32)


def _embed(
    pairs: Iterable[tuple[Array, Array]], size: int, rng: np.random.Generator, power: float = 0.5
) -> Array:
    """Square-rooted frequencies of the columns in each row, cut to their main directions and to
    unit length. A row's total to this `power` is its say in those directions.

    The (rows, columns) pairs come in chunks and may wait on disk, so memory changes no result."""
    keys, tallies = merge(
        count_keys((rows.astype(np.int64) << 32 | columns).view(np.uint64))
        for rows, columns in pairs
    )

    def cells(part: slice) -> tuple[Array, Array]:
        signed = keys[part].view(np.int64)
        return signed >> 32, signed & 0xFFFFFFFF

    width, totals = 1, np.zeros(size)
    for part in scratch.slices(len(keys)):
        rows, columns = cells(part)
        width = max(width, int(columns.max()) + 1)
        totals += np.bincount(rows, tallies[part], size)
    plain, weighted = (scratch.empty(len(keys), np.float32) for _ in range(2))
    for part in scratch.slices(len(keys)):
        row_totals = totals[cells(part)[0]]
        plain[part] = profile = np.sqrt(tallies[part] / row_totals)
        weighted[part] = profile * row_totals**power

    def times(dense: Array, transposed: bool = False) -> Array:
        product = np.zeros((width if transposed else size, _DIMENSIONS), np.float32)
        for part in scratch.slices(len(keys)):
            rows, columns = cells(part)[:: -1 if transposed else 1]
            _add_rows(rows, columns, (weighted if transposed else plain)[part], dense, product)
        return product

    basis = rng.standard_normal((width, _DIMENSIONS), np.float32)
    for _ in range(3):
        turned = times(times(basis), transposed=True)
        axes = np.linalg.qr(turned)[0]
        basis[:] = 0
        basis[:, : axes.shape[1]] = axes
    vectors = times(basis)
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
