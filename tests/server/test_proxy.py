"""`serve api:URL`, between OpenAI's client and a small server of ours."""

import json
import logging
import socket
import time

import openai
import pytest

from tallylm.decoding.remote import client as upstream_client

from fake_server import FakeServer, pieces_of
from scripted import REQUEST, embed

pytestmark = pytest.mark.timeout(60)

FIRST = "A tomato grows from the ovary of a flower, so it is a fruit."
GOOD = FIRST + " Cooks use the tomato as a vegetable because of its taste."
GATES = {"embedder": embed, "delta_risk": 0.6, "mu_wdt": 0.65, "bridges": False}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": REQUEST}], "temperature": 0}
OUR_KEY, THEIR_KEY = "key-of-the-proxy", "key-of-the-upstream"


@pytest.fixture
def proxy(serve, monkeypatch, request):
    """Start both servers, each with its own key, and return the upstream and a proxy's client."""
    monkeypatch.setattr(upstream_client, "_PAUSES", ())

    def start(script=(GOOD,), faults=(), has_key=True, **options):
        upstream = FakeServer(script, faults=faults)
        request.addfinalizer(upstream.stop)
        monkeypatch.setenv("TALLYLM_SERVER_KEY", OUR_KEY)
        monkeypatch.setenv("OPENAI_API_KEY", THEIR_KEY * has_key)
        monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
        client = serve(f"api:{upstream.url}", **options)
        api = openai.OpenAI(base_url=client.url, api_key=OUR_KEY, http_client=client, max_retries=0)
        return upstream, api

    return start


@pytest.mark.parametrize("has_key", [True, False])
def test_fields_go_through_and_keys_do_not(proxy, has_key):
    upstream, api = proxy(has_key=has_key)
    fields = CHAT | {"stop": "END", "presence_penalty": 0.5, "max_tokens": 99}
    extra = {"min_p": 0.1, "regulate": False}
    reply = api.chat.completions.create(**fields, n=2, seed=4, extra_body=extra)
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [(GOOD, "stop")] * 2
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert (reply.model, counts) == ("tiny", (10, 2 * len(pieces_of(GOOD))))
    streaming = {"min_p": 0.1, "stream": True, "stream_options": {"include_usage": True}}
    assert upstream.requests == [fields | streaming | {"seed": seed} for seed in (4, 5)]
    assert [model.id for model in api.models.list()] == ["tiny"]
    assert set(upstream.keys) == {f"Bearer {THEIR_KEY}" if has_key else None}


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_under_an_alias(proxy):
    upstream, api = proxy(alias="ours")
    reply = api.completions.create(model="ours", prompt=["a?", "b?A"], max_tokens=2, logprobs=1)
    assert [(c.text, c.finish_reason) for c in reply.choices] == [
        ("A tomato", "length"),
        (" tomato grows", "length"),
    ]
    assert reply.choices[0].logprobs.tokens == ["A", " tomato"]
    assert (reply.model, upstream.requests[0]["model"]) == ("ours", "tiny")


def test_a_loop_never_reaches_the_client(proxy):
    looping = f"{FIRST} {FIRST} {FIRST}"
    _, api = proxy([looping, GOOD], regulate=GATES)
    with api.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
        reply = stream.get_final_completion()
    assert reply.choices[0].message.content == GOOD
    assert reply.usage.generated_tokens > reply.usage.completion_tokens
    plain = api.chat.completions.create(**CHAT, extra_body={"regulate": False})
    assert plain.choices[0].message.content == looping


def test_calls_of_tools_are_put_together(proxy):
    parts = [{"name": "look_up", "arguments": '{"a":'}, {"arguments": " 1}"}]
    calls = [{"index": 0, "id": "c1", "type": "function", "function": part} for part in parts]
    fault = {"after": [{"tool_calls": [call]} for call in calls], "reason": "tool_calls"}
    _, api = proxy([""], [fault])
    (choice,) = api.chat.completions.create(**CHAT).choices
    (call,) = choice.message.tool_calls
    assert (call.id, call.type, call.function.name) == ("c1", "function", "look_up")
    assert (call.function.arguments, choice.finish_reason) == ('{"a": 1}', "tool_calls")


def test_upstream_errors_are_mapped_and_give_nothing_away(proxy, caplog):
    statuses = {400: 400, 404: 404, 401: 502, 403: 502, 429: 429, 500: 502, 503: 503, 504: 504}
    said = {"error": {"message": f"{THEIR_KEY} may not ask about my diary"}}
    upstream, api = proxy(faults=[{"status": status, "body": said} for status in statuses])
    caplog.set_level(logging.DEBUG, "tallylm")
    for number, (theirs, ours) in enumerate(statuses.items()):
        with pytest.raises(openai.APIStatusError) as raised:
            api.chat.completions.create(**CHAT, stream=bool(number % 2))
        text = raised.value.response.text
        assert (raised.value.status_code, "diary" in text) == (ours, theirs not in (401, 403))
        assert THEIR_KEY not in text
        assert upstream.url not in text
    assert "status 401" in caplog.text
    assert not [word for word in (THEIR_KEY, OUR_KEY, "diary") if word in caplog.text]


def test_a_stream_that_keeps_breaking_ends_in_an_error(proxy):
    _, api = proxy(faults=[{"cut": 2}] * 3)
    with pytest.raises(openai.APIError, match="broke off"):
        list(api.chat.completions.create(**CHAT, stream=True))


@pytest.mark.parametrize("regulate", [False, GATES])
def test_hanging_up_hangs_up_on_a_stalled_upstream(proxy, regulate):
    upstream, api = proxy(faults=[{"stall": 0}], regulate=regulate)
    body = json.dumps(CHAT | {"stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    head += f"\r\nContent-Type: application/json\r\nAuthorization: Bearer {OUR_KEY}"
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        while not upstream.requests:
            time.sleep(0.005)
    assert upstream.hung_up.wait(30)
