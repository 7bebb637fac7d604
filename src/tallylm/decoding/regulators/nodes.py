"""Writing one Node: tokens up to the end of a sentence.

A `Pen` draws the tokens. The gates shape them through a `Steering`, which may boost anchors, ban
the openings that failed, and *pump* the first tokens: draw them at a raised entropy.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tallylm._base.arrays import Array
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Dry, Reshape
from tallylm.decoding.regulators.embedders import (
    FEWEST_WORDS,
    MOST_WORDS,
    REPEATED_SHARE,
    Anchor,
    repeated_share,
    stems_of,
    words_of,
)
from tallylm.decoding.remote.writer import Pieces
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed, Tokenizer

_PUMPED_TOKENS, _PUMP_POOL = 3, 200
_BARRED = 1e4  # nats; finite, so that a model with nothing else to say still has a token
_NO_REPEAT = Sampling(dry=8.0, dry_allowed=2)
_MOST_WORDLESS = 48  # tokens in a row that start no word
_ENDED = re.compile(r"(?<!\b[A-Z])(?<!\b(?:Mr|Dr|St|vs))(?<!\bMrs)[.!?…।] ?[\"'”’)\]*]*$")
_ENDED_AT_ONCE = re.compile(r"(?:\n|[。！？][」』”）]?)$")


class TokenWriter(Protocol):
    """A `Continuation`, or whatever else can draw, push and rewind."""

    tokenizer: Tokenizer
    tokens: list[int]  # the context, then what was pushed
    stops: Collection[int]

    @property
    def state(self) -> Any:
        """Its attention is read if it `Attends`."""

    def draw(self, reshape: Reshape | None = None, exact: bool = False) -> int: ...

    def push(self, token: int) -> None: ...

    def rewind(self, count: int) -> None: ...


@dataclass
class Node:
    start: int  # in tokens, from the end of the context
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    opening: tuple[int, str] | None = None  # its first token that is not white space
    stuck: bool = False  # it went round and round without a new word
    end_token: int | None = None  # the model's end of text, if that follows

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def ends_node(text: str, following: str) -> bool:
    """Whether a Node ends between these two. Most sentences end only before white space."""
    if not (following[:1].isspace() or _ENDED_AT_ONCE.search(text[-2:])):
        return bool(following) and following[0] >= "\u0e00" and len(words_of(text)) >= MOST_WORDS
    closes = _ENDED.search(text[-10:]) or _ENDED_AT_ONCE.search(text[-2:])
    least = FEWEST_WORDS if closes else MOST_WORDS
    return len(text) >= least and len(words_of(text)) >= least


class Spelling:
    """How a tokenizer starts words."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.by_letters = tokenizer.by_letters
        self.repeats = Dry(tokenizer, _NO_REPEAT, across_lines=True)

    def tokens_of(self, text: str) -> list[int]:
        if isinstance(self._tokenizer, Pieces):
            return self._tokenizer.tokens_of(text)
        docs = self._tokenizer.encode(Framed(Texts.of([text]))).documents
        tokens: list[int] = docs.tokens.tolist()
        return tokens

    def word(self, text: str) -> list[int]:
        """As it stands after another word. Letter by letter, that is with its space."""
        tokens = self.tokens_of(" " + text)
        return [] if self._tokenizer.unknown in tokens else tokens

    def variants(self, token: int, text: str) -> set[int]:
        """The token, and the same word with and without a space in front."""
        spelled = (self.tokens_of(lead + text.strip()) for lead in ("", " "))
        return {token, *(tokens[0] for tokens in spelled if len(tokens) == 1)}


