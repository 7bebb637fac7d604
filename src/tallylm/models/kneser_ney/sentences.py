"""Scoring one sentence or word a call, where the cost of the call itself is what counts."""

import threading
from collections.abc import Iterator

import numpy as np

from tallylm.arrays import Array, spans
from tallylm.kernels.hashing import find_slot, prefetch_key
from tallylm.kernels.jit import exclusive_kernel, inlined, int64, specialised
from tallylm.kernels.memory import array_at, as_octets, read, write
from tallylm.models.kneser_ney.arpa_names import symbol_names
from tallylm.models.kneser_ney.scoring import BLOCK, LENGTHS, NODES, SYMBOLS, Block, score_block
from tallylm.models.kneser_ney.trie import (
    BACKOFF,
    NO_NODE,
    START,
    Trie,
    float_at,
    node_origin,
    row_of,
)
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer
from tallylm.text.tokenizers.words import is_space, word_key, word_map, word_stop

BEGINNING = START.to_bytes(4, "little")  # a context is its symbols, four bytes each
CLOSE, ONE_WORD, REPORT = 1, 2, 4

# The handle: an address and a length for each array, then these.
_LAYOUT, _WORDS, _SLOTS, _VOCABULARY, _KEYS, _OUT = range(0, 12, 2)
_PLAIN_BLOCK, _REPORT_BLOCK, _UNKNOWN, _END = 12, 18, 24, 25
# What `REPORT` writes, before the context.
_CONTEXT_SIZE, _MATCHED, _LAST_SYMBOL, _CONTEXT = range(4)


class SentenceScorer:
    """Passing an array to a kernel costs more than scoring a word, so one handle holds them all.

    `score(handle, text, context, flags)` keeps the GIL, and so is safe from any thread. Hold
    `lock` from a call with `REPORT` until its report has been read.
    """

    def __init__(self, trie: Trie, tokenizer: Tokenizer) -> None:
        if tokenizer.unknown == NO_TOKEN:
            raise OSError(f"--tokens {tokenizer.spec} has no <unk>; export the model to ARPA first")
        names = symbol_names(tokenizer)
        symbols = np.arange(len(names))
        if tokenizer.spec == "word" and b"<0x" in names.data:  # words also go by their own spelling
            names, symbols = (
                Texts.of_bytes([*tokenizer.pieces, *names]),
                np.append(symbols[1:], symbols),
            )
        vocabulary = word_map(names, symbols + 1)
        self._report_block, out = (
            Block.for_trie(trie),
            np.zeros(_CONTEXT + len(trie.layout), np.int32),
        )
        keys = np.zeros(BLOCK, np.uint64)
        # Calls that report have scratch of their own, which other threads' plain calls leave alone.
        self._arrays = (*trie, vocabulary, keys, out, *Block.for_trie(trie), *self._report_block)
        self._unknown, self._out = tokenizer.unknown + 1, out.data
        numbers = [number for array in self._arrays for number in (array.ctypes.data, len(array))]
        self._handle = np.array([*numbers, self._unknown, tokenizer.end + 1])
        self.handle = self._handle.ctypes.data
        self.score = specialised(_score_words, self.handle, b"", b"", 0)
        self.lock = threading.RLock()

    def context(self) -> bytes:
        return self._out[_CONTEXT : _CONTEXT + self._out[_CONTEXT_SIZE]].tobytes()

    def last_match(self) -> tuple[int, bool]:
        """The length of the n-gram that scored the last word, and whether that word is unknown."""
        return self._out[_MATCHED], self._out[_LAST_SYMBOL] == self._unknown

    def each_word(self, words: list[bytes], context: bytes) -> Iterator[tuple[float, int, bool]]:
        rows, logs, _ = self._report_block
        for start, stop in spans(len(words), BLOCK // 2):
            part = slice(len(context) // 4, len(context) // 4 + stop - start)
            with self.lock:
                self.score(self.handle, b" ".join(words[start:stop]), context, REPORT)
                found = logs[part].tolist(), rows[LENGTHS, part].tolist()
                unknown, context = (rows[SYMBOLS, part] == self._unknown).tolist(), self.context()
            yield from zip(*found, unknown, strict=True)


@exclusive_kernel
def _score_words(address: int, text: bytes, context: bytes, flags: int) -> float:
    handle = array_at(address, _END + 1, np.int64)
    trie = Trie(
        array_at(handle[_LAYOUT], (handle[_LAYOUT + 1], 5), np.int64),
        array_at(handle[_WORDS], handle[_WORDS + 1], np.uint32),
        array_at(handle[_SLOTS], handle[_SLOTS + 1], np.uint32),
    )
    scratch = _REPORT_BLOCK if flags & REPORT else _PLAIN_BLOCK
    block = Block(
        array_at(handle[scratch], (handle[scratch + 1], BLOCK), np.int32),
        array_at(handle[scratch + 2], BLOCK, np.float64),
        array_at(handle[scratch + 4], handle[scratch + 5], np.int64),
    )
    vocabulary = array_at(handle[_VOCABULARY], handle[_VOCABULARY + 1], np.uint64)
    keys, rows, octets = array_at(handle[_KEYS], BLOCK, np.uint64), block.rows, as_octets(text)
    reach = len(trie.layout) - 1

    size = min(len(context) // 4, reach + 1)
    for i in range(size):
        symbol = context[4 * i] | context[4 * i + 1] << 8 | context[4 * i + 2] << 16
        write(rows, i, min(symbol, trie.layout[0, 1] - 1))  # it may be another model's
    total, at, finished = 0.0, 0, False
    while not finished:
        given = size
        if flags & ONE_WORD:
            write(keys, size, word_key(octets, 0, len(octets)))
            size, at = size + 1, len(octets)
        while at < len(octets) and size < BLOCK - 1:
            stop = at
            if not is_space(read(octets, at)):
                stop = word_stop(octets, at, len(octets))
                write(keys, size, word_key(octets, at, stop))
                prefetch_key(vocabulary, read(keys, size))
                size += 1
            at = stop + 1
        for i in range(given, size):
            found = int64(read(vocabulary, find_slot(vocabulary, read(keys, i)) + 1))
            write(rows, i, found - 1 if found else handle[_UNKNOWN])
        finished = at >= len(octets)
        if finished and flags & CLOSE:
            write(rows, size, handle[_END])
            size += 1
        score_block(trie, block, size)
        for i in range(given, size):
            total += read(block.logs, i)
        if not finished:
            for i in range(reach):
                write(rows, i, read(rows, size - reach + i))
            size = reach
    if flags & REPORT:
        _report(trie, rows, size - 1, array_at(handle[_OUT], handle[_OUT + 1], np.int32))
    return total


@inlined
def _report(trie: Trie, rows: Array, last: int, out: Array) -> None:
    """The context is the longest n-gram ending here that has successors or a back-off."""
    length = 0
    for level in range(len(trie.layout) - 1):
        node = int64(rows[NODES + level, last])
        if node != NO_NODE:
            start, stop = row_of(trie, level + 1, node)
            if (
                stop > start
                or float_at(trie, node_origin(trie, level)[0] + 4 * node + BACKOFF) != 0
            ):
                length = level + 1
    out[_CONTEXT_SIZE], out[_MATCHED], out[_LAST_SYMBOL] = (
        length,
        rows[LENGTHS, last],
        rows[0, last],
    )
    for i in range(length):
        out[_CONTEXT + i] = rows[0, last + 1 - length + i]
