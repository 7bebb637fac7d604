"""Who may call the server. Nothing here listens on any address but 127.0.0.1."""

import logging
import socket

import pytest
from starlette.testclient import TestClient

import tallylm
from tallylm.server import create_app

KEY = "s3cret-of-the-server"
TEXTS = {"texts": ["w1 w2"]}


@pytest.fixture
def binds(monkeypatch):
    """The addresses that the server would have listened on."""
    asked = []

    def create_server(address, **_):
        asked.append(address[0])
        raise OSError(0, "not in a test")

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.delenv("TALLYLM_SERVER_KEY", raising=False)
    return asked


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"])
@pytest.mark.parametrize("key", [None, " "])
def test_any_other_address_needs_a_key(kn, binds, monkeypatch, host, key):
    if key:
        monkeypatch.setenv("TALLYLM_SERVER_KEY", key)
    with pytest.raises(tallylm.OptionError, match="set TALLYLM_SERVER_KEY"):
        tallylm.serve(kn, host=host)
    assert binds == []


def test_the_command_listens_on_loopback_unless_it_has_a_key(kn, binds, cli, monkeypatch):
    kn.save("kn.tally")
    assert "TALLYLM_SERVER_KEY" in cli.refuses("serve", "kn.tally", "--host", "0.0.0.0")
    assert "cannot listen on port 8000" in cli.refuses("serve", "kn.tally")
    monkeypatch.setenv("TALLYLM_SERVER_KEY", KEY)
    assert KEY not in cli.refuses("serve", "kn.tally", "--host", "0.0.0.0")
    assert binds == ["127.0.0.1", "0.0.0.0"]


def test_a_port_in_use_is_named(kn, client):
    with pytest.raises(tallylm.OptionError, match=f"cannot listen on port {client.address[1]}"):
        tallylm.serve(kn, port=client.address[1])


def test_a_key_is_needed_wherever_one_is_set(kn, serve, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TALLYLM_SERVER_KEY", KEY)
    client = serve(kn)
    for wrong in ["Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xe9"]:
        response = client.post("/v1/score", json=TEXTS, headers={"Authorization": wrong})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    paths = ["/v1/models", "/tokenizer_info", "/nothing", "/health/", "/health"]
    assert [client.get(path).status_code for path in paths] == [401, 401, 401, 401, 200]
    client.headers["Authorization"] = f"Bearer {KEY}"
    assert client.ask("/v1/score", **TEXTS)["data"]
    assert KEY not in caplog.text


def test_the_app_asks_other_machines_for_a_key_under_any_server(kn, monkeypatch):
    def status(client, host="localhost"):
        caller = TestClient(create_app(kn), client=(client, 1))  # in this process, with no socket
        headers = {"Host": host, "Authorization": f"Bearer {KEY}"}
        return caller.get("/v1/models", headers=headers).status_code

    monkeypatch.delenv("TALLYLM_SERVER_KEY", raising=False)
    assert [status("127.0.0.1"), status("192.0.2.1")] == [200, 401]
    monkeypatch.setenv("TALLYLM_SERVER_KEY", KEY)
    assert [status("192.0.2.1", host) for host in ("192.0.2.2:80", "a.example")] == [200, 403]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("rebound.example", 403),
        ("localhost.example:8000", 403),
        ("127.0.0.1.example", 403),
        ("localhost@a.example", 403),
        ("0.0.0.0:8000", 403),
        ("LocalHost:8000", 200),
        ("[::1]:8000", 200),
    ],
)
def test_host_must_name_the_server(client, host, status):
    assert client.get("/v1/models", headers={"Host": host}).status_code == status


def test_no_web_page_may_call_it(client):
    page = {"Origin": "https://a.example"}
    preflight = client.options(
        "/v1/score", headers=page | {"Access-Control-Request-Method": "POST"}
    )
    responses = [preflight, client.post("/v1/score", json=TEXTS, headers=page)]
    responses.append(client.post("/v1/score", json=TEXTS, headers={"Origin": "null"}))
    for form in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        headers = {"Content-Type": form}
        responses.append(client.post("/v1/score", content=b'{"texts": "a"}', headers=headers))
    responses += [client.post("/v1/score", content=b'{"texts": "a"}'), client.get("/v1/models")]
    assert [each.status_code for each in responses] == [403] * 3 + [415] * 4 + [200]
    assert not [name for each in responses for name in each.headers if "access-control" in name]


def test_origins_and_names_can_be_allowed(kn, serve, monkeypatch):
    monkeypatch.setenv("TALLYLM_SERVER_KEY", KEY)
    client = serve(kn, cors="http://localhost:3000/", allow_host=["Models"])
    page = {"Origin": "http://localhost:3000", "Host": "models:8000"}
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"
    responses = [client.options("/v1/score", headers=page | asking)]
    client.headers["Authorization"] = f"Bearer {KEY}"
    responses.append(client.post("/v1/score", json=TEXTS, headers=page))
    for response in responses:
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == page["Origin"]
    other = client.post("/v1/score", json=TEXTS, headers={"Origin": "http://localhost:3001"})
    assert other.status_code == 403


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cors": "*"}, "any web page"),
        ({"cors": "null"}, "takes an origin"),
        ({"allow_host": "http://a:80"}, "no scheme or port"),
    ],
)
def test_a_bad_setting_is_refused(kn, binds, options, message):
    with pytest.raises(tallylm.OptionError, match=message):
        create_app(kn, **options)
