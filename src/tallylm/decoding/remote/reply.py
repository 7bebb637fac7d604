"""A reply from a server, as its caller reads it: regulated or not."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from tallylm._base import progress
from tallylm.decoding.regulators.nodes import Pen
from tallylm.decoding.regulators.regulator import Regulator
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.setup import bridge_from, regulator_for
from tallylm.decoding.regulators.trace import Record
from tallylm.decoding.remote.client import Cancellation, CancelledError, Chunk, Json
from tallylm.decoding.remote.turn import Turn, tokens_in
from tallylm.decoding.remote.writer import RemoteWriter

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")  # the fields that a trace records
_BINDING = ("tool_calls", "content_filter")  # finish reasons that a retry must not undo


class Usage(NamedTuple):
    """Tokens, by the server's count where it gave one, and else by the pieces that it sent.

    Attributes:
        prompt_tokens: Those of the prompt, once; 0 if the server never said.
        completion_tokens: Those of the reply.
        generated_tokens: Those of the reply, and of all that the regulators dropped.
        requests: How many requests the reply took.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    generated_tokens: int = 0
    requests: int = 0


class Reply:
    """An iterator of `Chunk`s, for one thread. Reading starts it, and may raise `ServerError`.

    Attributes:
        model: The name under which the server was asked.
        finish_reason: Once it has ended: stop, length, cancelled, or another of the server's.
        usage: Once it has ended, its tokens.
        trace: The regulators' records so far, if they run.
    """

    def __init__(
        self,
        name: str,
        turn: Turn,
        cancellation: Cancellation,
        settings: Regulation | None,
        anchors: Sequence[str],
    ) -> None:
        self.model: str = turn.request["model"]
        self.finish_reason: str | None = None
        self.usage = Usage()
        self.trace: list[Record] = []
        self._turn, self._cancellation = turn, cancellation
        if settings and turn.is_free_text:
            writer = RemoteWriter(turn)
            regulator = _regulator(name, turn, writer, settings, anchors)
            self.trace, chunks = regulator.trace.records, self._regulated(regulator, writer)
        else:
            if settings:
                progress.notice("This request constrains its reply, so the regulators are off.")
            chunks = self._plain()
        self._chunks = self._until_cancelled(chunks)

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def cancel(self) -> None:
        """Hang up on the server, so that it stops writing. Any thread may call this at any time."""
        self._cancellation.cancel()

    def close(self) -> None:
        """As `cancel`, and free the connection now. Only the reading thread may call this."""
        self.cancel()
        self._chunks.close()

    def _until_cancelled(
        self, chunks: Generator[Chunk, None, None]
    ) -> Generator[Chunk, None, None]:
        with closing(chunks), suppress(CancelledError):
            for chunk in chunks:
                self._cancellation.check()
                yield chunk
        self.finish_reason = self.finish_reason or "cancelled"

    def _plain(self) -> Generator[Chunk, None, None]:
        tokens = 0
        with closing(self._turn.stream()) as items:
            for item in items:
                if isinstance(item, Chunk):
                    tokens += len(tokens_in(item))
                    yield item
                else:
                    counts = item.usage or {"prompt_tokens": 0, "completion_tokens": tokens}
                    tokens, requests = counts["completion_tokens"], self._turn.requests
                    self.usage = Usage(counts["prompt_tokens"], tokens, tokens, requests)
                    self.finish_reason = item.reason

    def _regulated(
        self, regulator: Regulator, writer: RemoteWriter
    ) -> Generator[Chunk, None, None]:
        turn = self._turn
        with closing(writer):
            yield from writer.before_text()
            with closing(regulator.texts(turn.limit)) as texts:
                yield from map(Chunk, texts)
            yield from writer.after_text()
            writer.finish()
        footer = self.trace[-1]
        kept, dropped = footer["tokens_kept"], footer["tokens_generated"] - footer["tokens_kept"]
        counts = writer.usage or {"prompt_tokens": 0, "completion_tokens": kept}
        kept = counts["completion_tokens"] if turn.requests == 1 and not dropped else kept
        self.usage = Usage(counts["prompt_tokens"], kept, kept + dropped, turn.requests)
        footer["requests"] = turn.requests
        if "wri" in footer["gates"] and (found := turn.found_abilities) and not found.logprobs:
            footer["gates"]["wri"] = "not applicable"
        if regulator.end_token is not None:
            self.finish_reason = writer.pieces.texts[regulator.end_token]
        else:
            self.finish_reason = "length" if footer["stop"] in ("length", "budget") else "stop"


def _regulator(
    name: str, turn: Turn, writer: RemoteWriter, settings: Regulation, anchors: Sequence[str]
) -> Regulator:
    request = turn.request
    prompt, earlier = asked_in(request["messages"]) if turn.is_chat else (request["prompt"], [])
    sampling = {field: request[field] for field in _SAMPLING if field in request}
    facts = {"model": name, "seed": request.get("seed"), "length": turn.limit, "sampling": sampling}
    regulator = regulator_for(None, writer, prompt, turn.is_chat, settings, anchors, facts, earlier)
    regulator.binding_stops = [writer.pieces.number(x, is_ending=True) for x in _BINDING]
    if turn.is_chat:
        regulator.bridge = partial(bridge_from, partial(_aside, turn), prompt)
    return regulator


def _aside(turn: Turn, prompt: str, capacity: int) -> tuple[str, int]:
    """The first sentence of the same model's answer to another prompt, and its tokens."""
    messages = [{"role": "user", "content": prompt}]
    other = turn.another({"messages": messages, "temperature": 0, "max_tokens": capacity})
    with closing(RemoteWriter(other)) as writer:
        sentence = Pen(writer, "").sentence(capacity)
    turn.requests += other.requests
    return sentence


def asked_in(messages: Sequence[Json]) -> tuple[str, list[str]]:
    """The user's last message, and the others near it, which a reply may also be about."""
    texts = [_text_in(message.get("content")) for message in messages]
    users = [at for at, message in enumerate(messages) if message.get("role") == "user"]
    last = users[-1] if users else len(messages) - 1
    near = {0, *range(max(0, last - 2), len(messages))} - {last}
    return texts[last], [texts[at] for at in sorted(near)[-8:] if texts[at].strip()]


def _text_in(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_text_in(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
