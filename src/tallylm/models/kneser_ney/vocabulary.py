"""Matching a tokenizer to the words of an ARPA file or a KenLM binary, or to other tokenizers."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError, require
from tallylm.models.kneser_ney.arpa_syntax import (
    NO_SYMBOL,
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN_NAMES,
    symbol_names,
    unescaped,
    words_named,
)
from tallylm.models.kneser_ney.block import START
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer, new_tokenizer
from tallylm.text.tokenizers.sentence_pieces import SentencePieceTokenizer
from tallylm.text.tokenizers.word_cache import SPACE_MARK


def tokenizer_for(spec: str | None) -> Tokenizer:
    """The tokenizer that `--tokens` names, before it has the words of a file."""
    spec = spec or "word"
    require(not spec.startswith("bpe:"), "this file holds no BPE merges; use --tokens hf:NAME")
    return new_tokenizer(spec, "line")


def are_pieces(words: Texts) -> bool:
    """Whether they are SentencePiece's: over one in a hundred opens with its mark for a space."""
    data, starts, _ = words.arrays
    for offset, byte in enumerate(SPACE_MARK.encode()):
        starts = starts[data.take(starts + offset, mode="clip") == byte]
    return 100 * len(starts) > len(words)


def pieces_need_tokens(path: Path) -> OptionError:
    """Raw text that is cut at its spaces would match few pieces, and get wrong scores."""
    return OptionError(
        f"{path} is a model of SentencePiece's pieces; name their file with --tokens, or "
        "give --tokens word for text that is cut already"
    )


def symbols_for(path: Path, names: list[bytes], tokenizer: Tokenizer) -> tuple[Tokenizer, Array]:
    """Give the tokenizer the file's words where it can take them, and find each word's symbol."""
    unknown = NO_SYMBOL if tokenizer.unknown == NO_TOKEN else tokenizer.unknown + 1
    special = {SENTENCE_START: START, SENTENCE_END: tokenizer.end + 1}
    special |= dict.fromkeys(UNKNOWN_NAMES, unknown)
    words = [name for name in dict.fromkeys(names) if name not in special]
    if isinstance(tokenizer, SentencePieceTokenizer):
        pieces = [word.decode() for word in words]
        problem = f"{path} was not made with this SentencePiece model, which lacks its pieces"
        require(tokenizer.can_give(pieces), problem)
        tokenizer = tokenizer.with_names(pieces)
    elif tokenizer.spec == "word":
        spelled = words_named(words, names)
        tokenizer = tokenizer.with_pieces(Texts.of_bytes([*tokenizer.pieces, *spelled]))
    else:
        if not tokenizer.by_subwords and tokenizer.spec != "byte":
            known, letters = set(tokenizer.pieces), map(unescaped, words)
            new = [p for p in letters if len(p.decode(errors="ignore")) == 1 and p not in known]
            tokenizer = tokenizer.with_pieces(Texts.of_bytes([*tokenizer.pieces, *new]))
        words = list(symbol_names(tokenizer))[1:]
    symbol_of = {word: n for n, word in enumerate(words, 1 + len(tokenizer) - len(words))} | special
    try:
        return tokenizer, np.array([symbol_of[name] for name in names], np.int32)
    except KeyError as error:
        word = error.args[0].decode()
        raise OptionError(
            f"{path} has {word!r}, which is no token of --tokens {tokenizer.spec}"
        ) from None


def united(tokenizers: Sequence[Tokenizer]) -> tuple[Tokenizer, list[Array]]:
    """A tokenizer with the tokens of all, and for each of them what its tokens are there."""
    first, *others = tokenizers
    for other in others:
        for setting, difference in (
            ("--docs", other.unit != first.unit),
            ("--tokens", not (other.has_tokens_of(first) or other.cuts_like(first))),
            ("sentence markers", other.ends_lines != first.ends_lines),
        ):
            require(not difference, f"the models must have the same {setting} to be merged")
    if all(map(first.has_tokens_of, others)):
        return first, [np.arange(len(first))] * len(tokenizers)
    keys: list[Sequence[str | bytes]] = [
        each.vocabulary if each.by_subwords else list(each.pieces) for each in tokenizers
    ]
    ids = {key: token for token, key in enumerate(dict.fromkeys(chain(*keys)))}
    if isinstance(first, SentencePieceTokenizer):
        union: Tokenizer = first.with_names(list(map(str, ids))[first.fixed :])
    else:
        union = first.with_pieces(Texts.of_bytes(list(ids)))  # type: ignore[arg-type]
    return union, [np.array([ids[key] for key in each]) for each in keys]
