"""Reading an ARPA file, as KenLM, SRILM, Kaldi or Sphinx write it, into a trie."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._base.errors import ModelFileError
from tallylm._runtime.parallel import map_shards
from tallylm.models.kneser_ney.arpa_syntax import (
    NEVER,
    NO_SYMBOL,
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN_NAMES,
    Chunk,
    LineError,
    ParsedLines,
    parse_lines,
    read_sections,
    symbols_of,
)
from tallylm.models.kneser_ney.block import START
from tallylm.models.kneser_ney.ngrams import Ngrams, build_trie
from tallylm.models.kneser_ney.trie import Trie
from tallylm.models.kneser_ney.vocabulary import (
    are_pieces,
    pieces_need_tokens,
    symbols_for,
    tokenizer_for,
)
from tallylm.text.documents import Texts, count_newlines
from tallylm.text.tokenizers import MAX_VOCABULARY, Tokenizer
from tallylm.text.tokenizers.words import word_map

_NO_UNKNOWN_LOG10 = -100.0  # the score of an unknown word, if the file lists no <unk>
_NOT_UTF8 = "the bytes are not UTF-8; convert the file first"


def read_arpa(
    path: Path, spec: str | None, most_orders: int | None = None
) -> tuple[Tokenizer, Trie]:
    """`spec` says how text is to be cut into the file's tokens. Higher orders are left unread."""
    tokenizer = tokenizer_for(spec)
    counts, chunks = read_sections(path)
    counts = counts[:most_orders]
    if counts[0] > MAX_VOCABULARY:
        raise ModelFileError(f"{path} passes the limit of {MAX_VOCABULARY:,} words")
    orders: list[list[Ngrams]] = [[] for _ in counts]
    slots = None
    chunks = takewhile(lambda chunk: chunk.order <= len(counts), chunks)
    chunks = iter(progress.track(chunks, "Reading ARPA", None))
    for order, section in groupby(chunks, lambda chunk: chunk.order):
        if order == 1:
            lines, words = _read_words(path, section, counts[0])
            if not spec and are_pieces(words):
                raise pieces_need_tokens(path)
            tokenizer, slots, orders[0] = _unigrams_of(path, lines, list(words), tokenizer)
        elif slots is not None:
            parsed = list(map_shards(partial(_read_ngrams, path, slots), section))
            _check_count(path, order, sum(count for _, count in parsed), counts[order - 1])
            orders[order - 1] = [ngrams for ngrams, _ in parsed]
    for order, (parts, count) in enumerate(zip(orders, counts, strict=True), 1):
        if not parts:
            _check_count(path, order, 0, count if order > 1 else max(count, 1))
    return tokenizer, build_trie(orders)


def _check_count(path: Path, order: int, found: int, promised: int) -> None:
    if found != promised:
        raise ModelFileError(
            f"{path} has {found:,} {order}-grams, and its header says {promised:,}"
        )


@contextmanager
def _naming_the_line(path: Path, chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except (LineError, UnicodeDecodeError) as error:
        line = chunk.first_line + count_newlines(chunk.data[: error.start])
        reason = error.reason if isinstance(error, LineError) else _NOT_UTF8
        raise ModelFileError(f"{path}, line {line}: {reason}") from None


def _read_words(path: Path, section: Iterable[Chunk], promised: int) -> tuple[ParsedLines, Texts]:
    first, *rest = section
    chunk = first._replace(data=b"".join(part.data for part in (first, *rest)))
    with _naming_the_line(path, chunk):
        chunk.data.decode()
        lines = parse_lines(chunk.data, 1)
    _check_count(path, 1, len(lines.probs), promised)
    return lines, Texts(chunk.data, *lines.spans.T)


def _unigrams_of(
    path: Path, lines: ParsedLines, names: list[bytes], tokenizer: Tokenizer
) -> tuple[Tokenizer, Array, list[Ngrams]]:
    """Return the tokenizer, the map from words to symbols, and a unigram for every symbol."""
    _check_markers(path, names)
    unknowns = [row for row, name in enumerate(names) if name in UNKNOWN_NAMES]
    names += UNKNOWN_NAMES if unknowns else ()  # longer n-grams may call it by either name
    tokenizer, symbols = symbols_for(path, names, tokenizer)

    # As in KenLM, a word that is listed twice has its first values, and the unknown word its last.
    rows = np.unique(symbols, return_index=True)[1]
    rows[np.isin(rows, unknowns)] = unknowns[-1:]
    rows = rows[symbols[rows] != NO_SYMBOL]
    size = len(tokenizer) + 1
    unknown = lines.probs[unknowns[-1]] if unknowns else _NO_UNKNOWN_LOG10
    probs, backoffs = np.full(size, unknown, np.float32), np.zeros(size, np.float32)
    probs[[START, tokenizer.end + 1]] = NEVER
    probs[symbols[rows]], backoffs[symbols[rows]] = lines.probs[rows], lines.backoffs[rows]
    unigrams = Ngrams(np.arange(size, dtype=np.int32)[:, None], probs, backoffs)
    return tokenizer, word_map(Texts.of_bytes(names), symbols + 2), [unigrams]


def _check_markers(path: Path, names: list[bytes]) -> None:
    for marker in (SENTENCE_START, SENTENCE_END):
        if marker.upper() in names and marker not in names:
            raise ModelFileError(
                f"{path} has no {marker.decode()} among its 1-grams, only "
                f"{marker.upper().decode()}; write the markers in lower case"
            )


def _read_ngrams(path: Path, slots: Array, chunk: Chunk) -> tuple[Ngrams, int]:
    """The n-grams that the tokenizer can reach, and how many the chunk has in all."""
    with _naming_the_line(path, chunk):
        lines = parse_lines(chunk.data, chunk.order)
        symbols = symbols_of(lines, chunk.order, slots)
    return Ngrams(symbols, lines.probs, lines.backoffs).reachable(), len(symbols)
