"""Cutting an ARPA file into its header and pieces of its sections."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tallylm.errors import ModelFileError
from tallylm.models.kneser_ney.trie import MAX_ORDER
from tallylm.text.lines import count_newlines
from tallylm.text.sources import open_bytes

_CHUNK_BYTES = 1 << 20
_MAX_LINE_BYTES = 1 << 26
_HEADER = re.compile(
    rb"^[ \t]*\\data\\[ \t\r]*\n((?:\s*ngram\s+\d+\s*=\s*\d+[ \t\r]*\n)+)", re.M | re.I
)
_IRSTLM = re.compile(rb"(?:\s|#.*\n)*+([iq]ARPA)\b")
_MARKER = re.compile(rb"^\\(?:(\d{1,9})-grams:|end\\)[ \t\r]*$\n?", re.M | re.I)


class Piece(NamedTuple):
    order: int
    data: bytes
    first_line: int


def read_sections(path: Path) -> tuple[list[int], Iterator[Piece]]:
    """The counts that the header gives, and the text under each section's heading."""
    chunks = _whole_lines(path)
    first = next(chunks, b"").removeprefix("\ufeff".encode())
    if dialect := _IRSTLM.match(first):  # it looks like ARPA, and its numbers mean other things
        raise ModelFileError(
            f"{path} is in IRSTLM's {dialect[1].decode()} format; "
            "convert it to ARPA with IRSTLM's `compile-lm --text=yes`"
        )
    header = _HEADER.search(first)
    if not header:
        raise ModelFileError(f"{path} is not a tallylm model or an ARPA file")
    pairs = [
        (int(n[:18]), int(count[:18])) for n, count in re.findall(rb"(\d+)\s*=\s*(\d+)", header[1])
    ]
    if [order for order, _ in pairs] != list(range(1, len(pairs) + 1)) or len(pairs) > MAX_ORDER:
        raise ModelFileError(
            f"{path}: the header must list the orders from 1 up, to at most {MAX_ORDER}"
        )
    line = 1 + count_newlines(first[: header.end()])
    rest = chain([first[header.end() :]], chunks)
    return [count for _, count in pairs], _pieces(path, rest, line, len(pairs))


def _whole_lines(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            rest = stream.readline(_MAX_LINE_BYTES)
            if len(rest) == _MAX_LINE_BYTES:
                raise ModelFileError(f"{path} is not a tallylm model or an ARPA file")
            yield chunk + rest


def _pieces(path: Path, chunks: Iterator[bytes], line: int, orders: int) -> Iterator[Piece]:
    order = 0
    for chunk in chunks:
        octets = np.frombuffer(chunk, np.uint8)
        newlines = octets == ord("\n")
        marked = chunk.startswith(b"\\") or (newlines[:-1] & (octets[1:] == ord("\\"))).any()
        start = 0
        for marker in _MARKER.finditer(chunk) if marked else ():
            if order:
                yield Piece(order, chunk[start : marker.start()], line)
            line += count_newlines(chunk[start : marker.end()])
            start = marker.end()
            if not marker[1]:
                return
            if not order < int(marker[1]) <= orders:
                raise ModelFileError(f"{path}, line {line - 1}: this section is out of place")
            order = int(marker[1])
        if order:
            yield Piece(order, chunk[start:], line)
        line += int(np.count_nonzero(newlines[start:]))
    raise ModelFileError(f"{path} is cut short: it has no \\end\\ line")
