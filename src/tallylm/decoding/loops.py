"""Keeping narrowed sampling out of loops.

Records, tables and code repeat too, so the length of a repeat does not make it a loop. The model
tells them apart: it is all but certain of structure, and a loop makes the same *choices* again.
A loop is left only where the model has another likely token, which is never inside structure.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.sampling import Draw, Outcomes, Sampler
from tallylm.interface import ALL_TOKENS
from tallylm.kernels.jit import kernel
from tallylm.text.tokenizers import Tokenizer

_MEMORY = 2048  # tokens
_SHORTEST_BYTES, _LONG_BYTES = 20, 40
_LOOP_BITS = 10  # the surprise of a repeat that is too unlikely to be chance
_LIKELY = 0.1  # of the likeliest token's probability; each lap of a cycle multiplies it again
_UNRIVALLED = 1 / (1 + _LIKELY)
_PATROL = 11  # tokens
_MOST_LAPS, _MOST_COPIES = 8, 16
_LOW_PEAK = 0.02  # bounds how far groups of tokens are opened


class LoopGuard:
    """Watches the generated tokens, and replaces a draw that would go on with a loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sizes, self._unknown = tokenizer.printed_sizes, tokenizer.unknown
        self._tokens = array("i")
        self._text = bytearray()  # each token's low byte, which `rfind` searches fast
        self._bytes, self._bits = array("q", [0]), array("d", [0])  # totals before each token
        self._laps, self._new_until = 0.0, 0

    def push(self, token: int, prob: float) -> None:
        self._tokens.append(token)
        self._text.append(token & 255)
        self._bytes.append(self._bytes[-1] + self._sizes[token])
        self._bits.append(self._bits[-1] - math.log2(prob or 1))

    def rewind(self, count: int) -> None:
        length = max(0, len(self._tokens) - count)
        self._laps = self._new_until = 0
        del self._tokens[length:], self._text[length:]
        del self._bytes[length + 1 :], self._bits[length + 1 :]

    def checked(self, draw: Draw, outcomes: Outcomes, sampler: Sampler) -> Draw:
        """`draw`, or another in its place."""
        (token, prob), text = draw, self._text
        # Only a cycle can overturn a token with no likely rival, so look for one now and then.
        if prob > _UNRIVALLED and not self._laps and len(text) % _PATROL:
            return draw
        if self._bytes[-1] < self._new_until:
            return draw
        # No stretch that holds a new one is a repeat, which saves the next few searches.
        self._laps, half = 0, self._tokens_in(_SHORTEST_BYTES // 2)
        if text.rfind(text[-half:], -_MEMORY, -1) < 0:
            self._new_until = self._bytes[-half] + _SHORTEST_BYTES
            return draw
        shortest = self._tokens_in(_SHORTEST_BYTES)
        wanted = text[-shortest:]
        wanted.append(token & 255)
        if text.rfind(wanted, -_MEMORY) < 0:
            return draw
        lap, self._laps = self._cycle(shortest)
        share = _LIKELY ** max(1, self._laps)
        if prob * (1 + share) > 1:
            return draw
        ends = self._repeats(lap) if self._laps else self._unlikely_repeats(shortest)
        followers = [self._tokens[end] for end in islice(ends, _MOST_COPIES)]
        if token not in followers:
            return draw
        ids, probs = outcomes(ALL_TOKENS, share * max(prob, _LOW_PEAK))
        if not _keep_ways_out(ids, probs, np.array(followers), self._unknown, share):
            return draw
        kept = probs.nonzero()
        return sampler.choose(lambda group, floor: (ids[kept], probs[kept]), self._unknown)

    def _tokens_in(self, size: int) -> int:
        """How many of the last tokens make up `size` bytes; more than all, if they do not."""
        totals = self._bytes
        return len(totals) - bisect_right(totals, totals[-1] - size, max(0, len(totals) - size - 1))

    def _unlikely_repeats(self, shortest: int) -> Iterable[int]:
        """Where the text ended as it does now, over a stretch too surprising to recur by chance.

        A model that copies from its context is surprised only once, so for a long stretch an
        earlier copy's surprise counts too.
        """
        bits, long = self._bits, self._tokens_in(_LONG_BYTES)
        unlikely = len(bits) - bisect_right(bits, bits[-1] - _LOOP_BITS)
        if unlikely > long:
            ends = list(islice(self._repeats(long), _MOST_COPIES))
            if not ends or any(bits[end] - bits[end - long] >= _LOOP_BITS for end in ends):
                return ends
        return self._repeats(max(shortest, unlikely))

    def _repeats(self, length: int) -> Iterator[int]:
        """Where each earlier copy of the last `length` tokens ends, the latest first."""
        oldest, stop = max(0, len(self._text) - _MEMORY - length), len(self._text) - 1
        wanted = self._text[-length:]
        while (found := self._text.rfind(wanted, oldest, stop)) >= 0:
            stop = found + length - 1
            if self._tokens[found : stop + 1] == self._tokens[-length:]:
                yield stop + 1

    def _cycle(self, length: int) -> tuple[int, float]:
        """If the text goes round with nothing new: the tokens in a lap, and the laps that count.

        Each takes a bit of surprise to count, so text that the model knows to be periodic goes on.
        """
        end, bits = len(self._tokens), self._bits
        while (period := end - next(self._repeats(length), -end)) > length:
            if 2 * period > end:
                return 0, 0
            length = period
        recent = np.frombuffer(self._tokens[-max(_MEMORY, (_MOST_LAPS + 1) * length) :], np.int32)
        alike = (recent[period:] == recent[:-period]).tobytes()
        repeated = len(alike) - 1 - alike.rfind(0)
        laps, start = repeated // length, end - repeated
        # A model that copies from its context grows surer with each lap, so the first one counts.
        surprise = max(bits[end] - bits[start], laps * (bits[start + length] - bits[start]))
        return (length, min(laps, surprise, _MOST_LAPS)) if surprise >= 1 else (0, 0)


@kernel
def _keep_ways_out(ids: Array, probs: Array, followers: Array, unknown: int, share: float) -> bool:
    """Keep the likely tokens that have not followed, or else the one that followed longest ago."""
    highest, left = 0.0, 0
    for i in range(len(ids)):
        probs[i] *= (ids[i] >= 0) & (ids[i] != unknown)
        highest = max(highest, probs[i])
    for i in range(len(ids)):
        probs[i] *= probs[i] > share * highest
        left += probs[i] > 0
    for follower in followers:
        for i in range(len(ids)):
            if ids[i] == follower and probs[i] > 0 and left > 1:
                probs[i], left = 0.0, left - 1
    return left > 0
