"""What each request may hold. Ranges that the library checks are left to it."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from tallylm.decoding.regulators.settings import Regulation
from tallylm.server.errors import check

T = TypeVar("T")

MOST_TEXTS = 2048
"""In one request, and also the most choices in one reply."""
_MOST_ALTERNATIVES = 20


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _prompts(value: Any) -> list[str | list[int]]:
    def are_ids(each: Any) -> bool:
        return isinstance(each, list) and all(type(token) is int for token in each)

    prompts = [value] if isinstance(value, str) or are_ids(value) else value
    is_list = isinstance(prompts, list) and value != []
    if not (is_list and all(isinstance(each, str) or are_ids(each) for each in prompts)):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return list(prompts)


def _text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("this model reads text alone")
    return "\n".join(map(str, texts))


OneOrMore = Annotated[
    list[T], Field(max_length=MOST_TEXTS, fail_fast=True), BeforeValidator(_as_list)
]
Alternatives = Annotated[int, Field(ge=0, le=_MOST_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Prompts = Annotated[list[str | list[int]], PlainValidator(_prompts)]
TokenKey = Annotated[int, Field(strict=False, ge=0)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Count = Annotated[int, Field(ge=0)]


class _Request(BaseModel):
    """Clients of OpenAI send many fields that mean nothing here, so unknown ones are let be."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("a JSON object is wanted")
        return {name: value for name, value in fields.items() if value is not None}


class _ClosedRequest(_Request):
    """On our own routes an unknown field is a misspelling, which would change the result."""

    model_config = ConfigDict(extra="forbid")

    model: str = ""


class ScoreRequest(_ClosedRequest):
    texts: OneOrMore[str]
    context: OneOrMore[str] | None = None
    end: bool = True


class ClassifyRequest(_ClosedRequest):
    texts: OneOrMore[str]
    top: Annotated[int, Field(ge=1, le=100)] | None = None
    among: OneOrMore[str | int | float | bool] | None = None


class CompleteRequest(_ClosedRequest):
    prompt: str
    k: Annotated[int, Field(ge=1, le=100)] | None = None


class TokenizeRequest(_Request):
    prompt: str


class DetokenizeRequest(_Request):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class StreamOptions(_Request):
    include_usage: bool = False


class ReplyRequest(_Request):
    """What the server itself reads of a completion or a chat, wherever the model is."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: int | None = None
    regulate: bool | None = None

    def seed_of(self, choice: int) -> int | None:
        """The first choice of each prompt has the request's seed."""
        is_random = self.seed is None or self.seed == -1  # as llama.cpp's clients spell it
        return None if is_random else (self.seed or 0) + choice % self.n

    def check_choices(self, prompts: int) -> None:
        problem = f"a request may have at most {MOST_TEXTS:,} choices"
        check(prompts * self.n <= MOST_TEXTS, problem, "prompt")

    def regulation(self, of_server: Regulation | None) -> Regulation | None:
        """A request may turn the regulators off, but not on, as that may load other models."""
        check(of_server or not self.regulate, "the server runs without --regulate", "regulate")
        return None if self.regulate is False else of_server


class ProxiedCompletionRequest(ReplyRequest):
    prompt: Prompts = [""]


class ProxiedChatRequest(ReplyRequest):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]


class GenerationRequest(ReplyRequest):
    """For a local model. The fields of `Sampling` are among the extra ones."""

    max_tokens: Count | None = None
    stop: Annotated[OneOrMore[Annotated[str, Field(max_length=256)]], Field(max_length=64)] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenKey, Bias], Field(max_length=MOST_TEXTS)] = {}


class CompletionRequest(GenerationRequest):
    prompt: Prompts = [""]
    echo: bool = False
    logprobs: Alternatives | None = None


class Message(_Request):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text_of_parts)] = ""


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
