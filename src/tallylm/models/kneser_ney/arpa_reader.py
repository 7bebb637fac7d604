"""Reading an ARPA file, as KenLM, SRILM, Kaldi or Sphinx write it, into a trie.

The n-grams may come in any order, and pruning may have removed a prefix of one that is listed.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import ModelFileError, OptionError, require
from tallylm._runtime.parallel import map_shards
from tallylm.models.kneser_ney.arpa_syntax import (
    NO_SYMBOL,
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN_NAMES,
    Chunk,
    LineError,
    parse_lines,
    read_sections,
    symbol_names,
    symbols_of,
    unescaped,
    words_named,
)
from tallylm.models.kneser_ney.estimation import keys_and_suffixes
from tallylm.models.kneser_ney.scoring import LN_10, ScoringBlock, score_tokens
from tallylm.models.kneser_ney.trie import (
    BACKOFF,
    NO_NODE,
    PROB,
    START,
    Trie,
    TrieBuilder,
    children_of,
)
from tallylm.tables.ngrams import SYMBOL_BITS
from tallylm.text.documents import Texts, count_newlines
from tallylm.text.tokenizers import MAX_VOCABULARY, NO_TOKEN, Tokenizer, new_tokenizer
from tallylm.text.tokenizers.words import word_map

_NO_UNKNOWN_LOG10 = -100.0  # the score of an unknown word, if the file lists no <unk>
_NOT_UTF8 = "the bytes are not UTF-8; convert the file first"


class _Ngrams(NamedTuple):
    symbols: Array  # int32[ngrams, order]
    probs: Array  # float32[ngrams]
    backoffs: Array  # float32[ngrams]

    @classmethod
    def none(cls, order: int) -> "_Ngrams":
        return cls(np.zeros((0, order), np.int32), *np.zeros((2, 0), np.float32))


def read_arpa(path: Path, spec: str) -> tuple[Tokenizer, Trie]:
    """`spec` says how text is to be cut into the file's tokens."""
    require(not spec.startswith("bpe:"), "an ARPA file holds no BPE merges; use --tokens hf:NAME")
    tokenizer = new_tokenizer(spec, "line")
    counts, chunks = read_sections(path)
    if counts[0] > MAX_VOCABULARY:
        raise ModelFileError(f"{path} passes the limit of {MAX_VOCABULARY:,} words")
    orders: list[list[_Ngrams]] = [[] for _ in counts]
    slots = None
    chunks = iter(progress.track(chunks, "Reading ARPA", None))
    for order, section in groupby(chunks, lambda chunk: chunk.order):
        if order == 1:
            tokenizer, slots, orders[0] = _read_unigrams(path, section, tokenizer, counts[0])
        elif slots is not None:
            parsed = list(map_shards(partial(_read_ngrams, path, slots), section))
            _check_count(path, order, sum(count for _, count in parsed), counts[order - 1])
            orders[order - 1] = [ngrams for ngrams, _ in parsed]
    for order, (parts, count) in enumerate(zip(orders, counts, strict=True), 1):
        if not parts:
            _check_count(path, order, 0, count if order > 1 else max(count, 1))
    return tokenizer, _build_trie(orders)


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


def _read_unigrams(
    path: Path, section: Iterable[Chunk], tokenizer: Tokenizer, promised: int
) -> tuple[Tokenizer, Array, list[_Ngrams]]:
    """Return the tokenizer, the map from words to symbols, and a unigram for every symbol."""
    first, *rest = section
    chunk = first._replace(data=b"".join(part.data for part in (first, *rest)))
    with _naming_the_line(path, chunk):
        chunk.data.decode()
        lines = parse_lines(chunk.data, 1)
    _check_count(path, 1, len(lines.probs), promised)
    names = list(Texts(chunk.data, *lines.spans.T))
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
    unigrams = _Ngrams(np.arange(size, dtype=np.int32)[:, None], probs, backoffs)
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
        symbol_of = special | {word: n for n, word in enumerate(words, len(tokenizer) + 1)}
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


def _read_ngrams(path: Path, slots: Array, chunk: Chunk) -> tuple[_Ngrams, int]:
    """The n-grams that the tokenizer can reach, and how many the chunk has in all."""
    with _naming_the_line(path, chunk):
        lines = parse_lines(chunk.data, chunk.order)
        symbols = symbols_of(lines, chunk.order, slots)
    ngrams = _Ngrams(symbols, lines.probs, lines.backoffs)
    if symbols.min(initial=0) == NO_SYMBOL:
        ngrams = _Ngrams(*(column[symbols.min(axis=1) != NO_SYMBOL] for column in ngrams))
    return ngrams, len(symbols)


