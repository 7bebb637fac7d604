"""A model on a port, with OpenAI's API and routes for `score`, `classify` and `complete`.

`app` lists the routes. A request passes `access`, and `endpoint` reads it as one of `schemas`.
`scoring`, `generating` or `proxy` answers it, with the model on one of `workers`' threads.
"""

from contextlib import AbstractContextManager
from typing import Any

from tallylm._base.errors import needing_extra
from tallylm._base.options import takes
from tallylm.api.options.serving import AppOptions, ServeOptions

__all__ = ["create_app", "serve", "serving"]


@takes(ServeOptions)
def serve(model: Any, **keywords: Any) -> None:
    """Answer HTTP requests with a model, until the process is interrupted.

    Examples:
        >>> tallylm.serve("notes.tally", port=8000)  # doctest: +SKIP
    """
    options = ServeOptions(model=model, **keywords)
    with needing_extra("server", "serve"):
        from tallylm.server.running import run
    run(options)


@takes(ServeOptions)
def serving(model: Any, **keywords: Any) -> AbstractContextManager[str]:
    """`serve` on another thread, for as long as a `with` block lasts. It gives the base URL.

    Examples:
        >>> from urllib.request import urlopen
        >>> with tallylm.serving(model, port=0) as url, urlopen(f"{url}/models") as reply:
        ...     json.load(reply)["data"][0]["id"]
        'kn'
    """
    options = ServeOptions(model=model, **keywords)
    with needing_extra("server", "serving"):
        from tallylm.server.running import run_in_background
    return run_in_background(options)


@takes(AppOptions)
def create_app(model: Any, **keywords: Any) -> Any:
    """The ASGI application, for another server to run or another application to mount.

    Examples:
        >>> from tallylm.server import create_app
        >>> app = create_app(model, alias="pets")
    """
    options = AppOptions(model=model, **keywords)
    with needing_extra("server", "create_app"):
        from tallylm.server.app import build_app
    return build_app(options)
