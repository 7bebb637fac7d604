"""Requests that are wrong, too large, too many or abandoned."""

import json
import logging
import socket
import threading
import time

import pytest

import tallylm
from tallylm.server import endpoint
from tallylm.server.choices import Choice
from tallylm.server.replies import Piece

pytestmark = pytest.mark.timeout(120)

JSON = {"Content-Type": "application/json"}
USER = [{"role": "user", "content": "w1"}]


def sent(client, path, body, length=None):
    """A connection on which a request has been sent, or begun."""
    connection = socket.create_connection(client.address, timeout=60)
    size = length or f"Content-Length: {len(body)}"
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{size}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def status_of(connection):
    with connection:
        return int(connection.recv(100).split()[1])


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/v1/score", {}, "texts: Field required"),
        ("/v1/score", {"texts": [1]}, "texts.0: Input should be a valid string"),
        ("/v1/score", {"texts": "a", "contxt": "b"}, "contxt"),
        ("/v1/score", {"texts": "a", "rejects": "file"}, "rejects"),
        ("/v1/score", {"texts": ["a"] * 3, "context": ["a", "b"]}, "one for each text"),
        ("/v1/score", {"texts": [""] * 2049}, "2048"),
        ("/v1/complete", {"prompt": "a", "k": 0}, "k: "),
        ("/v1/completions", {"prompt": []}, "a list of token ids"),
        ("/v1/completions", {"prompt": [1, "a"]}, "a list of token ids"),
        ("/v1/completions", {"prompt": [1, 10**6]}, "outside the vocabulary"),
        ("/v1/completions", {"prompt": [-1]}, "outside the vocabulary"),
        ("/v1/completions", {"logit_bias": {"999": 1}}, "outside the vocabulary"),
        ("/v1/completions", {"max_tokens": "5"}, "max_tokens: "),
        ("/v1/completions", {"max_tokens": 10**30}, "65,536 tokens"),
        ("/v1/completions", {"max_tokens": 1000, "n": 100}, "65,536 tokens"),
        ("/v1/completions", {"prompt": [""] * 17, "n": 128}, "2,048 choices"),
        ("/v1/completions", {"top_p": 2}, "top_p must be above 0"),
        ("/v1/completions", {"temperature": "hot"}, "temperature takes a number"),
        ("/v1/completions", {"top_k": 10**400}, "top_k is too large"),
        ("/v1/completions", {"logprobs": 21}, "logprobs: "),
        ("/v1/completions", {"suffix": "end"}, "no suffix"),
        ("/v1/completions", {"regulate": True}, "without --regulate"),
        ("/v1/chat/completions", {"messages": []}, "messages: "),
        ("/v1/chat/completions", {"messages": USER, "tool_choice": "required"}, "no tool_choice"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "text alone",
        ),
        ("/detokenize", {"tokens": [2**40]}, "outside the vocabulary"),
    ],
)
def test_a_mistake_is_named(client, path, fields, words):
    error = client.refusal(path, **fields)
    assert words in error["message"]
    assert error["type"] == "invalid_request_error"
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 9999, b'{"top_p": NaN}'],
    ids=range(6),
)
def test_what_is_not_a_json_object_is_refused(client, body):
    assert client.post("/v1/completions", content=body, headers=JSON).status_code == 400


def test_a_wrong_route_or_method_has_openais_shape(client):
    assert "/v1/score" in client.refusal("/v1/embeddings", 404)["message"]
    assert client.get("/v1/score").json()["error"]["message"] == "this route takes POST"


def test_a_large_request_is_refused_before_it_has_arrived(kn, serve):
    client = serve(kn, max_bytes=1000)
    assert status_of(sent(client, "/v1/score", "", "Content-Length: 1001")) == 413
    chunks = f"{600:x}\r\n{' ' * 600}\r\n" * 2
    assert status_of(sent(client, "/v1/score", chunks, "Transfer-Encoding: chunked")) == 413
    assert client.refusal("/v1/score", 413, texts=["a"] * 10, context="b" * 100)
    assert client.refusal("/v1/completions", 413, prompt="b" * 100, echo=True, n=11)
    assert client.ask("/v1/score", texts="a" * 980)


def test_endless_headers_are_refused(client):
    with socket.create_connection(client.address, timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nA: " + b"a" * 70_000)
        assert status_of(connection) == 431


def test_a_request_that_never_ends_gives_up_its_place(client, monkeypatch):
    monkeypatch.setattr(endpoint, "_SECONDS_FOR_A_BODY", 0.01)
    assert status_of(sent(client, "/v1/score", "{", "Content-Length: 9")) == 408


@pytest.fixture
def endless(monkeypatch):
    """Make choices endless, once a server has started. Its events say what became of one."""
    begun, closed = threading.Event(), threading.Event()

    def pieces(choice):
        try:
            while True:
                begun.set()
                time.sleep(0.001)
                yield Piece(0, "more")
        finally:
            closed.set()

    def start():
        monkeypatch.setattr(Choice, "pieces", pieces)
        return begun, closed

    return start


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_hangs_up(client, endless, caplog, stream):
    begun, closed = endless()
    with sent(client, "/v1/completions", json.dumps({"stream": stream})):
        begun.wait()
        assert client.ask("/tokenize", prompt="w1")  # which takes its turn on the same thread
        assert not closed.is_set()
    closed.wait()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_one_request_too_many_is_told_to_try_again(kn, serve, endless):
    client = serve(kn, max_requests=1)
    begun, closed = endless()
    with sent(client, "/v1/completions", "{}"):
        begun.wait()
        response = client.post("/v1/score", json={"texts": "a"})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    closed.wait()
    while not client.post("/v1/score", json={"texts": "a"}).is_success:
        time.sleep(0.01)


def test_a_failure_is_logged_without_the_users_text(client, monkeypatch, caplog):
    def fail(model, texts, **_):
        raise KeyError(texts[0])

    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(tallylm.Model, "score", fail)
    text = "my secret"
    assert client.refusal("/v1/score", 500, texts=text)["type"] == "server_error"
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text


def test_a_failure_in_mid_stream_is_its_last_event(client, monkeypatch):
    pieces = Choice.pieces

    def failing(choice):
        yield next(pieces(choice))
        raise ZeroDivisionError

    monkeypatch.setattr(Choice, "pieces", failing)
    first, last = client.post("/v1/completions", json={"stream": True}).text.split("\n\n")[:-1]
    assert json.loads(first.removeprefix("data:"))["choices"][0]["text"]
    assert json.loads(last.removeprefix("data:"))["error"]["type"] == "server_error"
