"""Parsing the n-gram lines of an ARPA file."""

from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, frozen
from tallylm.kernels.hashing import find_slot, prefetch_slot
from tallylm.kernels.jit import inlined, int64, kernel, subroutine
from tallylm.kernels.memory import read, write
from tallylm.text.lines import count_newlines
from tallylm.text.tokenizers.words import word_key, word_stop

NO_SYMBOL = -1
NEVER = -99.0  # what `-inf` is read as, and what ARPA files have for a probability of 0
_POWERS = frozen(10.0 ** np.arange(-60, 61), np.float64)
_ROUNDING = 0.01  # some toolkits write a probability of 1 a little above it
_INF = int.from_bytes(b"inf")
_NEWLINE = ord("\n")


class Lines(NamedTuple):
    """N-grams as they are parsed. `spans` is where each one's first word starts and stops."""

    keys: Array
    probs: Array
    backoffs: Array
    spans: Array


class LineError(Exception):
    def __init__(self, place: int, reason: str) -> None:
        self.place, self.reason = place, reason


def parse_lines(data: bytes, order: int) -> Lines:
    room = min(count_newlines(data) + 1, len(data) // (2 * order) + 1)
    probs, backoffs = np.empty((2, room), np.float32)
    lines = Lines(np.empty(room * order, np.uint64), probs, backoffs, np.empty((room, 2), np.int64))
    count = _parse(np.frombuffer(data, np.uint8), order, _POWERS, lines)
    if count < 0:
        words = f"{order} word" + "s" * (order > 1)
        raise LineError(~count, f"expected a log probability, {words} and perhaps a back-off")
    return Lines(lines.keys[: count * order], probs[:count], backoffs[:count], lines.spans[:count])


def symbols_of(lines: Lines, order: int, slots: Array) -> Array:
    """Each n-gram's symbols, by a map from word keys to symbols plus 2."""
    symbols = np.empty((len(lines.probs), order), np.int32)
    _look_up(lines.keys, slots, symbols.ravel())
    if symbols.min(initial=0) < NO_SYMBOL:
        line = int(symbols.min(axis=1).argmin())
        raise LineError(int(lines.spans[line, 0]), "a word here is not among the 1-grams")
    return symbols


@inlined
def _skip_blanks(octets: Array, at: int) -> int:
    while at < len(octets) and _is_blank(read(octets, at)):
        at += 1
    return at


@inlined
def _is_blank(octet: int) -> bool:
    return (octet == 32) | (octet == 9) | (octet == 13)


@inlined
def _ends_field(octets: Array, at: int) -> bool:
    return at >= len(octets) or _is_blank(read(octets, at)) or read(octets, at) == _NEWLINE


@inlined
def _octet_at(octets: Array, at: int) -> int:
    return int64(read(octets, at)) if at < len(octets) else _NEWLINE


@subroutine
def _parse_number(octets: Array, at: int, powers: Array) -> tuple[float, int]:
    """The number that starts here, or NaN, and where it ends."""
    sign = -1.0 if _octet_at(octets, at) == ord("-") else 1.0
    at += (sign < 0) | (_octet_at(octets, at) == ord("+"))
    mantissa = digits = exponent = fraction = 0
    while True:
        octet = _octet_at(octets, at)
        if ord("0") <= octet <= ord("9"):
            if mantissa < 10**17:
                mantissa, exponent = 10 * mantissa + octet - ord("0"), exponent - fraction
            else:
                exponent += 1 - fraction
            digits += 1
        elif octet == ord(".") and not fraction:
            fraction = 1
        else:
            break
        at += 1
    if digits and octet | 32 == ord("e"):
        direction = -1 if _octet_at(octets, at + 1) == ord("-") else 1
        at += 1 + ((direction < 0) | (_octet_at(octets, at + 1) == ord("+")))
        power = digits = 0
        while ord("0") <= _octet_at(octets, at) <= ord("9"):
            power, digits = min(10 * power + _octet_at(octets, at) - ord("0"), 999), digits + 1
            at += 1
        exponent += direction * power
    value = sign * mantissa * powers[min(max(exponent, -60), 60) + 60]
    letters = 0
    for place in range(at, at + 3 * (not digits)):
        letters = letters << 8 | _octet_at(octets, place) | 32
    if letters == _INF and sign < 0:
        return NEVER, word_stop(octets, at, len(octets))
    return value if digits and abs(value) < 1e30 and _ends_field(octets, at) else np.nan, at


@kernel
def _parse(octets: Array, order: int, powers: Array, lines: Lines) -> int:
    """Return the number of n-grams, or the complement of where a bad line starts."""
    at = count = int64(0)
    while at < len(octets):
        at = opening = _skip_blanks(octets, at)
        if _octet_at(octets, at) != _NEWLINE:
            prob, at = _parse_number(octets, at, powers)
            for word in range(order):
                start = at = _skip_blanks(octets, at)
                while not _ends_field(octets, at):  # a form feed is part of a word here
                    at = word_stop(octets, at + 1, len(octets))
                if at == start or count == len(lines.probs):
                    return ~opening
                write(lines.keys, count * order + word, word_key(octets, start, at))
                if word == 0:
                    lines.spans[count, 0], lines.spans[count, 1] = start, at
            backoff, at = 0.0, _skip_blanks(octets, at)
            if _octet_at(octets, at) != _NEWLINE:
                backoff, at = _parse_number(octets, at, powers)
                at = _skip_blanks(octets, at)
            if np.isnan(prob + backoff) or prob > _ROUNDING or _octet_at(octets, at) != _NEWLINE:
                return ~opening
            lines.probs[count], lines.backoffs[count] = prob, backoff
            count += 1
        at += 1
    return count


@kernel
def _look_up(keys: Array, slots: Array, symbols: Array) -> None:
    for i in range(len(keys)):
        prefetch_slot(slots, keys, i)
        symbols[i] = int64(read(slots, find_slot(slots, keys[i]) + 1)) - 2