@dataclass
class Steering:
    """How the gates shape the tokens of one Node."""

    spelling: Spelling
    boost: float = 0.0
    anchors: Sequence[Anchor] = ()
    banned: set[int] = field(default_factory=set)
    pump: Callable[[float, int], float] | None = None  # H*, from the entropy and the vocabulary
    backward: bool = False
    bars_repeats: bool = False
    temperatures: Array | None = None
    entropy: float | None = None  # what the pump last reached
    _spelled: dict[Anchor, list[int]] = field(default_factory=dict)

    @property
    def shapes_tokens(self) -> bool:
        return bool(self.boost and self.anchors) or bool(self.banned or self.pump)

    def for_token(
        self, text: str, since_opening: int, history: Sequence[int]
    ) -> tuple[Reshape | None, bool]:
        """What shapes the token after `text`, and whether to draw from just what that gives."""
        changes: dict[int, float] = {}
        if self.boost and self.anchors:
            stems = stems_of(text)
            self.anchors = [anchor for anchor in self.anchors if not anchor.stands_in(stems)]
            boosted = (self._next_of(anchor, history) for anchor in self.anchors)
            changes = {token: self.boost for token in boosted if token is not None}
        if self.bars_repeats:
            tokens, nats = self.spelling.repeats.penalties(history)
            changes |= dict(zip(tokens.tolist(), (-nats).tolist(), strict=True))
        if not since_opening:
            changes |= dict.fromkeys(self.banned, -_BARRED)
        in_first_word = len(text.split()) <= 1 and not (since_opening and text[-1].isspace())
        opening = in_first_word if self.spelling.by_letters else since_opening < _PUMPED_TOKENS
        pumped = self.pump is not None and opening

        def reshape(logs: Array) -> Array:
            logs = logs.copy()
            logs[list(changes)] += list(changes.values())
            return self._pumped(logs) if pumped else logs

        return reshape if changes or pumped else None, pumped

    def _next_of(self, anchor: Anchor, history: Sequence[int]) -> int | None:
        if anchor not in self._spelled:
            self._spelled[anchor] = self.spelling.word(anchor.text)
        tokens = self._spelled[anchor]
        if not self.spelling.by_letters:
            return tokens[0] if tokens else None
        begun = (size for size in range(len(tokens) - 1, 0, -1) if history[-size:] == tokens[:size])
        return next((tokens[size] for size in begun), None)

    def _pumped(self, logs: Array) -> Array:
        assert self.pump
        wanted = self.pump(entropy_of(logs), len(logs))
        pool = np.argpartition(-logs, min(_PUMP_POOL, len(logs)) - 1)[:_PUMP_POOL]
        heated = logs[pool] / temperature_for(logs[pool], wanted, self.backward)
        self.entropy, shaped = entropy_of(heated), np.full(len(logs), -np.inf)
        shaped[pool] = heated
        return shaped


def entropy_of(logs: Array) -> float:
    weights = np.exp(logs - logs.max())
    probs = weights[weights > 0] / weights.sum()
    return float(-(probs * np.log(probs)).sum())


def temperature_for(logs: Array, entropy: float, backward: bool = False) -> float:
    """By bisection. The note's five steps run `backward`, away from the entropy that it wants."""
    low, high = math.log(0.01), math.log(10)
    for _ in range(5 if backward else 20):
        middle = (low + high) / 2
        too_high = entropy_of(logs / math.exp(middle)) > entropy
        low, high = (low, middle) if too_high != backward else (middle, high)
    return math.exp((low + high) / 2)


class Pen:
    """A Node is known to end only once the next token is drawn. That token is held for the next
    Node, so that text which no gate touches takes the very draws of plain generation."""

    def __init__(self, writer: TokenWriter, before: str) -> None:
        self.writer, self.generated = writer, 0
        self._context = len(writer.tokens)
        self._print: Callable[[int], str] = writer.tokenizer.printer(before)
        self._held: tuple[int, str] | None = None
        self._before = before

    @property
    def length(self) -> int:
        return len(self.writer.tokens) - self._context

    def write(self, steering: Steering, capacity: int) -> Node:
        node, since_opening, wordless = Node(self.length), 0, 0
        if self._held and steering.shapes_tokens:
            self.go_back(self.length, self._before)
        while len(node.tokens) < capacity:
            token, piece = self._held or self._draw(steering, node.text, since_opening)
            self._held = token, piece
            node.end_token = token if token in self.writer.stops else None
            inside_word = piece[:1].isalnum() and node.text[-1:].isalnum() and piece < "\u0e00"
            wordless = 0 if not inside_word and any(map(str.isalnum, piece)) else wordless + 1
            if wordless > _MOST_WORDLESS:  # a digest or a key is long too, but does not repeat
                recent = list(map(str, node.tokens[-_MOST_WORDLESS:]))
                node.stuck = repeated_share(recent, Counter()) > REPEATED_SHARE
                break
            if node.end_token is not None or ends_node(node.text, piece):
                break
            self._held = None
            self.writer.push(token)
            self.generated += 1
            node.tokens.append(token)
            node.text += piece
            if not node.opening and piece.strip():
                node.opening = token, piece
            since_opening += bool(node.opening)
        self._before = self._before[-200:] + node.text
        return node

    def sentence(self, capacity: int) -> tuple[str, int]:
        """The text of the next Node, with no gates, and its tokens."""
        node = self.write(Steering(Spelling(self.writer.tokenizer)), capacity)
        return node.text.strip(), len(node.tokens)

    def go_back(self, length: int, before: str, tokens: Iterable[int] = ()) -> None:
        """Rewind to so many tokens, then push `tokens`. `before` is how the text then ends."""
        self.writer.rewind(self.length - length)
        for token in tokens:
            self.writer.push(token)
        self._before, self._held = before, None
        self._print = self.writer.tokenizer.printer(before[-200:])

    def _draw(self, steering: Steering, text: str, since_opening: int) -> tuple[int, str]:
        if steering.shapes_tokens:
            token = self.writer.draw(*steering.for_token(text, since_opening, self.writer.tokens))
        else:
            token = self.writer.draw()
        return token, "" if token in self.writer.stops else self._print(token)
