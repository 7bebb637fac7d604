"""HTTP to an OpenAI-compatible server: its address and key, retries, and a stream's chunks."""

import json
import math
import os
import re
import socket
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import httpx2

from tallylm._base.errors import OptionError, ServerError, require
from tallylm.decoding.remote import PREFIX

Json = dict[str, Any]

KEY, KEY_URL, TIMEOUT = "OPENAI_API_KEY", "OPENAI_BASE_URL", "TALLYLM_API_TIMEOUT"
_OPENAI = "https://api.openai.com/v1"
_CONNECT_SECONDS, _READ_SECONDS = 10.0, 300.0
_PAUSES = (0.5, 2.0, 6.0)  # seconds before each retry
_LONGEST_PAUSE = 30.0  # a server that asks for more is not waited for
_TRANSIENT = (408, 429, 500, 502, 503, 504, 529)
_MOST_BYTES = 8 << 20  # of an answer that is no stream
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Chunk(NamedTuple):
    """A piece of a reply.

    Attributes:
        text: What it adds to the text, which may be nothing.
        other: The rest of a chat's `delta`, such as `tool_calls` or `reasoning_content`.
        logprobs: As the server gave them, if they were asked for.
    """

    text: str
    other: Mapping[str, Any] = {}
    logprobs: Any = None


class Ending(NamedTuple):
    """The last item of a stream. A server need not count its tokens."""

    reason: str
    usage: Json | None


class CutShortError(ServerError):
    """A stream broke off before its end."""


class CancelledError(Exception):
    """The caller no longer wants the reply."""


class Cancellation:
    """Lets any thread stop a reply, also while another waits for the server."""

    def __init__(self) -> None:
        self._asked, self._lock = threading.Event(), threading.Lock()
        self._sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        with self._lock:
            self._asked.set()
            for each in self._sockets:
                with suppress(OSError):  # closing it would not wake its reader
                    each.shutdown(socket.SHUT_RDWR)

    def check(self, after: float = 0) -> None:
        """Raise `CancelledError` if the reply is cancelled now, or within so many seconds."""
        if self._asked.wait(after):
            raise CancelledError

    @contextmanager
    def watching(self, response: httpx2.Response) -> Iterator[None]:
        connection = response.extensions["network_stream"].get_extra_info("socket")
        with self._lock:
            self._sockets.add(connection)
        try:
            self.check()
            yield
        finally:
            with self._lock:
                self._sockets.discard(connection)


