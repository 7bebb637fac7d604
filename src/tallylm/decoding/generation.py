"""Continuing a prompt a token at a time, without going round in circles.

A `Continuation` draws each token. Two things may steer it away from repeating itself: the penalty
`Dry`, if it is asked for, and the `LoopGuard`, whenever sampling is narrowed.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._kernels.jit import kernel
from tallylm.decoding import Sampling
from tallylm.decoding.sampler import Draw, Outcomes, Sampler, WholeVocabulary
from tallylm.interface import ALL_TOKENS, Groups, LanguageModel, State
from tallylm.text.framing import prompt_tokens
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

Reshape = Callable[[Array], Array]
"""From the next token's log-probabilities to others, which need not be normalised."""

_EXACT = Sampling(temperature=1.0)

# DRY
_WINDOW, _LONGEST = 2048, 32  # tokens: how far back it looks, and the longest match that it counts
_MOST_NATS = 60.0
_LETTERS_A_TOKEN = 4  # so that the same settings suit characters and subwords

# The loop guard
_USUAL_LAP_BITS = 0.5
_MEMORY = 2048  # tokens
_SHORTEST_BYTES, _LONG_BYTES = 20, 40  # of a repeat
_LOOP_BITS = 10  # the surprise of a repeat that is too unlikely to be a coincidence
_LIKELY = 0.1  # of the likeliest token's probability; each lap of a cycle multiplies it again
_DOMINANT = 1 / (1 + _LIKELY)  # beside a token above this probability, no other is likely
_CYCLE_CHECK_EVERY = 11  # tokens
_MOST_LAPS, _MOST_COPIES = 8, 16
_LEAST_TOP_PROB = 0.02  # bounds how far groups of tokens are opened


def state_after(model: LanguageModel, tokens: Sequence[int]) -> State:
    state = model.start()
    for token in tokens:
        state.push(token)
    return state


def opening_tokens(
    model: LanguageModel, prompt: str, chat: bool | None = None, system: str | None = None
) -> tuple[list[int], bool]:
    """The context for a prompt, and whether it is a chat, as it is by default where it can be."""
    require(model.chats or not chat, "this model has no chat template")
    if model.chats and chat is not False:
        return model.chat_tokens(prompt, system), True
    text = f"{system}\n\n{prompt}" if system else prompt
    tokenizer = model.tokenizer
    return prompt_tokens(tokenizer, text) or [tokenizer.end] * tokenizer.leads, False


class Continuation:
    """What has been generated after a context. Plain and regulated generation both draw here."""

    def __init__(
        self, model: LanguageModel, context: list[int], sampling: Sampling, seed: int | None
    ) -> None:
        self.tokenizer, self.state = model.tokenizer, state_after(model, context)
        self.stops: Collection[int] = model.stop_tokens
        self.tokens = list(context)
        self._groups = self.state.outcomes if isinstance(self.state, Groups) else None
        self._sampler = Sampler(sampling, seed)
        self._exact = self._sampler.under(_EXACT)
        self._dry = Dry(self.tokenizer, sampling) if sampling.dry else None
        self._guard = LoopGuard(self.tokenizer, sampling) if sampling.guards_loops else None
        self._drawn = NO_TOKEN, 1.0
        # A model of lines or records starts afresh after each end marker.
        self._restart_at = NO_TOKEN if self.tokenizer.unit == "stream" else self.tokenizer.end
        self._starts = [0]

    def draw(self, reshape: Reshape | None = None, exact: bool = False) -> int:
        """The next token, not yet pushed. An `exact` draw ignores the temperature and limits."""
        outcomes: Outcomes | None = None if reshape else self._groups
        if outcomes is None:
            logs = self.state.next_log_probs()
            outcomes = WholeVocabulary(reshape(logs) if reshape else logs)
        if self._dry:
            outcomes = self._dry.applied(outcomes, self.tokens)
        sampler = self._exact if exact else self._sampler
        drawn = sampler.choose(outcomes, self.tokenizer.unknown)
        self._drawn = self._guard.checked(drawn, outcomes, sampler) if self._guard else drawn
        return self._drawn[0]

    def push(self, token: int) -> None:
        if self._guard:
            drawn, prob = self._drawn
            self._guard.push(token, prob if token == drawn else 1.0)
        if token == self._restart_at:
            self.state.rewind(len(self.tokens) - self._starts[-1])
            self._starts.append(len(self.tokens))
        self.state.push(token)
        self.tokens.append(token)

    def rewind(self, count: int) -> None:
        if not count:
            return
        length = len(self.tokens) - count
        self.state.rewind(min(count, len(self.tokens) - self._starts[-1]))
        del self.tokens[length:]
        if self._starts[-1] >= max(length, 1):
            self._starts = [0, *(start for start in self._starts[1:] if start < length)]
            for token in self.tokens[self._starts[-1] :]:
                self.state.push(token)
        if self._guard:
            self._guard.rewind(count)

    def plain(self, length: int) -> Iterator[int]:
        """Up to `length` tokens, or to the model's end of text."""
        for _ in range(length):
            if (token := self.draw()) in self.stops:
                return
            yield token
            self.push(token)


