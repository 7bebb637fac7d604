"""The MODEL `api:URL`: a model on an OpenAI-compatible server, which can only generate."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from tallylm._base.errors import require
from tallylm._base.options import method_takes
from tallylm.api.generation import ended, listed, regulation_for, reported
from tallylm.api.options.generating import GenerateOptions
from tallylm.decoding.regulators.settings import Regulate, regulation_of
from tallylm.decoding.remote.client import Cancellation, Client
from tallylm.decoding.remote.reply import Reply
from tallylm.decoding.remote.turn import Abilities, Turn


class RemoteModel:
    """What `load` gives for `api:URL`, or for `api:URL#NAME` where the server has several models.

    Making one sends nothing. Threads may share it.

    Examples:
        >>> remote = tallylm.load("api:http://127.0.0.1:8080/v1")
        >>> remote.name
        'api:http://127.0.0.1:8080/v1'
        >>> remote.generate("Why is the sea salty?", regulate=True)  # doctest: +SKIP
    """

    kind = "api"

    def __init__(self, name: str) -> None:
        self._client = Client(name)
        self._abilities: dict[Any, Abilities] = {}
        self.name = self._client.name + (f"#{self._client.model}" if self._client.model else "")

    def models(self) -> list[dict[str, Any]]:
        """The entries of the server's `/models`, or that of `#NAME` alone."""
        if named := self._client.model:
            return [{"id": named, "object": "model", "created": 0, "owned_by": "unknown"}]
        return self._client.models()

    def info(self) -> dict[str, Any]:
        """The address, and the names of the models there."""
        return {"kind": self.kind, "name": self.name, "models": [m["id"] for m in self.models()]}

    def reply(
        self,
        request: Mapping[str, Any],
        regulate: Regulate = False,
        anchors: str | Sequence[str] = (),
    ) -> Reply:
        """Answer a request in OpenAI's form, as a stream of chunks.

        Args:
            request: The body of a chat request, with `messages`, or of a completion request, with
                `prompt`. Every field goes to the server as it is, except that the reply is always
                streamed, `n` must be 1, and `#NAME` overrides `model`.
            regulate: Watch for loops and drift. A request with a grammar, a `response_format`, a
                forced tool or `logprobs` is answered without the regulators.
            anchors: Terms that regulated text must hold to.

        Examples:
            >>> request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
            >>> reply = remote.reply(request, regulate=True)  # doctest: +SKIP
            >>> "".join(chunk.text for chunk in reply), reply.finish_reason  # doctest: +SKIP
        """
        body = {name: value for name, value in request.items() if value is not None}
        _check(body)
        body["model"] = self._client.model or str(body.get("model") or self._only_model)
        cancellation = Cancellation()
        turn = Turn(self._client, body, self._abilities, cancellation)
        return Reply(self.name, turn, cancellation, regulation_of(regulate), listed(anchors))

    @method_takes(GenerateOptions)
    def generate(self, prompt: str = GenerateOptions.prompt, **keywords: Any) -> str:
        """Write the reply to the prompt, or with `chat=False` the text that follows it."""
        return "".join(self._pieces(GenerateOptions(prompt=prompt, **keywords)))

    @method_takes(GenerateOptions)
    def stream(self, prompt: str = GenerateOptions.prompt, **keywords: Any) -> Iterator[str]:
        """`generate`, a piece at a time."""
        return self._pieces(GenerateOptions(prompt=prompt, **keywords))

    def _pieces(self, options: GenerateOptions) -> Iterator[str]:
        require(options.recency is None, "--recency does not apply to an api: model")
        settings = regulation_for(options)
        if not options.length:  # servers refuse that, or take it for no limit
            return iter(())
        reply = self.reply(_request_for(options), settings or False, options.anchors)

        def texts() -> Generator[str, None, None]:
            with closing(reply):
                yield from (chunk.text for chunk in reply if chunk.text)

        return ended(reported(texts(), reply.trace, options) if settings else texts(), options)

    @cached_property
    def _only_model(self) -> str:
        names = [str(each["id"]) for each in self.models()]
        shown = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
        require(names, f"{self.name} lists no model; name one, as in {self.name}#NAME")
        require(len(names) == 1, f"name a model, as in {self.name}#NAME; there are {shown}")
        return names[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles as its name, and each process reads the key from its own environment."""
        return RemoteModel, (self.name,)

    def __repr__(self) -> str:
        return f"<tallylm.RemoteModel {self.name}>"


def _check(request: Mapping[str, Any]) -> None:
    """What the client itself relies on. The server judges the rest."""
    require(("messages" in request) != ("prompt" in request), "give either messages or a prompt")
    messages, prompt = request.get("messages", [{}]), request.get("prompt", "")
    are_messages = isinstance(messages, list) and all(isinstance(m, dict) for m in messages)
    require(are_messages and messages, "messages takes a list of one or more objects")
    is_one = not isinstance(prompt, list) or len(prompt) == 1 or all(type(x) is int for x in prompt)
    require(is_one and request.get("n", 1) == 1, "an api: model gives one reply to a request")


def _request_for(options: GenerateOptions) -> dict[str, Any]:
    """Fields beyond OpenAI's are sent only if they are asked for, under llama.cpp's names."""
    prompt, system = options.prompt, options.system
    request: dict[str, Any] = {"max_tokens": int(options.length), "top_p": float(options.top_p)}
    if options.chat is False:
        request["prompt"] = f"{system}\n\n{prompt}" if system else prompt
    else:
        lead = [{"role": "system", "content": system}] if system else []
        request["messages"] = [*lead, {"role": "user", "content": prompt}]
    request["temperature"] = float(options.temperature)
    request["seed"] = None if options.seed is None else int(options.seed)
    request["top_k"] = options.top_k and int(options.top_k)
    request["min_p"] = float(options.min_p) or None
    if options.dry:
        request |= {"dry_multiplier": float(options.dry), "dry_base": float(options.dry_base)}
        request["dry_allowed_length"] = int(options.dry_allowed)
    return request
