"""Refusals and failures, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.responses import Response

from tallylm._base.errors import InputError, ModelFileError, OptionError

_logger = logging.getLogger("tallylm.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """A reply other than 200. `param` is the field of the request that caused it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return Response(orjson.dumps(self.body()), self.status, self.headers, "application/json")


def check(condition: object, message: str, param: str | None = None) -> None:
    """Refuse the request with status 400 unless `condition` holds."""
    if not condition:
        raise ApiError(400, message, param)


def as_api_error(error: Exception) -> ApiError:
    """What a client is told of any exception. What is the server's own fault is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError | InputError):
        return ApiError(400, error.in_keywords())
    if isinstance(error, ModelFileError):
        _logger.error("%s", error)
        return ApiError(503, "the model's file has changed, so the server must be started again")
    # An exception's message may quote the request, so only its type and frames are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(500, "the server failed; its log says where")
