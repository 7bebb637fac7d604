"""Writing a trie as an ARPA file, in the strict form that every reader accepts."""

from functools import partial
from typing import BinaryIO

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, spans
from tallylm._base.errors import require
from tallylm._kernels.hashing import LOOK_AHEAD
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import keep_rolled, load_word, prefetch, read, store_word, write
from tallylm._runtime.parallel import map_shards
from tallylm.models.kneser_ney.arpa_syntax import UNKNOWN, symbol_names
from tallylm.models.kneser_ney.trie import BACKOFF, PROB, Trie, float_at, node_origin, row_of
from tallylm.tables.ngrams import SYMBOL_MASK
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_NGRAMS_AT_ONCE = 1 << 15
_NUMBER_BYTES = 24
_LIMIT = 9999.0  # no log10 is written larger than this


def write_arpa(trie: Trie, tokenizer: Tokenizer, file: BinaryIO) -> None:
    require(
        tokenizer.unit == "line",
        "ARPA holds a model of single lines; fit this one with --docs line",
    )
    names = symbol_names(tokenizer)
    data = np.frombuffer(names.data + bytes(8), np.uint8)
    offsets = np.append(names.starts, len(names.data))
    sizes = trie.sizes
    lacks_unknown = tokenizer.unknown == NO_TOKEN
    counts = [sizes[0] + lacks_unknown, *sizes[1:]]
    file.write(b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % pair for pair in enumerate(counts, 1)))

    def render(level: int, span: tuple[int, int]) -> Array:
        symbols = np.empty((span[1] - span[0], level + 1), np.int32)
        size = _list_ngrams(trie, level, span[0], offsets, symbols, np.zeros(level + 1, np.int64))
        text = np.empty(size + len(symbols) * (2 * _NUMBER_BYTES + level) + 16, np.uint8)
        return text[: _print_ngrams(trie, level, span[0], symbols, data, offsets, text)]

    for level in progress.track(range(len(sizes)), "Writing", len(sizes)):
        file.write(b"\n\\%d-grams:\n" % (level + 1))
        if level == 0 and lacks_unknown:
            file.write(b"-100\t" + UNKNOWN + b"\t0" * (len(sizes) > 1) + b"\n")
        for text in map_shards(partial(render, level), spans(sizes[level], _NGRAMS_AT_ONCE)):
            file.write(text.data)
    file.write(b"\n\\end\\\n")


@kernel
def _list_ngrams(
    trie: Trie, level: int, first: int, offsets: Array, symbols: Array, path: Array
) -> int:
    """Write the symbols of the n-grams from `first` on, and return the bytes of their names."""
    path[level] = first
    for depth in range(level, 0, -1):
        low, high = 0, trie.layout[depth - 1, 1] - 1
        while low < high:
            middle = (low + high) >> 1
            if row_of(trie, depth, middle)[1] <= path[depth]:
                low = middle + 1
            else:
                high = middle
        path[depth - 1] = low
    for line in range(len(symbols)):
        path[level] = first + line
        for depth in range(level, -1, -1):
            origin, stride = node_origin(trie, depth)
            symbol = read(trie.words, origin + read(path, depth) * stride) & SYMBOL_MASK
            write(symbols, line * (level + 1) + depth, min(symbol, len(offsets) - 2))
            while depth and row_of(trie, depth, read(path, depth - 1))[1] <= read(path, depth):
                write(path, depth - 1, read(path, depth - 1) + 1)
    size = 0
    for i in range(symbols.size):
        keep_rolled()
        prefetch(offsets, read(symbols, min(i + 2 * LOOK_AHEAD, symbols.size - 1)))
        size += read(offsets, read(symbols, i) + 1) - read(offsets, read(symbols, i))
    return size


@inlined
def _eight_digits(number: int) -> np.uint64:
    """The ASCII digits of a number below 10**8, the first in the lowest byte."""
    halves = number // 10_000 | number % 10_000 << 32
    hundreds = halves * 10_486 >> 20 & 0x7F0000007F
    pairs = (halves - 100 * hundreds) << 16 | hundreds
    tens = pairs * 103 >> 10 & 0xF000F000F000F
    return np.uint64((pairs - 10 * tens) << 8 | tens | 0x3030303030303030)


@subroutine
def _print_number(value: float, text: Array, at: int) -> int:
    """Write a log10 to eight decimals, and return where it ends."""
    if not abs(value) < _LIMIT:
        value = _LIMIT if value > 0 else -_LIMIT
    units = int64(abs(value) * 1e8 + 0.5)
    write(text, at, ord("-"))
    at += (value < 0) & (units > 0)
    whole = units // 10**8
    digits = 1 + (whole > 9) + (whole > 99) + (whole > 999)
    store_word(text, at, _eight_digits(whole) >> np.uint64(64 - 8 * digits))
    write(text, at + digits, ord("."))
    store_word(text, at + digits + 1, _eight_digits(units - whole * 10**8))
    return at + digits + 9 * (units > 0)


@kernel
def _print_ngrams(
    trie: Trie, level: int, first: int, symbols: Array, data: Array, offsets: Array, text: Array
) -> int:
    origin, stride = node_origin(trie, level)
    at = int64(0)
    for line in range(len(symbols)):
        node = origin + (first + line) * stride
        at = _print_number(np.float64(float_at(trie, node + PROB)), text, at)
        for i in range(line * (level + 1), (line + 1) * (level + 1)):
            keep_rolled()
            prefetch(offsets, read(symbols, min(i + 2 * LOOK_AHEAD, symbols.size - 1)))
            prefetch(data, read(offsets, read(symbols, min(i + LOOK_AHEAD, symbols.size - 1))))
            write(text, at, ord("\t") if i == line * (level + 1) else ord(" "))
            start, stop = read(offsets, read(symbols, i)), read(offsets, read(symbols, i) + 1)
            for position in range(start, stop, 8):
                keep_rolled()
                store_word(text, at + 1 + position - start, load_word(data, position))
            at += 1 + stop - start
        if stride > BACKOFF:
            write(text, at, ord("\t"))
            at = _print_number(np.float64(float_at(trie, node + BACKOFF)), text, at + 1)
        write(text, at, ord("\n"))
        at += 1
    return at
