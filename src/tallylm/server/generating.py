"""OpenAI's routes for a local model, and those by which clients borrow its tokenizer."""

from collections.abc import Generator
from typing import Any

from tallylm._base.options import options_of
from tallylm.api.model import Model
from tallylm.api.options.serving import AppOptions
from tallylm.decoding import Sampling
from tallylm.decoding.regulators.settings import Regulation
from tallylm.server.choices import Choice, Plan
from tallylm.server.endpoint import Events, Json, check_size
from tallylm.server.errors import ApiError, check
from tallylm.server.prompts import Prompt, chat_prompt, detokenize, prompt_of, scored, tokenize
from tallylm.server.replies import Piece, Reply, logprobs_of
from tallylm.server.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from tallylm.server.workers import Workers

_COMPLETION_LENGTH = 16  # OpenAI's default
_CHAT_LENGTH, _ENDLESS_CHAT_LENGTH = 2048, 200  # the second for a model that never ends its text
_TURN_SECONDS = 0.005

# Fields that a client relies on, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
}


class GeneratingRoutes:
    def __init__(
        self, model: Model, model_id: str, regulation: Regulation | None, options: AppOptions
    ) -> None:
        self._model, self._core = model, model._core(None, False)  # as `generate` runs it
        self._model_id, self._regulation, self._options = model_id, regulation, options
        self._workers = Workers()
        self._workers.wait_for(self._warm_up)

    def _warm_up(self) -> None:
        """Load the kernels and the regulators' models, so that any failure comes at the start."""
        plan = self._plan(CompletionRequest(), [prompt_of(self._core, "The")], 2, None)
        list(self._pieces(plan, False))

    async def completion(self, request: CompletionRequest) -> Json | Events:
        def plan() -> Plan:
            request.check_choices(len(request.prompt))
            prompts = [prompt_of(self._core, prompt) for prompt in request.prompt]
            echoed = request.echo * request.n * sum(len(prompt.text) for prompt in prompts)
            check_size(echoed, self._options.max_bytes, "the text to echo")
            length = _COMPLETION_LENGTH if request.max_tokens is None else request.max_tokens
            return self._plan(request, prompts, length, request.logprobs)

        return await self._reply(await self._workers.call(plan), request.echo)

    async def chat(self, request: ChatRequest) -> Json | Events:
        def plan() -> Plan:
            prompt = chat_prompt(self._core, request.messages)
            usual = _CHAT_LENGTH if self._core.stop_tokens else _ENDLESS_CHAT_LENGTH
            room = max(1, self._options.max_tokens // request.n - len(prompt.tokens))
            lengths = request.max_completion_tokens, request.max_tokens, min(usual, room)
            length = next(each for each in lengths if each is not None)
            top = request.top_logprobs if request.logprobs else None
            return self._plan(request, [prompt], length, top)

        return await self._reply(await self._workers.call(plan), False)

    async def tokenize(self, request: TokenizeRequest) -> Json:
        tokens = await self._workers.call(tokenize, self._core, request.prompt)
        return {"tokens": tokens, "count": len(tokens)}

    async def detokenize(self, request: DetokenizeRequest) -> Json:
        self._check_tokens(len(request.tokens), "tokens")
        return {"prompt": await self._workers.call(detokenize, self._core, request.tokens)}

    def _plan(
        self, request: GenerationRequest, prompts: list[Prompt], length: int, top: int | None
    ) -> Plan:
        extra, size = request.model_extra or {}, len(self._core.tokenizer)
        for name, neutral in _UNSUPPORTED.items():
            check(extra.get(name, neutral[0]) in neutral, f"this model has no {name}", name)
        problem = f"a token is outside the vocabulary of {size:,}"
        check(max(request.logit_bias, default=0) < size, problem, "logit_bias")
        tokens = request.n * sum(len(prompt.tokens) + length for prompt in prompts)
        self._check_tokens(tokens, "max_tokens")
        sampling = {name: extra[name] for name in options_of(Sampling) if name in extra}
        sampling.setdefault("temperature", 1.0)  # OpenAI's default
        for name, value in sampling.items():
            check(not isinstance(value, int) or abs(value) < 2**63, f"{name} is too large", name)
        if sampling.get("top_k") in (0, -1):  # how other servers' clients turn it off
            del sampling["top_k"]
        settings = request.regulation(self._regulation)
        return Plan(
            request,
            prompts,
            length,
            Sampling(**sampling),
            settings if top is None else None,  # a rollback would leave scores of dropped tokens
            top,
            isinstance(request, ChatRequest),
        )

    def _check_tokens(self, count: int, param: str) -> None:
        if count > (limit := self._options.max_tokens):
            problem = f"the request comes to more than the limit of {limit:,} tokens (--max-tokens)"
            raise ApiError(400, problem, param, "context_length_exceeded")

    async def _reply(self, plan: Plan, echo: bool) -> Json | Events:
        # A sentence takes long to regulate, and the last must not wait for the next.
        turn = 0 if plan.regulation else _TURN_SECONDS
        pieces = self._workers.steps(self._checked(self._pieces(plan, echo)), turn)
        return await Reply(plan.request, self._model_id, plan.is_chat).of(pieces)

    def _pieces(self, plan: Plan, echo: bool) -> Generator[Piece, None, None]:
        n = plan.request.n
        for number, prompt in enumerate(plan.prompts):
            yield Piece(number * n, usage={"prompt_tokens": len(prompt.tokens)})
            logprobs = None
            if echo and plan.top is not None:
                logprobs = logprobs_of(scored(self._core, prompt, plan.top), False)
            for index in range(number * n, (number + 1) * n):
                if echo:
                    yield Piece(index, prompt.text, logprobs)
                yield from Choice(self._core, plan, index).pieces()

    def _checked(self, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        for piece in pieces:
            self._model.check_files()
            yield piece
