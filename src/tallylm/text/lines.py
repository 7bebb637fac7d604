"""Finding lines in bytes."""

import numpy as np

from tallylm.arrays import Array, offsets_of, ranges
from tallylm.text.documents import Texts

_NEWLINE, _RETURN = ord("\n"), ord("\r")


def count_newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == _NEWLINE))


def whole_lines(data: bytes) -> Texts:
    """Each line with its line end."""
    stops = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE) + 1
    if data and not data.endswith(b"\n"):
        stops = np.append(stops, len(data))
    return Texts(data, np.concatenate([np.zeros(1, np.int64), stops])[:-1], stops)


def without_line_ends(texts: Texts) -> Texts:
    """Drop a final LF or CRLF from each text."""
    if not texts.data:
        return texts
    octets, starts, stops = texts.arrays
    ended = (stops > starts) & (octets[stops - 1] == _NEWLINE)
    stops = stops - ended
    if b"\r" in texts.data:
        stops -= ended & (stops > starts) & (octets[stops - 1] == _RETURN)
    return Texts(texts.data, starts, stops)


def normalised(texts: Texts) -> Texts:
    """Each text with LF for CRLF, and with no byte-order mark."""
    mark = "\ufeff".encode()
    if b"\r" not in texts.data and (mark[0] not in texts.data or mark not in texts.data):
        return texts
    return Texts.of_bytes([text.removeprefix(mark).replace(b"\r\n", b"\n") for text in texts])


def split_lines(texts: Texts) -> tuple[Texts, Array]:
    """Cut texts at their newlines. Text `i` becomes the lines `offsets[i]:offsets[i + 1]`."""
    newlines = np.flatnonzero(texts.octets == _NEWLINE)
    first = np.searchsorted(newlines, texts.starts)
    inner = np.searchsorted(newlines, texts.stops) - first
    offsets = offsets_of(inner + 1)
    starts, stops = np.repeat(texts.starts, inner + 1), np.repeat(texts.stops, inner + 1)
    cuts, ended = newlines[ranges(first, inner)], ranges(offsets[:-1], inner)
    stops[ended], starts[ended + 1] = cuts, cuts + 1
    return Texts(texts.data, starts, stops), offsets
