"""What neurons can be wired to: each token's id and code, and fields derived from the text."""

import zlib
from enum import IntEnum
from functools import cache

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.hashing import mix
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import choose, read, write
from tallylm.text.tokenizers import Tokenizer


class Field(IntEnum):
    TOKEN = 0
    CODE = 1  # the token's path in the tree
    WORD = 2  # the word being spelled, in lower case
    LAST_WORD = 3
    EARLIER_WORD = 4
    SHAPES = 5  # four bits for each of the last runs of capitals, digits, spaces and so on
    RARE = 6  # the last uncommon token
    COLUMN = 7
    INDENT = 8  # the indentation so far; after it, a line's indentation and first token
    LAST_LINE = 9  # how the last line with text on it was indented, and how it ended
    BRACKETS = 10  # four bits for each open bracket or quotation mark, innermost first
    BACKDROP = 11  # `INDENT` and `LAST_LINE` before a line's first token, then `EARLIER_WORD`
    # These two are the same whether a line is read by itself or in its document.
    LINE_SHAPES = 12
    LINE_BRACKETS = 13


# The columns of the table of traits, which has a row for each token.
TRAITS = 6
_CODE, _LETTERS, _FLAGS, _SHAPE, _WIDTH, _BRACKET = range(TRAITS)
_STARTS_WORD, _IS_RARE, _IS_BLANK, _BREAKS_LINE = 1, 2, 4, 8
_OPENS, _CLOSES = 16, 32
_OPENERS, _CLOSERS = '([{"“«（「《', ')]}"”»）」》'
_COMMON_TOKENS = 200
_MAX_COLUMN = 255


def token_traits(tokenizer: Tokenizer, codes: Array, counts: Array) -> Array:
    """What the derived fields need to know of each token."""
    rare = np.argsort(np.argsort(-counts, kind="stable")) >= _COMMON_TOKENS
    return frozen(_last_traits(tokenizer, codes, rare), np.uint32)


def extended_traits(traits: Array, tokenizer: Tokenizer, hosts: Array) -> Array:
    """The traits with those of new tokens, each of which takes its host's code."""
    new = _last_traits(tokenizer, traits[hosts, _CODE], np.ones(len(hosts), np.bool_))
    return frozen(np.concatenate([traits, new]), np.uint32)


def _last_traits(tokenizer: Tokenizer, codes: Array, rare: Array) -> Array:
    traits = np.array([_traits_of(piece) for piece in tokenizer.pieces[-len(codes) :]], np.uint32)
    traits[:, _CODE] = codes
    traits[rare, _FLAGS] |= _IS_RARE
    if tokenizer.spec == "word":
        traits[:, _FLAGS] |= _STARTS_WORD
    return traits


def _traits_of(piece: bytes) -> tuple[int, ...]:
    # Part of a character counts as a letter.
    decoded = piece.decode(errors="replace")
    text = decoded.replace("\ufffd", "x") or " "
    core = text.strip()
    letters = zlib.crc32(piece if "\ufffd" in decoded else core.lower().encode())
    flags = (
        _STARTS_WORD * text[0].isspace() + _IS_BLANK * (not core) + _BREAKS_LINE * ("\n" in text)
    )
    bracket = 0
    for marks, role in ((_OPENERS, _OPENS), (_CLOSERS, _CLOSES)):
        if len(core) == 1 and core in marks:
            bracket |= marks.index(core) + 1 | role
    width = len(text.rpartition("\n")[2])
    return 0, (letters | 1) * core.isalnum(), flags, _shape_of((core or text)[0]), width, bracket


@cache
def _shape_of(character: str) -> int:
    if character.isalpha():
        kana = "\u3040" <= character <= "\u30ff"
        if kana:
            return 4 + (character >= "\u30a0")
        return 1 if character.islower() else 2 if character.isupper() else 3
    groups = ("0123456789", " \t", "\n", ".!?。", ",;，、", ":", "'\"`", _OPENERS, _CLOSERS)
    return 6 + next((i for i, group in enumerate(groups) if character in group), len(groups))


@inlined
def _hash(state: int, value: int) -> int:
    return int64(mix(np.uint64(state) << np.uint64(32), np.uint64(value)) >> np.uint64(32)) | 1


