"""Tokenizers by the name that `--tokens` takes."""

import re

from tallylm.arrays import Array
from tallylm.errors import OptionError, require
from tallylm.text.tokenizers.base import (
    MAX_VOCABULARY,
    NO_TOKEN,
    Encoded,
    Framed,
    Tokenizer,
    Unit,
    stored_pieces,
)
from tallylm.text.tokenizers.characters import CharacterTokenizer
from tallylm.text.tokenizers.words import WordTokenizer

__all__ = [
    "MAX_VOCABULARY",
    "NO_TOKEN",
    "Encoded",
    "Framed",
    "Tokenizer",
    "Unit",
    "new_tokenizer",
    "restore_tokenizer",
]

_BY_CHARACTER = ("char", "byte", "char+byte")


def new_tokenizer(spec: str, unit: Unit) -> Tokenizer:
    """The named tokenizer, before it has seen any text."""
    if spec in _BY_CHARACTER:
        return CharacterTokenizer(spec, unit)
    if spec == "word":
        return WordTokenizer(unit)
    from tallylm.text.tokenizers.subwords import SubwordTokenizer

    if re.fullmatch(r"hf:.+", spec):
        return SubwordTokenizer.pretrained(spec, unit)
    if size := re.fullmatch(r"bpe:([0-9]{1,12})", spec):
        require(256 <= int(size[1]) <= 2**20, "bpe:SIZE takes a size from 256 to 1,048,576")
        return SubwordTokenizer.untrained(spec, unit)
    raise OptionError(
        f"--tokens takes char, byte, char+byte, word, bpe:SIZE or hf:NAME, not {spec!r}"
    )


def restore_tokenizer(spec: str, unit: Unit, arrays: dict[str, Array]) -> Tokenizer:
    """The tokenizer whose `arrays()` these are."""
    if spec in _BY_CHARACTER:
        return CharacterTokenizer(spec, unit, stored_pieces(arrays))
    if spec == "word":
        return WordTokenizer(unit, stored_pieces(arrays))
    if not spec.startswith(("bpe:", "hf:")):
        raise ValueError("it names an unknown tokenizer")
    from tallylm.text.tokenizers.subwords import SubwordTokenizer

    return SubwordTokenizer(spec, unit, arrays["definition"].tobytes().decode())
