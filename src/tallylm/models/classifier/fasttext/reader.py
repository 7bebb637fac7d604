"""Parses a fastText file, and checks every size and index that a kernel will trust.

After the header come the dictionary (words, then labels), the buckets that pruning kept, the
input matrix and the output matrix. Nothing is aligned, and there is no checksum.
"""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tallylm._base.arrays import Array, spans
from tallylm._base.errors import ModelFileError
from tallylm._io import store
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import read
from tallylm.models.classifier.fasttext.header import (
    LAYOUT,
    LOSSES,
    NOT_PRUNED,
    SUPERVISED,
    UNSUPERVISED,
    VERSIONS,
    Header,
    is_fasttext_file,
)
from tallylm.text.documents import Texts

CENTROIDS = 256
_ENTRY_TAIL = 10  # after a word: a zero byte, an int64 count, and whether it is a label
# Far beyond any trained model. They bound the time and memory that an altered header can ask for.
_LONGEST_NGRAM, _MOST_PRUNED_BUCKETS = 255, 1 << 28


class Dense(NamedTuple):
    rows: int
    values: Array  # float32: the rows, then the rest of the file, so that a load may overshoot


class Quantized(NamedTuple):
    """Product quantisation: a row is its norm times a run of centroids, one for each code."""

    rows: int
    codes: Array  # uint8[rows, parts]
    part_size: int  # of all but the last part, which takes what is left
    centroids: Array  # float32[parts, CENTROIDS, size of the part], flat
    norm_codes: Array  # uint8[rows], or empty
    norms: Array  # float32[CENTROIDS], or empty


class Contents(NamedTuple):
    header: Header
    entries: Texts  # words, then labels
    kept: Array  # int32[kept buckets, 2]: a bucket, and its row after those of the words
    input: Dense | Quantized
    output: Dense | Quantized
    data: Array  # uint8: the whole file


