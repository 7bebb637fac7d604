"""The options of `serve`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from tallylm._base.errors import require
from tallylm._base.options import Options, Range
from tallylm.api.options.common import FileName
from tallylm.decoding.regulators.settings import Regulate

if TYPE_CHECKING:
    from tallylm.api.classifier import Classifier
    from tallylm.api.model import Model

_HOST_NAME = re.compile(r"[\w.-]+", re.ASCII)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AppOptions(Options):
    """The options of `server.create_app`.

    Attributes:
        model: A model or a classifier, or anything that `load` opens.
        alias: What replies call the model. By default, its file's name.
        regulate: Watch all generated text for loops and drift, and rewind past them.
        allow_host: A name by which clients may reach the server, besides localhost.
        cors: Let the web pages of this origin call the server, as in http://localhost:3000.
        max_bytes: The largest request.
        max_tokens: The most tokens in a request for completions: its prompts and all that it asks
            for.
        max_requests: The most requests at a time. Any more are told to try again.
    """

    model: "Model | Classifier | FileName" = field(kw_only=False)
    alias: str | None = None
    regulate: Regulate = False
    allow_host: str | Sequence[str] = ()
    cors: str | Sequence[str] = ()
    max_bytes: Annotated[int, Range(1)] = 1_048_576
    max_tokens: Annotated[int, Range(1)] = 65_536
    max_requests: Annotated[int, Range(1)] = 256

    def check(self) -> None:
        for name in self.host_names:
            problem = f"--allow-host takes a name with no scheme or port, not {name!r}"
            require(_HOST_NAME.fullmatch(name), problem)
        for origin in self.origins:
            problem = f"--cors takes an origin such as http://localhost:3000, not {origin!r}"
            require(_ORIGIN.fullmatch(origin), problem)

    @property
    def host_names(self) -> list[str]:
        return _lower_case(self.allow_host)

    @property
    def origins(self) -> list[str]:
        return [origin.removesuffix("/") for origin in _lower_case(self.cors)]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ServeOptions(AppOptions):
    """The options of `serve`.

    Attributes:
        port: The port to listen on, or 0 for any free one.
        host: The address to listen on. One that other machines can reach needs a key in
            $TALLYLM_SERVER_KEY.
    """

    port: Annotated[int, Range(0, 65_535)] = 8000
    host: str = "127.0.0.1"


def _lower_case(names: str | Sequence[str]) -> list[str]:
    return [name.lower() for name in ([names] if isinstance(names, str) else names)]