class Dry:
    """DRY, "don't repeat yourself" (p-e-w, 2024): a penalty that grows with a repeat's length."""

    def __init__(
        self, tokenizer: Tokenizer, sampling: Sampling, across_lines: bool = False
    ) -> None:
        self._unit, self._sampling = _LETTERS_A_TOKEN if tokenizer.by_letters else 1, sampling
        self._newline, self._size = NO_TOKEN if across_lines else tokenizer.end, len(tokenizer)

    def penalties(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        """The tokens that would extend a repeat, and the nats that each loses."""
        text, sampling = np.array(tokens[-_WINDOW * self._unit :], np.int64), self._sampling
        lengths = np.zeros(len(text), np.int64)  # of the match that ends before each token
        positions = np.arange(1, len(text))
        for back in range(1, min(len(text), _LONGEST * self._unit + 1)):
            positions = positions[(positions >= back) & (text[positions - back] == text[-back])]
            if not len(positions) or text[-back] == self._newline:
                break
            lengths[positions] = back
        found = np.flatnonzero(lengths >= sampling.dry_allowed * self._unit)
        found = found[np.argsort(-lengths[found], kind="stable")]
        extending, longest = np.unique(text[found], return_index=True)
        beyond = lengths[found[longest]] / self._unit - sampling.dry_allowed
        return extending, np.minimum(sampling.dry * sampling.dry_base**beyond, _MOST_NATS)

    def applied(self, outcomes: Outcomes, tokens: Sequence[int]) -> Outcomes:
        """`outcomes`, less the penalties. A group keeps its probability, as an upper bound."""
        extending, nats = self.penalties(tokens)
        if not len(extending):
            return outcomes
        factors = np.ones(self._size + 1)
        factors[extending] = np.exp(-nats)

        def penalised(group: int, min_prob: float) -> tuple[Array, Array]:
            ids, probs = outcomes(group, min_prob)
            return ids, probs * factors[np.maximum(ids, -1)]

        return penalised


class LoopGuard:
    """Watches the generated tokens, and replaces a draw that would go on with a loop.

    Records, tables and code repeat too, so a repeat's length does not make it a loop. The model
    tells them apart: it is all but certain of structure, and a loop makes the same *choices* again.
    A loop is left only where another token is likely, which is never inside structure.
    """

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self._sizes, self._unknown = tokenizer.printed_sizes, tokenizer.unknown
        self._printer = tokenizer.printer
        self._draws_freely = sampling.temperature > 0.5 and not sampling.truncates
        self._tokens = array("i")
        self._text = bytearray()  # each token's low byte, which `rfind` searches fast
        self._bytes, self._bits = [0], [0.0]  # totals before each token
        self._laps = 0.0  # of the cycle that the text is in
        self._new_until = 0  # the bytes before which no repeat can end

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
        """`draw`, or another token if that would go on with a loop."""
        if self._bytes[-1] < self._new_until:
            return draw
        (token, prob), text = draw, self._text
        # Only a cycle can overturn a dominant token, so look for one now and then.
        if prob > _DOMINANT and not self._laps and len(text) % _CYCLE_CHECK_EVERY:
            return draw
        self._laps, shortest = 0, self._tokens_in(_SHORTEST_BYTES)
        # No stretch that holds a new one is a repeat, which saves the next few searches.
        half = (shortest + 1) // 2
        if text.rfind(text[-half:], -_MEMORY, -1) < 0:
            self._new_until = self._bytes[-half] + _SHORTEST_BYTES
            return draw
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
        ids, probs = outcomes(ALL_TOKENS, share * max(prob, _LEAST_TOP_PROB))
        if not _keep_ways_out(ids, probs, np.array(followers), self._unknown, share):
            return draw
        kept = probs.nonzero()
        return sampler.choose(lambda *_: (ids[kept], probs[kept]), self._unknown)

    def _tokens_in(self, size: int) -> int:
        """How many of the last tokens make up `size` bytes; more than all, if they do not."""
        totals, count = self._bytes, len(self._bytes)
        return count - bisect_right(totals, totals[-1] - size, count - size if count > size else 0)

    def _unlikely_repeats(self, shortest: int) -> Iterable[int]:
        """Where the text ended as it does now, over a stretch too surprising to be a coincidence.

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
        Blank lines hold no structure to protect, so they end however sure the model is.
        """
        end, bits = len(self._tokens), self._bits
        while (period := end - next(self._repeats(length), -end)) > length:
            if 2 * period > end:
                return 0, 0
            length = period
        if period < length and self._are_blank_lines(self._tokens[-period:]):
            return length, _MOST_LAPS
        recent = np.frombuffer(self._tokens[-max(_MEMORY, (_MOST_LAPS + 1) * length) :], np.int32)
        alike = (recent[period:] == recent[:-period]).tobytes()
        repeated = len(alike) - 1 - alike.rfind(0)
        laps, start = repeated // length, end - repeated
        first_lap = bits[start + length] - bits[start]
        if self._draws_freely and period == length and first_lap < _USUAL_LAP_BITS:
            return 0, 0  # such as the commonest record, whose runs the draws end at their true rate
        # A model that copies from its context grows surer with each lap, so the first one counts.
        surprise = max(bits[end] - bits[start], laps * first_lap)
        return (length, min(laps, surprise, _MOST_LAPS)) if surprise >= 1 else (0, 0)

    def _are_blank_lines(self, tokens: Iterable[int]) -> bool:
        text = "".join(map(self._printer(""), tokens))
        return "\n" in text and text.isspace()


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
