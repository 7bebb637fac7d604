"""OpenAI's shapes for completions and chats, whole or streamed."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from tallylm.server.endpoint import Events, Json
from tallylm.server.schemas import ReplyRequest

_SAID_ONCE = ("id", "type")  # of a call of a tool; some servers repeat them in each delta


class Token(NamedTuple):
    """A token with its log probability, and the likeliest ones in its place, best first."""

    text: str
    offset: int  # characters, from the start of the prompt
    log_prob: float | None
    alternatives: Sequence[tuple[str, float]] = ()


class Piece(NamedTuple):
    """The next part of a choice. Choices come one after another."""

    choice: int
    text: str = ""
    logprobs: Json | None = None
    finish_reason: str | None = None
    usage: Mapping[str, int] = {}
    """What it adds to each count of tokens."""
    other: Mapping[str, Any] = {}
    """The rest of a chat's delta, such as calls of tools."""


Pieces = AsyncGenerator[list[Piece], None]


def logprobs_of(tokens: Sequence[Token], is_chat: bool) -> Json:
    if is_chat:
        return {"content": list(map(_chat_entry, tokens))}
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.log_prob for token in tokens],
        "top_logprobs": list(map(_top_by_text, tokens)),
        "text_offset": [token.offset for token in tokens],
    }


def _chat_entry(token: Token) -> Json:
    def entry(text: str, log_prob: float | None) -> Json:
        return {"token": text, "logprob": log_prob, "bytes": list(text.encode())}

    top = [entry(*other) for other in token.alternatives]
    return entry(token.text, token.log_prob) | {"top_logprobs": top}


def _top_by_text(token: Token) -> dict[str, float] | None:
    """The alternatives and the token itself. Of tokens that are spelled alike, the best stands."""
    if token.log_prob is None:
        return None
    top: dict[str, float] = {}
    for text, log_prob in (*token.alternatives, (token.text, token.log_prob)):
        top.setdefault(text, log_prob)
    return top


class Reply:
    """The reply to one request for a completion or a chat."""

    def __init__(self, request: ReplyRequest, model_id: str, is_chat: bool) -> None:
        self._request, self._is_chat = request, is_chat
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_id,
        }
        self._usage = Counter(prompt_tokens=0, completion_tokens=0)
        self._last_begun = -1

    async def of(self, pieces: Pieces) -> Json | Events:
        if self._request.stream:
            return self._events(pieces)
        whole: dict[int, Json] = {}
        async with aclosing(pieces):
            async for some in pieces:
                self._gather(some, whole)
        return self._head | {"choices": list(map(self._choice, whole.values()))} | self._totals()

    async def _events(self, pieces: Pieces) -> Events:
        async with aclosing(pieces):
            async for some in pieces:
                news: dict[int, Json] = {}
                self._gather(some, news)
                if news:
                    yield [self._head | {"choices": [self._choice(new)]} for new in news.values()]
        if self._request.stream_options.include_usage:
            yield [self._head | {"choices": []} | self._totals()]

    def _gather(self, pieces: Sequence[Piece], choices: dict[int, Json]) -> None:
        for piece in pieces:
            self._usage.update(piece.usage)
            if piece.text or piece.logprobs or piece.other or piece.finish_reason:
                _merge(choices.setdefault(piece.choice, {}), piece._asdict())

    def _choice(self, gathered: Json) -> Json:
        index, text = gathered["choice"], gathered["text"]
        content: Json = {"text": text}
        if self._is_chat:
            # Clients join the strings of deltas, so only a choice's first may name the role.
            role = {"role": "assistant"} if index > self._last_begun else {}
            message = role | {"content": text} | gathered["other"]
            content = {"delta" if self._request.stream else "message": message}
        self._last_begun = index
        ending = {name: gathered.get(name) for name in ("logprobs", "finish_reason")}
        return {"index": index} | content | ending

    def _totals(self) -> Json:
        total = self._usage["prompt_tokens"] + self._usage["completion_tokens"]
        return {"usage": {**self._usage, "total_tokens": total}}


def _merge(whole: Json, delta: Mapping[str, Any]) -> None:
    """Add a delta as clients do: strings and lists grow, and a call's parts are joined."""
    for name, new in delta.items():
        old = whole.get(name)
        if isinstance(new, Mapping):
            whole[name] = old = old if isinstance(old, dict) else {}
            _merge(old, new)
        elif isinstance(new, list):
            whole[name] = old = old if isinstance(old, list) else []
            (_merge_calls if name == "tool_calls" else list.extend)(old, new)
        elif isinstance(new, str) and isinstance(old, str):
            whole[name] = (old or new) if name in _SAID_ONCE else old + new
        elif new is not None:
            whole[name] = new


def _merge_calls(calls: list[Json], deltas: list[Json]) -> None:
    for delta in deltas:
        index = delta.get("index")
        same = [call for call in calls if index is not None and call.get("index") == index]
        if not same:
            calls.append({})
        _merge((same or calls)[-1], delta)
