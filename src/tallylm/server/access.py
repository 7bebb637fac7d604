"""Who may call the server. A model can give away its training text, so the default is few."""

import hashlib
import hmac
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tallylm._base.errors import require
from tallylm.server.errors import ApiError

KEY_VARIABLE = "TALLYLM_SERVER_KEY"
HEALTH = "/health"

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def key_digest() -> bytes | None:
    """A hash of the key in the environment, if there is one. The key itself is kept nowhere."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(re.fullmatch("[!-~]*", key), f"${KEY_VARIABLE} must be ASCII with no spaces")
    return _digest(key) if key else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()  # of one length, so comparing reveals none


@lru_cache(256)
def _address_of(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(host)
    return None


def is_loopback(host: str) -> bool:
    """Whether this is an IP address that only the machine itself can reach."""
    address = _address_of(host)
    return address is not None and address.is_loopback


@dataclass(frozen=True)
class AccessControl:
    """Middleware that checks `Host`, `Origin` and the key, before any of the body is read."""

    app: ASGIApp
    host_names: list[str]
    origins: list[str]
    digest: bytes | None = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        # The client's address is checked too, since any ASGI server may be running this app.
        is_local = is_loopback((scope.get("client") or [""])[0])
        if not self._is_our_host(headers.get("host", "")):
            problem = "the Host header does not name this server; --allow-host adds a name"
            return ApiError(403, problem, code="host_not_allowed")
        if "origin" in headers and {"*", headers["origin"]}.isdisjoint(self.origins):
            problem = "pages of this origin may not call the server; --cors adds an origin"
            return ApiError(403, problem, code="origin_not_allowed")
        if scope["path"] == HEALTH or (is_local and not self.digest):
            return None
        if not self.digest:
            problem = f"other machines need a key, and the server has none in ${KEY_VARIABLE}"
            return ApiError(401, problem, code="invalid_api_key", headers=_CHALLENGE)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(_digest(key.strip()), self.digest):
            return None
        problem = "the key is missing or wrong; send it as `Authorization: Bearer KEY`"
        return ApiError(401, problem, code="invalid_api_key", headers=_CHALLENGE)

    def _is_our_host(self, header: str) -> bool:
        """A web page can point its own name at us (DNS rebinding), but never an IP address."""
        if not (match := _HOST.fullmatch(header.lower())):
            return False
        host = match["ipv6"] or match["name"]
        if host == "localhost" or host in self.host_names or is_loopback(host):
            return True
        return bool(self.digest and _address_of(host))
