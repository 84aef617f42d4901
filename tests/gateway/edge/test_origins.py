"""A server without keys, and the pages that its operator's browser may have open."""

import pytest

from tests.gateway.edge.test_serving import ASK, COMPLETIONS
from tests.support.engines import free_port
from tests.support.gateway import gateway, model_on
from tokenway.gateway.config.settings import ServerSettings
from tokenway.gateway.edge.api.origins import OriginCheck
from tokenway.gateway.edge.api.request import HttpRequest
from tokenway.gateway.errors import ForbiddenError

SETTINGS = ServerSettings(cors_origins=("https://app.example",), allowed_hosts=("LLM.example",))


def code(host, origin=None, on_loopback=True):
    headers = {b"host": host.encode()} | ({b"origin": origin.encode()} if origin else {})
    try:
        OriginCheck(SETTINGS, on_loopback=on_loopback).check(HttpRequest({"headers": headers.items()}, None))
    except ForbiddenError as refusal:
        return refusal.code
    return None


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost:8000", "localhost.", "a.localhost", "127.0.0.2:1", "[::1]:8000", "llm.example:443"]
)
def test_loopback_names_and_listed_ones_are_served_with_their_own_pages(host):
    assert [code(host), code(host, f"http://{host}"), code(host, "https://app.example")] == [None] * 3


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "0.0.0.0:8000", "10.0.0.1", "["]
)
def test_any_other_name_is_refused_on_loopback_alone(host):
    assert [code(host), code(host, f"http://{host}")] == ["host_not_allowed"] * 2
    assert code(host, on_loopback=False) is None


@pytest.mark.parametrize("on_loopback", [True, False])
@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://localhost:3000", "http://localhost", "https://app.example.org"]
)
def test_any_other_page_is_refused(origin, on_loopback):
    assert code("localhost:8000", origin, on_loopback) == "origin_not_allowed"


@pytest.mark.parametrize("headers", [{"origin": "https://other.example"}, {"host": "other.example"}])
def test_a_refusal_covers_every_route_but_the_probes(relay, headers):
    posted = relay.http.post(COMPLETIONS, content=b"{}", headers=headers | {"content-type": "text/plain"})
    statuses = [
        relay.http.get(path, headers=headers).status_code for path in ("/", "/status", "/metrics", "/v1/models")
    ]
    assert {posted.status_code, *statuses} == {403}
    assert [relay.http.get(path, headers=headers).status_code for path in ("/health", "/ready")] == [200, 200]


def test_a_name_can_be_listed_by_a_flag(fake_engine):
    with gateway("--allowed-host", "llm.example", config={"models": [model_on(fake_engine.url)]}) as running:
        assert running.http.post(COMPLETIONS, json=ASK, headers={"host": "llm.example"}).status_code == 200


def test_a_key_is_served_from_anywhere_and_the_metrics_port_is_guarded_all_the_same(fake_engine):
    foreign, port = {"host": "other.example", "origin": "https://third.example"}, free_port()
    config = {"models": [model_on(fake_engine.url)], "keys": [{"name": "a", "key": "k"}]}
    with gateway("--metrics-port", port, config=config) as running:
        assert running.http.post(COMPLETIONS, json=ASK, headers=foreign | {"x-api-key": "k"}).status_code == 200
        scrapes = [running.http.get(f"http://127.0.0.1:{port}/metrics", headers=it) for it in ({}, foreign)]
    assert [reply.status_code for reply in scrapes] == [200, 403]
