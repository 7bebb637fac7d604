"""The application: which routes a model has, and the middleware around them."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tallylm._base.errors import OptionError, require
from tallylm.api.classifier import Classifier
from tallylm.api.loading import load
from tallylm.api.model import Model
from tallylm.api.options.serving import AppOptions
from tallylm.api.remote import RemoteModel
from tallylm.decoding.regulators.settings import regulation_of
from tallylm.server import schemas
from tallylm.server.access import HEALTH, KEY_VARIABLE, AccessControl, key_digest
from tallylm.server.endpoint import Endpoint, Json, Limits, json_response
from tallylm.server.errors import ApiError, as_api_error
from tallylm.server.generating import GeneratingRoutes
from tallylm.server.prompts import BOUNDARY
from tallylm.server.proxy import ProxyRoutes
from tallylm.server.scoring import ClassifyingRoutes, ScoringRoutes


@dataclass(frozen=True)
class _Service:
    """What one model offers."""

    model_ids: Callable[[], Awaitable[list[str]]]
    posts: dict[str, tuple[type[BaseModel], Callable[[Any], Awaitable[Any]]]]
    constants: dict[str, Json] = field(default_factory=dict)


def build_app(options: AppOptions, more_host_names: Sequence[str] = ()) -> Starlette:
    digest, origins = key_digest(), options.origins
    problem = f"with --cors '*' any web page could call the server; set {KEY_VARIABLE} too"
    require(digest or "*" not in origins, problem)
    host_names = [*options.host_names, *more_host_names]
    middleware = [Middleware(AccessControl, host_names, origins, digest)]
    if origins:  # outermost, since a browser's preflight has no key
        cors = Middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
        middleware.insert(0, cors)
    routes = _routes(_service(options), Limits(options.max_bytes, options.max_requests))
    paths = ", ".join(route.path for route in routes if "{" not in route.path)
    app = Starlette(routes=routes, middleware=middleware)
    app.add_exception_handler(HTTPException, partial(_no_route, paths))
    app.router.redirect_slashes = False
    return app


def _service(options: AppOptions) -> _Service:
    model = load(options.model) if isinstance(options.model, str | os.PathLike) else options.model
    regulation = regulation_of(options.regulate)
    if isinstance(model, RemoteModel):
        proxy = ProxyRoutes(model, regulation, options)
        posts: Any = {
            "/v1/completions": (schemas.ProxiedCompletionRequest, proxy.completion),
            "/v1/chat/completions": (schemas.ProxiedChatRequest, proxy.chat),
        }
        return _Service(proxy.model_ids, posts)
    if not isinstance(model, Model | Classifier):
        raise OptionError(f"only a model or a classifier can be served, not {type(model).__name__}")
    model_id = options.alias or model.name

    async def model_ids() -> list[str]:
        return [model_id]

    if isinstance(model, Classifier):
        require(not regulation, "--regulate takes a language model")
        classify = ClassifyingRoutes(model).classify
        return _Service(model_ids, {"/v1/classify": (schemas.ClassifyRequest, classify)})
    scoring = ScoringRoutes(model, options.max_bytes)
    generating = GeneratingRoutes(model, model_id, regulation, options)
    posts = {
        "/v1/completions": (schemas.CompletionRequest, generating.completion),
        "/v1/chat/completions": (schemas.ChatRequest, generating.chat),
        "/v1/score": (schemas.ScoreRequest, scoring.score),
        "/v1/complete": (schemas.CompleteRequest, scoring.complete),
        "/tokenize": (schemas.TokenizeRequest, generating.tokenize),
        "/detokenize": (schemas.DetokenizeRequest, generating.detokenize),
    }
    return _Service(model_ids, posts, {"/tokenizer_info": {"eos_token": BOUNDARY}})


def _routes(service: _Service, limits: Limits) -> list[Route]:
    started = int(time.time())

    async def models(request: Request) -> Response:
        try:
            ids = await service.model_ids()
        except Exception as error:
            return as_api_error(error).response()
        facts = {"object": "model", "created": started, "owned_by": "tallylm"}
        entries = {each: {"id": each} | facts for each in ids}
        if (wanted := request.path_params.get("id")) is None:
            return json_response({"object": "list", "data": list(entries.values())})
        if wanted in entries:
            return json_response(entries[wanted])
        return ApiError(404, "there is no such model", "model", "model_not_found").response()

    async def constant(body: Json, request: Request) -> Response:
        return json_response(body)

    constants = service.constants | {HEALTH: {"status": "ok"}}
    return [
        *(
            Route(path, Endpoint(schema, handler, limits), methods=["POST"])
            for path, (schema, handler) in service.posts.items()
        ),
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", models),
        *(Route(path, partial(constant, body)) for path, body in constants.items()),
    ]


async def _no_route(paths: str, request: Request, error: Any) -> Response:
    allowed = (error.headers or {}).get("Allow")
    problem = f"this route takes {allowed}" if allowed else f"this model's routes are {paths}"
    return ApiError(error.status_code, problem, headers=error.headers or {}).response()
