"""OpenAI's routes for a model on another server.

Only a request's body goes upstream, and only a reply's content comes back. No header crosses, so
neither side's key can reach the other.
"""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager

from tallylm._base.errors import ServerError
from tallylm.api.options.serving import AppOptions
from tallylm.api.remote import RemoteModel
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.remote.reply import Reply as Upstream
from tallylm.server.endpoint import Events, Json
from tallylm.server.errors import ApiError
from tallylm.server.replies import Piece, Pieces, Reply
from tallylm.server.schemas import ProxiedChatRequest, ProxiedCompletionRequest, ReplyRequest
from tallylm.server.workers import Workers

_logger = logging.getLogger("tallylm.server")
_CLIENTS_FAULTS = (400, 404, 413, 422)
_STATUSES = {408: 504, 429: 429, 503: 503, 504: 504, 529: 503}  # any other is 502


class ProxyRoutes:
    def __init__(
        self, remote: RemoteModel, regulation: Regulation | None, options: AppOptions
    ) -> None:
        self._remote, self._regulation, self._alias = remote, regulation, options.alias
        self._workers = Workers(options.max_requests)  # they mostly wait
        if regulation:  # a reply that is not read loads the regulators' models, and sends nothing
            request = {"model": "any", "prompt": "The"}
            self._workers.wait_for(lambda: remote.reply(request, regulation).close())

    async def model_ids(self) -> list[str]:
        if self._alias:
            return [self._alias]
        with self._mapping_errors():
            return [each["id"] for each in await self._workers.call(self._remote.models)]

    async def completion(self, request: ProxiedCompletionRequest) -> Json | Events:
        return await self._reply(request, [{"prompt": prompt} for prompt in request.prompt])

    async def chat(self, request: ProxiedChatRequest) -> Json | Events:
        return await self._reply(request, [{"messages": request.messages}])

    async def _reply(self, request: ReplyRequest, inputs: list[Json]) -> Json | Events:
        request.check_choices(len(inputs))
        fields = dict(request.model_extra or {}) | ({"model": None} if self._alias else {})
        settings = request.regulation(self._regulation)

        def ask(choice: int) -> Upstream:
            body = fields | inputs[choice // request.n] | {"seed": request.seed_of(choice)}
            return self._remote.reply(body, settings or False)

        with self._mapping_errors():
            first = await self._workers.call(ask, 0)
        reply = Reply(request, self._alias or first.model, isinstance(request, ProxiedChatRequest))
        return await reply.of(self._pieces(first, ask, len(inputs), request.n))

    async def _pieces(
        self, upstream: Upstream, ask: Callable[[int], Upstream], prompts: int, n: int
    ) -> Pieces:
        for choice in range(prompts * n):
            with self._mapping_errors():
                upstream = await self._workers.call(ask, choice) if choice else upstream
                steps = self._workers.steps(_pieces_of(upstream, choice, choice % n == 0), 0)
                try:
                    async with aclosing(steps):
                        async for pieces in steps:
                            yield pieces
                finally:
                    upstream.cancel()  # wakes a thread that is waiting for it

    @contextmanager
    def _mapping_errors(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            message = error.in_keywords().removeprefix(self._remote.name.partition("#")[0])
            raise _for_the_client(error.status, f"the upstream server{message}") from None


def _pieces_of(
    upstream: Upstream, choice: int, counts_prompt: bool
) -> Generator[Piece, None, None]:
    with closing(upstream):
        for chunk in upstream:
            yield Piece(choice, chunk.text, chunk.logprobs, other=chunk.other)
    usage = upstream.usage._asdict()
    usage["prompt_tokens"] *= counts_prompt
    yield Piece(choice, finish_reason=upstream.finish_reason, usage=usage)


def _for_the_client(status: int | None, message: str) -> ApiError:
    """What the upstream server said may quote the request, so it is not logged."""
    if status in _CLIENTS_FAULTS:
        return ApiError(status or 400, message, code="upstream_error")
    if status in (401, 403):  # which is not the client's key
        message = "the upstream server wants another key in the proxy's OPENAI_API_KEY"
    _logger.warning("The upstream server failed%s.", f" with status {status}" if status else "")
    return ApiError(_STATUSES.get(status or 0, 502), message, code="upstream_error")