@inlined
def _next_shapes(shapes: int, shape: int, flags: int) -> int:
    starts_run = (shape != shapes >> 28) | (flags & (_STARTS_WORD | _IS_BLANK) == _STARTS_WORD)
    return int64(choose(starts_run, shapes >> 4 | shape << 28, shapes))


@inlined
def _next_brackets(brackets: int, bracket: int) -> int:
    if bracket & _CLOSES and brackets >> 28 == bracket & 15:
        return brackets << 4 & 0xFFFFFFFF
    return brackets >> 4 | (bracket & 15) << 28 if bracket & _OPENS else brackets


@kernel
def fill_fields(
    traits: Array, tokens: Array, history: Array, start: int, stop: int, fields: Array
) -> None:
    """Work out `fields[:, start:stop]`. Each column follows from its token and the one before."""
    size = fields.shape[1]
    for i in range(start, stop):
        word = last_word = earlier_word = shapes = rare = 0
        column = indent = last_line = brackets = previous = line_shapes = line_brackets = 0
        if read(history, i) > 0:
            previous = read(fields, i - 1)
            word = read(fields, Field.WORD.value * size + i - 1)
            last_word = read(fields, Field.LAST_WORD.value * size + i - 1)
            earlier_word = read(fields, Field.EARLIER_WORD.value * size + i - 1)
            shapes = read(fields, Field.SHAPES.value * size + i - 1)
            rare = read(fields, Field.RARE.value * size + i - 1)
            column = read(fields, Field.COLUMN.value * size + i - 1)
            indent = read(fields, Field.INDENT.value * size + i - 1)
            last_line = read(fields, Field.LAST_LINE.value * size + i - 1)
            brackets = read(fields, Field.BRACKETS.value * size + i - 1)
            line_shapes = read(fields, Field.LINE_SHAPES.value * size + i - 1)
            line_brackets = read(fields, Field.LINE_BRACKETS.value * size + i - 1)
        token = int64(read(tokens, i))
        letters, flags = int64(traits[token, _LETTERS]), int64(traits[token, _FLAGS])
        shape, bracket = int64(traits[token, _SHAPE]), int64(traits[token, _BRACKET])

        if word != 0 and (letters == 0 or flags & _STARTS_WORD):
            word, last_word, earlier_word = 0, word, last_word
        if letters != 0:
            word = _hash(word, letters)
        if flags & _IS_RARE:
            rare = token
        if flags & _BREAKS_LINE:
            if indent > _MAX_COLUMN:
                last_line = _hash(indent & _MAX_COLUMN, previous)
            column = indent = line_shapes = line_brackets = 0
            if (brackets >> 28) > 3:  # a stray quotation mark must not outlive its line
                brackets = brackets << 4 & 0xFFFFFFFF
        column = min(column + int64(traits[token, _WIDTH]), _MAX_COLUMN)
        if indent <= _MAX_COLUMN:
            indent = column if flags & _IS_BLANK else indent | (token + 1) << 8 & 0xFFFFFFFF
        shapes, line_shapes = (
            _next_shapes(shapes, shape, flags),
            _next_shapes(line_shapes, shape, flags),
        )
        if bracket:
            brackets, line_brackets = (
                _next_brackets(brackets, bracket),
                _next_brackets(line_brackets, bracket),
            )

        write(fields, i, token)
        write(fields, Field.CODE.value * size + i, traits[token, _CODE])
        write(fields, Field.WORD.value * size + i, word)
        write(fields, Field.LAST_WORD.value * size + i, last_word)
        write(fields, Field.EARLIER_WORD.value * size + i, earlier_word)
        write(fields, Field.SHAPES.value * size + i, shapes)
        write(fields, Field.RARE.value * size + i, rare)
        write(fields, Field.COLUMN.value * size + i, column)
        write(fields, Field.INDENT.value * size + i, indent)
        write(fields, Field.LAST_LINE.value * size + i, last_line)
        write(fields, Field.BRACKETS.value * size + i, brackets)
        write(fields, Field.LINE_SHAPES.value * size + i, line_shapes)
        write(fields, Field.LINE_BRACKETS.value * size + i, line_brackets)
        backdrop = choose(indent <= _MAX_COLUMN, _hash(last_line, indent), earlier_word)
        write(fields, Field.BACKDROP.value * size + i, backdrop)
