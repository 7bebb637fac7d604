"""A server's reply as tokens to draw, push and rewind, so that the regulators need no second form.

While nothing is steered, a draw is the next piece of one open stream. A steered draw chooses among
the alternatives that the server lists. Whenever the text leaves the stream, by that or by a
rollback, the stream is closed, and the next draw asks the server to go on from the text.
"""

import random
import re
from collections import deque
from collections.abc import Collection, Generator, Iterator

import numpy as np

from tallylm.decoding.generation import Reshape
from tallylm.decoding.regulators.spelling import Pieces
from tallylm.decoding.remote.client import Chunk, Ending, Json
from tallylm.decoding.remote.turn import Token, Turn, tokens_in

_END_OF_TEXT = re.compile(r"(<\|[\w|]+\|>|</s>|<eos>|<end_of_turn>|<｜.+｜>)?")
_RETRY_TEMPERATURE = 1.0
_HEATED_TOKENS = 4


class RemoteWriter:
    """A `TokenWriter` whose model is on a server."""

    state = None  # it has no attention to read

    def __init__(self, turn: Turn) -> None:
        self._turn, self.pieces = turn, Pieces()
        self.tokenizer = self.pieces
        self.tokens: list[int] = []
        self.stops: Collection[int] = self.pieces.endings
        self.usage: Json | None = None  # of the last stream to end, less what it went on from
        self._opened_at = 0
        self._others: list[Chunk] = []  # what the open stream has held that is no text
        self._stream: Generator[Chunk | Ending, None, None] | None = None
        self._ahead: deque[Token | Ending] = deque()
        self._lists_alternatives = self._was_rewound = False
        self._heated_until: int | None = None
        temperature, seed = turn.request.get("temperature"), turn.request.get("seed")
        self._temperature = temperature if isinstance(temperature, int | float) else None
        self._rng = random.Random(str(seed) if seed is not None else None)

    def before_text(self) -> Iterator[Chunk]:
        """What comes first and is no text, such as a model's reasoning, as it arrives."""
        while not self._ahead:
            self._read(steered=False)
            yield from self._others
            self._others.clear()

    def after_text(self) -> list[Chunk]:
        """What else the last stream held, such as calls of tools."""
        return [chunk for chunk in self._others if "tool_calls" in chunk.other]

    def draw(self, reshape: Reshape | None = None, exact: bool = False) -> int:
        steered = reshape is not None and self._turn.abilities.logprobs is not None
        is_ending = bool(self._ahead) and isinstance(self._ahead[0], Ending)
        lacks_alternatives = steered and not (self._lists_alternatives or is_ending)
        if lacks_alternatives or self._heated_until == len(self.tokens):
            self.close()
        while not self._ahead:
            self._read(steered)
        if isinstance(drawn := self._ahead[0], Ending):
            return self.pieces.number(drawn.reason, is_ending=True)
        if reshape and drawn.alternatives:
            return self._steered(drawn, reshape, exact)
        return self.pieces.number(drawn.text)

    def push(self, token: int) -> None:
        self.tokens.append(token)
        drawn = self._ahead.popleft() if self._ahead else None
        if not (isinstance(drawn, Token) and drawn.text == self.pieces.texts[token]):
            self.close()
            self._was_rewound = False

    def rewind(self, count: int) -> None:
        if count:
            del self.tokens[-count:]
            self.close()
            self._was_rewound = True

    def finish(self) -> None:
        """Read the count of tokens that follows a stream's last token, and hang up."""
        if self._stream and not self._ahead and len(self.tokens) == self._turn.limit:
            self._read(steered=False)
        self.close()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._heated_until = None, None
        self._ahead.clear()
        self._others.clear()

    def _read(self, steered: bool) -> None:
        self._stream = self._stream or self._opened(steered)
        item = next(self._stream)
        if isinstance(item, Ending):
            if item.usage:
                prompt = max(0, item.usage["prompt_tokens"] - self._opened_at)
                self.usage = item.usage | {"prompt_tokens": prompt}
            self._ahead.append(item)
            return
        self._ahead.extend(tokens_in(item))
        if item.other:
            self._others.append(Chunk("", item.other))

    def _opened(self, steered: bool) -> Generator[Chunk | Ending, None, None]:
        turn, changes = self._turn, {}
        if steered:
            changes = turn.abilities.logprobs or {}
        elif self._was_rewound and turn.abilities.logprobs is None:
            # With no alternatives to choose from, only chance can make a retry differ.
            changes = {"temperature": max(_RETRY_TEMPERATURE, self._temperature or 0)}
            if turn.abilities.open_turn is not None:
                self._heated_until = len(self.tokens) + _HEATED_TOKENS
        self._lists_alternatives, self._was_rewound = steered, False
        self._opened_at = len(self.tokens)
        text = "".join(self.pieces.texts[token] for token in self.tokens)
        return turn.stream(text, len(self.tokens), **changes)

    def _steered(self, drawn: Token, reshape: Reshape, exact: bool) -> int:
        """The server's own choice stands as often as the reshaping allows.

        That keeps the effect of its sampler, and saves a request.
        """
        own = self.pieces.number(drawn.text)
        listed = {
            self._number_of(text, drawn): log
            for text, log in drawn.alternatives.items()
            if "\ufffd" not in text or text == drawn.text
        }
        if own not in listed:
            return own
        tokens, logs = list(listed), np.full(len(self.pieces), -np.inf)
        logs[tokens] = before = np.array(list(listed.values()))
        after, at = reshape(logs)[tokens], tokens.index(own)
        if self._temperature == 0 and not exact:
            gains = after - before
            rivals = np.where(gains > gains[at], after, -np.inf)
            return tokens[rivals.argmax()] if rivals.max() > after[at] else own
        old, new = (np.exp(x - np.logaddexp.reduce(x)) for x in (before, after))
        if not exact:  # as in speculative sampling
            if self._rng.random() * old[at] <= new[at] > 0:
                return own
            new = np.maximum(new - old, 1e-12 * new)
        return self._rng.choices(tokens, new.tolist())[0]

    def _number_of(self, text: str, drawn: Token) -> int:
        if text != drawn.text and _END_OF_TEXT.fullmatch(text):
            return self.pieces.number("stop", is_ending=True)
        return self.pieces.number(text)
