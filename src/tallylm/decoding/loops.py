"""Keeping narrowed sampling out of loops.

Records, tables and code repeat too, so the length of a repeat does not make it a loop. The model
tells them apart: it is all but certain of structure, and a loop makes the same *choices* again.
A loop is left only where the model has another likely token, which is never inside structure.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

import numpy as np

from tallylm.decoding.sampling import Draw, Outcomes, Sampler
from tallylm.interface import ALL_TOKENS
from tallylm.text.tokenizers import Tokenizer

_MEMORY = 2048  # tokens
_SHORTEST_BYTES = 20
_LOOP_BITS = 10  # the surprise of a repeat that is too unlikely to be chance
_LIKELY = 0.1  # of the likeliest token's probability
_EASING, _MOST_LAPS = 4, 5  # each lap of a cycle divides that share
_CERTAIN = 1 / (1 + _LIKELY / _EASING ** (_MOST_LAPS - 1))
_MOST_FOLLOWERS = 16
_LOW_PEAK = 0.02  # bounds how far groups of tokens are opened


class LoopGuard:
    """Watches the generated tokens, and replaces a draw that would go on with a loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sizes, self._unknown = tokenizer.printed_sizes, tokenizer.unknown
        self._tokens = array("i")
        self._text = bytearray()  # each token's low byte, which `rfind` searches fast
        self._bytes, self._bits = array("q", [0]), array("d", [0])  # totals before each token

    def push(self, token: int, prob: float) -> None:
        self._tokens.append(token)
        self._text.append(token & 255)
        self._bytes.append(self._bytes[-1] + self._sizes[token])
        self._bits.append(self._bits[-1] - math.log2(prob or 1))

    def rewind(self, count: int) -> None:
        length = max(0, len(self._tokens) - count)
        del self._tokens[length:], self._text[length:]
        del self._bytes[length + 1 :], self._bits[length + 1 :]

    def checked(self, draw: Draw, outcomes: Outcomes, sampler: Sampler) -> Draw:
        """`draw`, or another in its place."""
        token, prob = draw
        if prob > _CERTAIN:
            return draw
        end, totals = len(self._tokens), self._bytes
        start = bisect_right(totals, totals[-1] - _SHORTEST_BYTES, max(0, end - _SHORTEST_BYTES))
        start -= 1
        if self._text.rfind(self._text[start:], max(0, end - _MEMORY), -1) < 0 or start < 0:
            return draw
        cycle, laps = self._cycle(end - start)
        share = _LIKELY / _EASING ** max(0, laps - 1)
        if prob * (1 + share) > 1:
            return draw
        unlikely = end + 1 - bisect_right(self._bits, self._bits[-1] - _LOOP_BITS)
        length = cycle if laps else max(end - start, unlikely)
        followers = [self._tokens[at] for at in islice(self._repeats(length), _MOST_FOLLOWERS)]
        if token not in followers:
            return draw
        return self._way_out(prob, followers, share, outcomes, sampler) or draw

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

    def _way_out(
        self, prob: float, followers: list[int], share: float, outcomes: Outcomes, sampler: Sampler
    ) -> Draw | None:
        """A likely token that has not followed, or else the one that followed longest ago."""
        ids, probs = outcomes(ALL_TOKENS, share * max(prob, _LOW_PEAK))
        probs = np.where((ids >= 0) & (ids != self._unknown), probs, 0)
        likely = probs > share * max(prob, probs.max())
        choices = dict(zip(ids[likely].tolist(), probs[likely].tolist(), strict=True))
        for follower in followers:
            if len(choices) > 1:
                choices.pop(follower, None)
        if not choices:
            return None
        ids, probs = np.array(list(choices)), np.array(list(choices.values()))
        return sampler.choose(lambda group, floor: (ids, probs), self._unknown)