class Client:
    """The server of `api:URL` or `api:URL#MODEL`. Threads may share it."""

    def __init__(self, name: str) -> None:
        url = _parsed(name.removeprefix(PREFIX))
        self.model = url.fragment or None
        self._url = url.copy_with(path=url.path.rstrip("/") or "/v1", fragment=None)
        self.name = f"{PREFIX}{self._url}"
        self._key, self._seconds = _key_for(url), _read_seconds()
        is_local = re.fullmatch(r"localhost|127(\.\d+){3}|::1", url.host)
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(self._seconds, connect=min(self._seconds, _CONNECT_SECONDS)),
            # No connection is used twice, so cancelling one reply cannot cut another.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            follow_redirects=False,
            mounts={f"all://{url.netloc.decode()}": None} if is_local else None,  # by no proxy
        )

    def models(self) -> list[Json]:
        """The server's models, each with an `id`."""
        with self._answer("models", None, Cancellation()) as response:
            return [each | {"id": str(each["id"])} for each in json.loads(_body(response))["data"]]

    def stream(
        self, request: Json, cancellation: Cancellation
    ) -> Generator[Chunk | Ending, None, None]:
        """The reply to the body of a chat or a completion request. Closing this hangs up."""
        route = "chat/completions" if "messages" in request else "completions"
        body = request | {"stream": True, "stream_options": {"include_usage": True}}
        reason, usage = None, None
        with self._answer(route, body, cancellation) as response:
            for event in _events(response):
                cancellation.check()
                if event is None:
                    reason = reason or "stop"
                    break
                if event.get("error"):
                    raise self._error(f"failed: {self._quoted(event)}", CutShortError)
                usage = _counts(event.get("usage")) or usage
                for choice in event["choices"] if "choices" in event or not usage else ():
                    reason = choice.get("finish_reason") or reason
                    if (chunk := _chunk(choice)).text or chunk.other:
                        yield chunk
        cancellation.check()
        if not reason:
            raise self._error("broke off its reply", CutShortError)
        yield Ending(str(reason), usage)

    @contextmanager
    def _answer(
        self, route: str, body: Json | None, cancellation: Cancellation
    ) -> Iterator[httpx2.Response]:
        """A successful response. Whatever goes wrong, also in reading it, is a `ServerError`."""
        try:
            response = self._successful(route, body, cancellation)
            with closing(response), cancellation.watching(response):
                try:
                    yield response
                except (httpx2.NetworkError, httpx2.RemoteProtocolError):
                    cancellation.check()
                    raise self._error("broke off its reply", CutShortError) from None
                except _MALFORMED:
                    cancellation.check()
                    raise self._error(f"does not answer /{route} as OpenAI's API does") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise self._error(f"cannot be reached: {self._scrubbed(str(error))}") from None
        except httpx2.TimeoutException:
            problem = f"sent nothing for {self._seconds:g} s; {TIMEOUT} sets that limit"
            raise self._error(problem, status=504) from None
        except httpx2.HTTPError as error:
            raise self._error(f"failed: {self._scrubbed(str(error))}") from None

    def _successful(
        self, route: str, body: Json | None, cancellation: Cancellation
    ) -> httpx2.Response:
        pauses, method = iter(_PAUSES), "GET" if body is None else "POST"
        while True:
            cancellation.check()
            request = self._http.build_request(method, f"{self._url}/{route}", **_sent(body))
            response = self._http.send(request, stream=True)
            if response.is_success:
                return response
            with closing(response):
                said = _body(response).decode(errors="replace")
            status, asked = response.status_code, _seconds_asked(response)
            if body and status in (400, 422) and (plainer := _as_wanted(body, said)):
                body = plainer
            elif status in _TRANSIENT and asked <= _LONGEST_PAUSE and (pause := next(pauses, 0)):
                cancellation.check(after=max(pause, asked))
            else:
                raise self._refusal(response, route, said)

    def _refusal(self, response: httpx2.Response, route: str, said: str) -> ServerError:
        status = response.status_code
        if status in (401, 403):  # the answer may quote a part of the key
            advice = f"set {KEY} to it, and {KEY_URL} to {self._url}"
            detail = f"it refuses the key in {KEY}" if self._key else f"it wants a key; {advice}"
        elif response.has_redirect_location:
            target = self._scrubbed(response.headers["location"].partition("?")[0])
            detail = f"redirects are not followed, so name the new address, {target!r}"
        else:
            with suppress(*_MALFORMED):
                said = json.loads(said)
            detail = self._quoted(said)
        return self._error(f"answered /{route} with {status}: {detail}", status=status)

    def _quoted(self, said: Any) -> str:
        """The message in a server's error."""
        for name in ("error", "message"):
            said = said.get(name, said) if isinstance(said, dict) else said
        return repr(self._scrubbed(str(said)))

    def _scrubbed(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _error(
        self, problem: str, kind: type[ServerError] = ServerError, status: int | None = None
    ) -> ServerError:
        error = kind(f"{self.name} {problem}")
        error.status = status
        return error


def _parsed(address: str) -> httpx2.URL:
    """No message repeats the address, which may hold a key."""
    problem = "api: takes an http or https address, such as api:http://127.0.0.1:8080/v1"
    try:
        url = httpx2.URL(address)
        require(url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536, problem)
    except (httpx2.InvalidURL, UnicodeError):
        raise OptionError(problem) from None
    require(
        not (url.userinfo or url.query),
        f"an api: address may hold no password and no query; a key goes in {KEY}",
    )
    return url


def _key_for(url: httpx2.URL) -> str:
    """The key, if it is for this server: the one that OpenAI's own client would send it to."""
    try:
        home = httpx2.URL(os.environ.get(KEY_URL, "").strip() or _OPENAI)
    except httpx2.InvalidURL:
        raise OptionError(f"{KEY_URL} holds no address") from None
    if (home.scheme, home.netloc) != (url.scheme, url.netloc):
        return ""
    key = os.environ.get(KEY, "").strip()
    require(re.fullmatch("[!-~]*", key), f"{KEY} holds a character that no key has")
    return key


def _read_seconds() -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(TIMEOUT) or _READ_SECONDS)) <= 86_400:
            return seconds
    raise OptionError(f"{TIMEOUT} takes a number of seconds, above 0 and at most 86400")


def _sent(body: Json | None) -> Json:
    """Escaped as ASCII, which also carries half of a surrogate pair."""
    content = {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}}
    return {} if body is None else content


def _as_wanted(body: Json, said: str) -> Json | None:
    """The request without what a strict server has just refused by name, if it can do without."""
    if "stream_options" in body and "stream_options" in said:
        return {name: value for name, value in body.items() if name != "stream_options"}
    if "max_tokens" in body and re.search(r"[Uu]se .?max_completion_tokens", said):
        return {re.sub("^max_tokens$", "max_completion_tokens", n): v for n, v in body.items()}
    return None


def _seconds_asked(response: httpx2.Response) -> float:
    with suppress(ValueError):
        if not math.isnan(seconds := float(response.headers.get("retry-after", 0))):
            return seconds
    return 0.0


def _body(response: httpx2.Response) -> bytes:
    data = bytearray()
    for part in response.iter_bytes():
        data += part
        if len(data) > _MOST_BYTES:
            break
    return bytes(data)


def _events(response: httpx2.Response) -> Iterator[Json | None]:
    """None stands for `[DONE]`. A server that cannot stream gives its whole answer as one event."""
    if "text/event-stream" not in response.headers.get("content-type", ""):
        yield from (dict(json.loads(_body(response))), None)
        return
    for event in httpx2.EventSource(response):
        if data := event.data.strip():
            yield None if data == "[DONE]" else dict(json.loads(data))


def _chunk(choice: Json) -> Chunk:
    delta = choice.get("delta") or choice.get("message") or {}
    text = delta.get("content") or choice.get("text") or ""
    if not isinstance(text, str):
        raise TypeError
    other = {name: x for name, x in delta.items() if x and name not in ("content", "role")}
    return Chunk(text, other, choice.get("logprobs"))


def _counts(usage: Json | None) -> Json | None:
    names = "prompt_tokens", "completion_tokens"
    return {name: int(usage.get(name) or 0) for name in names} if usage else None
