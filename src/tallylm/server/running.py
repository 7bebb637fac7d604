"""Listening on a port, with uvicorn."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tallylm._base import progress
from tallylm._base.errors import OptionError, require
from tallylm.api.options.serving import ServeOptions
from tallylm.server.access import KEY_VARIABLE, is_loopback, key_digest
from tallylm.server.app import build_app

_SECONDS_TO_FINISH = 5  # for the requests under way when the server is stopped
_SECONDS_IDLE = 75  # longer than clients keep a connection, so that none is closed as they reuse it
_MOST_HEADER_BYTES = 1 << 16
_HEADERS_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\n\r\n"


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn's fast parser, which by itself would collect headers of any size."""

    _header_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES:
            self.transport.write(_HEADERS_TOO_LARGE)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


def run(options: ServeOptions) -> None:
    with _listening(options) as listener:
        server = _server(options)
        progress.notice(f"Serving at {_url_of(listener)}. Ctrl-C stops it.")
        server.run([listener])


@contextmanager
def run_in_background(options: ServeOptions) -> Iterator[str]:
    with _listening(options) as listener:
        server, url = _server(options), _url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def _listening(options: ServeOptions) -> socket.socket:
    host, port = options.host.removeprefix("[").removesuffix("]"), options.port
    host = "127.0.0.1" if host == "localhost" else host
    require(
        key_digest() or is_loopback(host),
        f"other machines could reach --host {host!r}, and a model can give away its training "
        f"text; set {KEY_VARIABLE} to a long random key",
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise OptionError(f"cannot listen on port {port} of {host!r}: {reason}") from None
    # asyncio sets this only on its own sockets. Without it, a reply's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _server(options: ServeOptions) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(options, [options.host.lower()]),
        http=_BoundedProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_SECONDS_IDLE,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
