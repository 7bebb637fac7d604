from contextlib import ExitStack

import httpx2
import pytest

import tallylm

from support import sentences


class Client(httpx2.Client):
    """Paths are from the server's root."""

    def __init__(self, url):
        super().__init__(
            base_url=url.removesuffix("/v1"), trust_env=False, verify=False, timeout=60
        )
        self.url, self.address = url, (self.base_url.host, self.base_url.port)

    def ask(self, path, **fields):
        response = self.post(path, json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **fields):
        response = self.post(path, json=fields)
        assert response.status_code == status, response.text
        return response.json()["error"]


@pytest.fixture(scope="session")
def kn():
    return tallylm.fit(sentences(400), "kn", order=3)


@pytest.fixture
def serve(monkeypatch):
    """Start a server on a free port of 127.0.0.1, and return its client."""
    monkeypatch.delenv("TALLYLM_SERVER_KEY", raising=False)
    with ExitStack() as stack:

        def start(model, **options):
            url = stack.enter_context(tallylm.serving(model, port=0, **options))
            return stack.enter_context(Client(url))

        yield start


@pytest.fixture(scope="package")
def client(kn):
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TALLYLM_SERVER_KEY", raising=False)
            url = stack.enter_context(tallylm.serving(kn, port=0))
        yield stack.enter_context(Client(url))
