"""Reading an ARPA file, as KenLM, SRILM, Kaldi or Sphinx write it, into a trie."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from tallylm import progress
from tallylm.arrays import Array
from tallylm.errors import ModelFileError, OptionError, require
from tallylm.models.kneser_ney.arpa_lines import NO_SYMBOL, LineError, parse_lines, symbols_of
from tallylm.models.kneser_ney.arpa_names import (
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN_NAMES,
    symbol_names,
    unescaped,
    words_named,
)
from tallylm.models.kneser_ney.arpa_sections import Piece, read_sections
from tallylm.models.kneser_ney.listed import Ngrams, build_trie
from tallylm.models.kneser_ney.trie import (
    START,
    Trie,
)
from tallylm.parallel import map_shards
from tallylm.text.documents import Texts
from tallylm.text.lines import count_newlines
from tallylm.text.tokenizers import MAX_VOCABULARY, NO_TOKEN, Tokenizer, new_tokenizer
from tallylm.text.tokenizers.words import word_map

_NO_UNKNOWN_LOG10 = -100.0


def read_arpa(path: Path, spec: str) -> tuple[Tokenizer, Trie]:
    """`spec` says how text is to be cut into the file's tokens."""
    require(not spec.startswith("bpe:"), "an ARPA file holds no BPE merges; use --tokens hf:NAME")
    tokenizer = new_tokenizer(spec, "line")
    counts, pieces = read_sections(path)
    if counts[0] > MAX_VOCABULARY:
        raise ModelFileError(f"{path} passes the limit of {MAX_VOCABULARY:,} words")
    orders: list[list[Ngrams]] = [[] for _ in counts]
    slots = None
    pieces = iter(progress.track(pieces, "Reading ARPA", None))
    for order, section in groupby(pieces, lambda piece: piece.order):
        if order == 1:
            tokenizer, slots, orders[0] = _read_unigrams(path, section, tokenizer, counts[0])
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
def _placing_errors(path: Path, piece: Piece) -> Iterator[None]:
    try:
        yield
    except (LineError, UnicodeDecodeError) as error:
        place, reason = (
            (error.place, error.reason) if isinstance(error, LineError) else (error.start, "")
        )
        line = piece.first_line + count_newlines(piece.data[:place])
        reason = reason or "the bytes are not UTF-8; convert the file first"
        raise ModelFileError(f"{path}, line {line}: {reason}") from None


def _read_unigrams(
    path: Path, section: Iterable[Piece], tokenizer: Tokenizer, promised: int
) -> tuple[Tokenizer, Array, list[Ngrams]]:
    """Return the tokenizer, the map from words to symbols, and a unigram for every symbol."""
    first, *rest = section
    piece = first._replace(data=b"".join(part.data for part in (first, *rest)))
    with _placing_errors(path, piece):
        piece.data.decode()
        lines = parse_lines(piece.data, 1)
    _check_count(path, 1, len(lines.probs), promised)
    names = list(Texts(piece.data, *lines.spans.T))
    _check_markers(path, names)
    unknowns = [row for row, name in enumerate(names) if name in UNKNOWN_NAMES]
    names += UNKNOWN_NAMES if unknowns else ()  # longer n-grams may call it by either name
    tokenizer, symbols = _symbols_for(path, names, tokenizer)

    # As in KenLM, a word that is listed twice has its first values, and the unknown word its last.
    rows = np.unique(symbols, return_index=True)[1]
    rows[np.isin(rows, unknowns)] = unknowns[-1:]
    rows = rows[symbols[rows] != NO_SYMBOL]
    size = len(tokenizer) + 1
    unknown = lines.probs[unknowns[-1]] if unknowns else _NO_UNKNOWN_LOG10
    probs, backoffs = np.full(size, unknown, np.float32), np.zeros(size, np.float32)
    probs[symbols[rows]], backoffs[symbols[rows]] = lines.probs[rows], lines.backoffs[rows]
    unigrams = Ngrams(np.arange(size, dtype=np.int32)[:, None], probs, backoffs)
    return tokenizer, word_map(Texts.of_bytes(names), symbols + 2), [unigrams]


def _check_markers(path: Path, names: list[bytes]) -> None:
    for marker in (SENTENCE_START, SENTENCE_END):
        if marker not in names:
            reason = "so it cannot score a sentence"
            if marker.upper() in names:
                reason = f"only {marker.upper().decode()}; write the markers in lower case"
            raise ModelFileError(f"{path} has no {marker.decode()} among its 1-grams, {reason}")


def _symbols_for(path: Path, names: list[bytes], tokenizer: Tokenizer) -> tuple[Tokenizer, Array]:
    """Grow the tokenizer by the file's words where it can grow, and find each word's symbol."""
    unknown = NO_SYMBOL if tokenizer.unknown == NO_TOKEN else tokenizer.unknown + 1
    special = {SENTENCE_START: START, SENTENCE_END: tokenizer.end + 1}
    special |= dict.fromkeys(UNKNOWN_NAMES, unknown)
    if tokenizer.spec == "word":
        words = [name for name in dict.fromkeys(names) if name not in special]
        symbol_of = special | dict(
            zip(words, range(len(tokenizer) + 1, MAX_VOCABULARY + 9), strict=False)
        )
        pieces = words_named(words, names)
        tokenizer = tokenizer.with_pieces(Texts.of_bytes([*tokenizer.pieces, *pieces]))
    else:
        if ":" not in tokenizer.spec and tokenizer.spec != "byte":
            known = set(tokenizer.pieces)
            pieces = [unescaped(name) for name in dict.fromkeys(names)]
            new = [p for p in pieces if len(p.decode(errors="ignore")) == 1 and p not in known]
            tokenizer = tokenizer.with_pieces(Texts.of_bytes([*tokenizer.pieces, *new]))
        symbol_of = {name: symbol for symbol, name in enumerate(symbol_names(tokenizer))} | special
    try:
        return tokenizer, np.array([symbol_of[name] for name in names], np.int32)
    except KeyError as error:
        word = error.args[0].decode()
        raise OptionError(
            f"{path} has {word!r}, which is no token of --tokens {tokenizer.spec}"
        ) from None


def _read_ngrams(path: Path, slots: Array, piece: Piece) -> tuple[Ngrams, int]:
    """The n-grams that the tokenizer can reach, and how many the piece has in all."""
    with _placing_errors(path, piece):
        lines = parse_lines(piece.data, piece.order)
        symbols = symbols_of(lines, piece.order, slots)
    ngrams = Ngrams(symbols, lines.probs, lines.backoffs)
    if symbols.min(initial=0) == NO_SYMBOL:
        ngrams = Ngrams(*(column[symbols.min(axis=1) != NO_SYMBOL] for column in ngrams))
    return ngrams, len(symbols)