def with_every_suffix(trie: Trie) -> Trie:
    """The same scores from a trie that lacks no suffix. KenLM refuses a file that lacks many."""
    if all((ranks != NO_NODE).all() for _, ranks in keys_and_suffixes(trie)):
        return trie
    orders, symbols = [], np.zeros((trie.sizes[0], 0), np.int32)
    for level, size in enumerate(trie.sizes):
        prefixes = symbols[trie.parents(level)] if level else symbols
        symbols = np.column_stack([prefixes, trie.symbols(level)])
        last = level == len(trie.sizes) - 1
        backoffs = np.zeros(size, np.float32) if last else trie.column(level, BACKOFF)
        orders.append([_Ngrams(symbols, trie.column(level, PROB), backoffs)])
    return _build_trie(orders, suffixes=True)


def _build_trie(orders: list[list[_Ngrams]], suffixes: bool = False) -> Trie:
    """Missing prefixes, and `suffixes` if asked, get the scores that backing off gives."""
    added = [np.zeros((0, order), np.int32) for order in range(1, len(orders) + 1)]
    while True:
        builder = TrieBuilder([sum(len(part.probs) for part in parts) for parts in orders])
        for level, parts in enumerate(orders):
            trie = builder.trie()
            parents = list(map_shards(partial(_find_parents, trie), parts))
            pairs = zip(parts, parents, strict=True)
            orphans = [part.symbols[nodes == NO_NODE, :-1] for part, nodes in pairs]
            if suffixes and level:
                ends = [part.symbols[:, 1:] for part in parts]
                orphans += [end[_find_nodes(trie, end) == NO_NODE] for end in ends]
            if any(map(len, orphans)):
                missing = np.unique(np.concatenate(orphans), axis=0)
                added[level - 1] = np.concatenate([added[level - 1], missing])
                orders[level - 1].append(_Ngrams(missing, *np.zeros((2, len(missing)), np.float32)))
                break
            _fill_level(builder, level, parts, parents)
        else:
            trie = builder.trie()
            for level, missing in enumerate(added):
                if len(missing):
                    _score_added(trie, builder.nodes, level, missing)
            return trie


def _find_nodes(trie: Trie, symbols: Array) -> Array:
    nodes = symbols[:, 0]
    for level in range(1, symbols.shape[1]):
        nodes = children_of(trie, level, nodes, symbols[:, level])
    return nodes


def _find_parents(trie: Trie, part: _Ngrams) -> Array:
    prefixes = part.symbols[:, :-1]
    return _find_nodes(trie, prefixes) if prefixes.size else np.zeros(len(prefixes), np.int32)


def _fill_level(
    builder: TrieBuilder, level: int, parts: Sequence[_Ngrams], parents: list[Array]
) -> None:
    """Group the n-grams by parent. Within a row they keep the file's order."""
    parts = [_Ngrams.none(level + 1), *parts]
    positions = np.concatenate([np.zeros(0, np.int32), *parents]).astype(np.uint64) << np.uint64(32)
    positions |= np.arange(len(positions), dtype=np.uint64)
    positions.sort()
    # One row of three words for each n-gram, so that gathering it is one cache miss.
    rows = np.concatenate(
        [np.column_stack([s[:, -1], p.view(np.int32), b.view(np.int32)]) for s, p, b in parts]
    )
    floats = np.empty((2, len(rows)), np.int32)

    def gather(span: tuple[int, int]) -> None:
        part = slice(*span)
        chosen = rows.take((positions[part] & np.uint64(0xFFFFFFFF)).view(np.int64), axis=0)
        floats[:, part] = chosen[:, 1:].T
        rows_of_parents = positions[part] >> np.uint64(32) << np.uint64(SYMBOL_BITS)
        positions[part] = rows_of_parents | chosen[:, 0].astype(np.uint64)

    list(map_shards(gather, spans(len(rows), 1 << 16)))
    builder.fill(level, positions, np.zeros(len(rows), np.uint32), *floats.view(np.float32))


def _score_added(trie: Trie, writable: Trie, level: int, ngrams: Array) -> None:
    """Each gets its context's back-off plus the score of its suffix."""
    tokens = frozen(ngrams[:, 1:] - 1, np.int32).ravel()
    offsets, logs = frozen(np.arange(len(ngrams) + 1) * level, np.int64), np.empty(len(tokens))
    score_tokens(trie, tokens, offsets, NO_TOKEN, 0, ScoringBlock.for_trie(trie), logs)
    backoffs = trie.column(level - 1, BACKOFF)[_find_nodes(trie, ngrams[:, :-1])]
    scores = backoffs + logs[level - 1 :: level] / LN_10
    writable.column(level, PROB)[_find_nodes(trie, ngrams)] = scores
