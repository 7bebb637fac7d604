"""One exchange: read a bounded JSON request, and reply with JSON or with a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tallylm.server.errors import ApiError, as_api_error

Json = dict[str, Any]
Events = AsyncGenerator[list[Json], None]
"""Server-sent events. Those of one list are written together."""

_SECONDS_FOR_A_BODY = 30
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: Json) -> Response:
    """NaN and infinities become null."""
    return Response(orjson.dumps(body), media_type="application/json")


@dataclass
class Limits:
    """What all the endpoints of a server share."""

    max_bytes: int
    max_requests: int
    active: int = 0


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app of one POST route. Its handler is cancelled if the client hangs up."""

    schema: type[BaseModel]
    handler: Callable[[Any], Awaitable[Json | Events]]
    limits: Limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.limits.active += 1
        try:
            with suppress(ClientDisconnect):
                request = await self._read(Request(scope, receive))
                await _until_hang_up(self._reply(request, scope, receive, send), receive)
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)
        finally:
            self.limits.active -= 1

    async def _read(self, request: Request) -> BaseModel:
        if self.limits.active > self.limits.max_requests:
            problem = "the server has too many requests; try again"
            raise ApiError(429, problem, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        # A browser sends this type to another site only with that site's leave, unlike a form's.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise ApiError(415, "send the request with `Content-Type: application/json`")
        try:
            return self.schema.model_validate_json(await _body_of(request, self.limits.max_bytes))
        except ValidationError as error:
            raise _first_mistake(error) from None

    async def _reply(self, request: BaseModel, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self.handler(request)
        if isinstance(reply, dict):
            await json_response(reply)(scope, receive, send)
        else:
            async with aclosing(reply):
                await _stream(reply, send)


async def _body_of(request: Request, max_bytes: int) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    check_size(declared, max_bytes)
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body), max_bytes)
    except TimeoutError:
        problem = f"the request did not arrive within {_SECONDS_FOR_A_BODY} seconds"
        raise ApiError(408, problem, headers={"Connection": "close"}) from None
    return body


def check_size(size: int, max_bytes: int, what: str = "the request") -> None:
    if size > max_bytes:
        problem = f"{what} is over the server's limit of {max_bytes:,} bytes (--max-bytes)"
        raise ApiError(413, problem, code="request_too_large")


def _first_mistake(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = ".".join(map(str, first["loc"]))[:100] or None
    problem = first["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {problem}" if param else problem, param)


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """Once the body has been read, the only message left to receive is the client's leaving."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    listening.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if not listening.done():  # so it is the server that is stopping
            raise
    finally:
        listening.cancel()


async def _stream(events: Events, send: Send) -> None:
    """The status waits for the first events, so that an early failure gets its own."""

    async def write(bodies: list[Json], ending: bytes = b"", more: bool = True) -> None:
        data = b"".join(b"data: %b\n\n" % orjson.dumps(body) for body in bodies) + ending
        await send({"type": "http.response.body", "body": data, "more_body": more})

    first: list[Json] = await anext(events, [])
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await write(first)
        async for bodies in events:
            await write(bodies)
    except Exception as error:
        await write([as_api_error(error).body()], more=False)
    else:
        await write([], b"data: [DONE]\n\n", more=False)
