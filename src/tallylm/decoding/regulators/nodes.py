"""Writing one Node: tokens up to the end of a sentence."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tallylm.decoding.generation import Reshape
from tallylm.decoding.regulators.steering import Steering
from tallylm.decoding.regulators.words import REPEATED_SHARE, ends_node, repeated_share
from tallylm.text.tokenizers import Tokenizer

_MOST_WORDLESS = 48  # tokens in a row that start no word


class Writer(Protocol):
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
    def last(self) -> bool:
        return self.end_token is not None

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Pen:
    """A Node is known to end only once the next token is drawn. That token is held for the next
    Node, so that text which no gate touches takes the very draws of plain generation."""

    def __init__(self, writer: Writer, before: str) -> None:
        self.writer, self.generated = writer, 0
        self._context = len(writer.tokens)
        self._print: Callable[[int], str] = writer.tokenizer.printer(before)
        self._held: tuple[int, str] | None = None
        self._before = before

    @property
    def length(self) -> int:
        return len(self.writer.tokens) - self._context

    def write(self, steering: Steering, room: int) -> Node:
        node, since_opening, wordless = Node(self.length), 0, 0
        if self._held and steering.shapes_tokens:
            self.go_back(self.length, self._before)
        while len(node.tokens) < room:
            token, piece = self._held or self._draw(steering, node.text, since_opening)
            self._held = token, piece
            node.end_token = token if token in self.writer.stops else None
            inside_word = piece[:1].isalnum() and node.text[-1:].isalnum() and piece < "\u0e00"
            wordless = 0 if not inside_word and any(map(str.isalnum, piece)) else wordless + 1
            if wordless > _MOST_WORDLESS:  # a digest or a key is long too, but does not repeat
                recent = list(map(str, node.tokens[-_MOST_WORDLESS:]))
                node.stuck = repeated_share(recent, Counter()) > REPEATED_SHARE
                break
            if node.last or ends_node(node.text, piece):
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

    def go_back(self, length: int, before: str, tokens: Iterable[int] = ()) -> None:
        """Rewind to so many tokens, then push `tokens`. `before` is how the text then ends."""
        self.writer.rewind(self.length - length)
        for token in tokens:
            self.writer.push(token)
        self._before, self._held = before, None
        self._print = self.writer.tokenizer.printer(before[-200:])

    def _draw(self, steering: Steering, text: str, since_opening: int) -> tuple[int, str]:
        shape = steering.shapes_tokens and steering.for_token(
            text, since_opening, self.writer.tokens
        )
        token = self.writer.draw(*shape) if shape else self.writer.draw()
        return token, "" if token in self.writer.stops else self._print(token)