def read_file(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            if not is_fasttext_file(file.read(4)):
                raise ModelFileError(f"{path} is not a fastText model")
            data = np.frombuffer(store._content_of(file), np.uint8)
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _parse(path, _Cursor(data))
    except ModelFileError:
        raise
    except ValueError as error:
        raise store.damaged(path, error) from None


def counts_of(entries: Texts) -> Array:
    """How often training met each of these entries."""
    counts = np.empty(len(entries), np.int64)
    for span in spans(len(entries), 1 << 16):
        positions = entries.stops[slice(*span), None] + np.arange(1, 9)
        counts[slice(*span)] = entries.array[positions].view("<i8")[:, 0]
    return counts


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


class _Cursor:
    def __init__(self, data: Array) -> None:
        self.data, self.position = data, 0

    @property
    def rest(self) -> Array:
        return self.data[self.position :]

    def array(self, dtype: DTypeLike, count: int, part: str) -> Array:
        size = count * np.dtype(dtype).itemsize
        expect(0 <= size <= len(self.rest), f"it ends within its {part}")
        self.position += size
        return self.data[self.position - size : self.position].view(dtype)

    def fields(self, layout: str, part: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.array(np.uint8, struct.calcsize(layout), part).data)

    def flag(self, part: str) -> bool:
        (value,) = self.fields("B", part)
        expect(value <= 1, f"its {part} is not where it should be")
        return bool(value)


def _parse(path: Path, cursor: _Cursor) -> Contents:
    header = _checked(path, Header(*cursor.fields(LAYOUT.format, "header")))
    entries = _dictionary(cursor, header)
    kept = _kept_buckets(cursor, header)
    pruned = header.kept_buckets != NOT_PRUNED
    quantized = cursor.flag("input matrix")
    expect(quantized or not pruned, "it is pruned but not quantised")
    rows = header.words + (len(kept) if pruned else header.buckets)
    inputs = (_quantized if quantized else _dense)(cursor, rows, header.dim, "input matrix")
    # Old versions of fastText left this flag unset in a file that is not quantised.
    quantized = cursor.fields("?", "output matrix")[0] and quantized
    outputs = (_quantized if quantized else _dense)(
        cursor, header.labels, header.dim, "output matrix"
    )
    return Contents(header, entries, kept, inputs, outputs, cursor.data)


def _checked(path: Path, header: Header) -> Header:
    if header.version not in VERSIONS:
        raise ModelFileError(
            f"{path} has fastText's format version {header.version}, and tallylm reads 11 and 12"
        )
    if header.model in UNSUPERVISED:
        raise ModelFileError(
            f"{path} holds fastText word vectors ({UNSUPERVISED[header.model]}), not a classifier"
        )
    if header.version == 11:  # its classifiers stored this option and did not use it
        header = header._replace(maxn=0)
    expect(header.model == SUPERVISED, "its kind of model is unknown")
    expect(header.loss in LOSSES, "its loss is unknown")
    expect(header.dim > 0, "its vectors have no dimensions")
    expect(header.labels > 0, "it has no labels")
    expect(0 <= header.words == header.entries - header.labels, "its words do not add up")
    lengths = header.minn, header.maxn, header.word_ngrams
    expect(min(lengths) >= 0 and max(lengths) <= _LONGEST_NGRAM, "an n-gram length is out of range")
    hashes = header.word_ngrams > 1 or header.maxn >= max(header.minn, 1)
    most = 2**31 - 1 - header.words if header.kept_buckets == NOT_PRUNED else _MOST_PRUNED_BUCKETS
    expect(hashes <= header.buckets <= most, "its number of buckets is out of range")
    return header


def _dictionary(cursor: _Cursor, header: Header) -> Texts:
    rest = cursor.rest
    expect(header.entries * _ENTRY_TAIL <= len(rest), "it ends within its dictionary")
    stops = np.empty(header.entries, np.int64)
    expect(_find_entries(rest, stops), "it ends within its dictionary")
    data = cursor.array(np.uint8, int(stops[-1]) + _ENTRY_TAIL, "dictionary")
    kinds = data[stops + (_ENTRY_TAIL - 1)]
    expect(
        not kinds[: header.words].any() and (kinds[header.words :] == 1).all(),
        "its dictionary is not words and then labels",
    )
    return Texts(data.tobytes(), np.append(0, stops[:-1] + _ENTRY_TAIL), stops)


@kernel
def _find_entries(data: Array, stops: Array) -> bool:
    position = 0
    for i in range(len(stops)):
        while position < len(data) and read(data, position):
            position += 1
        if position >= len(data):
            return False
        stops[i] = position
        position += _ENTRY_TAIL
    return True


def _kept_buckets(cursor: _Cursor, header: Header) -> Array:
    expect(header.kept_buckets >= NOT_PRUNED, "its number of kept buckets is negative")
    kept = cursor.array("<i4", 2 * max(header.kept_buckets, 0), "kept buckets").reshape(-1, 2)
    kept = kept[np.argsort(kept[:, 0])]
    in_range = (kept >= 0) & (kept < (header.buckets, len(kept)))
    expect(
        in_range.all() and np.diff(kept[:, 0]).all(), "a kept bucket is out of range or repeated"
    )
    return kept


def _dense(cursor: _Cursor, rows: int, dim: int, part: str) -> Dense:
    expect(cursor.fields("<2q", part) == (rows, dim), f"its {part} has the wrong shape")
    rest = cursor.rest
    cursor.array("<f4", rows * dim, part)
    return Dense(rows, rest[: len(rest) // 4 * 4].view("<f4"))


def _quantized(cursor: _Cursor, rows: int, dim: int, part: str) -> Quantized:
    has_norms = cursor.flag(part)
    *shape, size = cursor.fields("<2qi", part)
    expect(shape == [rows, dim], f"its {part} has the wrong shape")
    codes = cursor.array(np.uint8, size, part)
    parts, part_size, centroids = _codebook(cursor, dim, part)
    expect(size == rows * parts, f"its {part} has the wrong number of codes")
    norm_codes = cursor.array(np.uint8, rows * has_norms, part)
    norms = _codebook(cursor, 1, part)[2] if has_norms else centroids[:0]
    return Quantized(rows, codes.reshape(rows, parts), part_size, centroids, norm_codes, norms)


def _codebook(cursor: _Cursor, dim: int, part: str) -> tuple[int, int, Array]:
    stated_dim, parts, size, last_size = cursor.fields("<4i", part)
    expect(
        stated_dim == dim == (parts - 1) * size + last_size and 0 < last_size <= size,
        f"the parts of its {part} do not add up",
    )
    centroids = cursor.array("<f4", CENTROIDS * dim, part).copy()
    expect(np.isfinite(centroids).all(), f"its {part} holds a number that is not finite")
    return parts, min(size, dim), centroids
