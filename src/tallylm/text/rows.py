"""Building output a column at a time, with no Python object for each row."""

from collections.abc import Sequence

import numpy as np
import orjson

from tallylm.arrays import Array, frozen, offsets_of
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import load_word, read, store_word, write
from tallylm.text.documents import Texts

_ESCAPED = [
    orjson.dumps(chr(octet))[1:-1] if octet < 128 else bytes([octet]) for octet in range(256)
]
# Each byte's spelling in a JSON string, with its length in the highest byte.
_ESCAPES = frozen(
    [int.from_bytes(text, "little") | len(text) << 56 for text in _ESCAPED], np.uint64
)


def join_rows(columns: Sequence[Texts | bytes], rows: int) -> Texts:
    """Row `i` is text `i` of each column in turn. Plain bytes stand in every row."""
    texts = [_repeated(column, rows) if isinstance(column, bytes) else column for column in columns]
    offsets = offsets_of(sum((column.sizes for column in texts), np.zeros(rows, np.int64)))
    joined = np.empty(offsets[-1], np.uint8)
    filled = offsets[:-1].copy()
    for column in texts:
        _append_column(*column.arrays, joined, filled, offsets[1:])
    return Texts(joined.tobytes(), offsets[:-1], offsets[1:])


def number_column(values: Array, missing: bytes = b"null") -> Texts:
    """Each number in the fewest digits that read back to it."""
    data = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
    if missing != b"null":
        data = data.replace(b"null", missing)
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    bounds = np.concatenate([[0], commas, [len(data) - 1]])[: len(values) + 1]
    return Texts(data, bounds[:-1] + 1, bounds[1:])


def json_escaped(texts: Texts) -> Texts:
    """Each text as it stands between the quotation marks of a JSON string."""
    escaped = np.empty(6 * int(texts.sizes.sum()) + 8, np.uint8)
    offsets = np.zeros(len(texts) + 1, np.int64)
    _escape(*texts.arrays, _ESCAPES, escaped, offsets)
    return Texts(escaped[: offsets[-1]].tobytes(), offsets[:-1], offsets[1:])


def _repeated(text: bytes, rows: int) -> Texts:
    return Texts(text + bytes(8), np.zeros(rows, np.int64), np.full(rows, len(text)))


@kernel
def _append_column(
    octets: Array, starts: Array, stops: Array, joined: Array, filled: Array, limits: Array
) -> None:
    for row in range(len(starts)):
        source, target, size = starts[row], filled[row], stops[row] - starts[row]
        filled[row] += size
        # Whole words may spill over, as long as a later column of this row overwrites the spill.
        if source + size + 8 <= len(octets) and target + size + 8 <= limits[row]:
            for i in range(0, size, 8):
                store_word(joined, target + i, load_word(octets, source + i))
        else:
            for i in range(size):
                write(joined, target + i, read(octets, source + i))


@kernel
def _escape(
    octets: Array, starts: Array, stops: Array, escapes: Array, escaped: Array, offsets: Array
) -> None:
    size = 0
    for text in range(len(starts)):
        for index in range(starts[text], stops[text]):
            spelling = read(escapes, read(octets, index))
            store_word(escaped, size, spelling)
            size += int64(spelling >> np.uint64(56))
        offsets[text + 1] = size
