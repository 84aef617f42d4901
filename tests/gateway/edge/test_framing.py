"""Clients that speak HTTP as RFC 9112 allows, and not as most do."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from http.client import HTTPResponse
from pathlib import Path

import pytest

from tests.gateway.edge.test_connections import all_that_comes, connect
from tests.gateway.edge.test_serving import ASK, COMPLETIONS, ENDLESS, raw_request, streamed_ids
from tests.support.fake_vllm import continuation, fake_vllm_process
from tests.support.gateway import gateway, model_on
from tests.support.tools import conda_bin

UPGRADE = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
WANTED = continuation(ASK["prompt"], 2)
BODY = json.dumps(ASK).encode()


@pytest.fixture(scope="module")
def keyed():
    """Its engine is slow enough for a client to finish sending before the reply begins."""
    with fake_vllm_process(0.2) as engine:
        config = {"models": [model_on(engine.url)], "keys": [{"name": "a", "key": "k"}]}
        with gateway(config=config | {"clients": {"max_body_bytes": 2**20}}) as running:
            yield running


def head(length, more="", version="1.1", key="k"):
    return f"POST {COMPLETIONS} HTTP/{version}\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n{more}\r\n".encode()


def reply_on(client):
    with HTTPResponse(client) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


def ids_in(text, stream=False):
    return streamed_ids(text) if stream else json.loads(text)["choices"][0]["token_ids"]


@pytest.mark.parametrize("packets", [1, 2])
def test_an_offer_to_upgrade_is_ignored_on_every_request(relay, packets):
    with connect(relay) as client:
        for _ in range(2):
            request = head(len(BODY), UPGRADE)
            for packet in [request + BODY] if packets == 1 else [request, BODY]:
                client.sendall(packet)
                time.sleep(0.05)
            assert ids_in(reply_on(client)[1]) == WANTED


def test_a_body_behind_an_offer_is_never_taken_for_a_request(relay):
    smuggled = b"GET /health HTTP/1.1\r\n\r\n"
    chunked = f"POST {COMPLETIONS} HTTP/1.1\r\ntransfer-encoding: chunked\r\n{UPGRADE}connection: close\r\n\r\n"
    replies = all_that_comes(
        relay, head(len(smuggled), UPGRADE) + smuggled + chunked.encode() + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    )
    assert [reply[:3] for reply in replies.split(b"HTTP/1.1 ")[1:]] == [b"400", b"200"]
    assert b"alive" not in replies


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_curl_that_offers_http2_is_answered(relay, stream):
    curl = [conda_bin("curl", "curl") / "curl", "--http2", "--noproxy", "*", "--verbose", "--fail"]
    body = json.dumps(ASK | {"stream": stream})
    done = subprocess.run([*curl, "--json", body, relay.url + COMPLETIONS], capture_output=True, text=True, check=True)
    assert ("Upgrade: h2c" in done.stderr, ids_in(done.stdout, stream)) == (True, WANTED)


@pytest.mark.outside
@pytest.mark.parametrize("stream", [False, True])
def test_javas_own_client_is_answered(relay, stream):
    java = [conda_bin("java", "openjdk=21") / "java", Path(__file__).with_name("Post.java")]
    body = json.dumps(ASK | {"stream": stream})
    done = subprocess.run([*java, relay.url + COMPLETIONS, body], capture_output=True, text=True, check=True)
    assert ids_in(done.stdout, stream) == WANTED


@pytest.mark.parametrize("more", ["", "connection: keep-alive\r\n"])
@pytest.mark.parametrize("stream", [False, True])
def test_http_1_0_gets_no_chunks(relay, stream, more):
    body = json.dumps(ASK | {"stream": stream}).encode()
    headers, _, text = all_that_comes(relay, head(len(body), more, "1.0") + body).decode().partition("\r\n\r\n")
    assert ("transfer-encoding" in headers, ids_in(text, stream)) == (False, WANTED)


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), ("k", 413)])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(keyed, key, status):
    request = urllib.request.Request(keyed.url + COMPLETIONS, b" " * 5_000_000, {"x-api-key": key})
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    with raised.value as reply:
        assert (reply.status, "message" in json.load(reply)["error"]) == (status, True)


def test_a_refusal_in_place_of_100_continue_says_that_the_connection_ends(keyed):
    reply = all_that_comes(keyed, head(len(BODY), "expect: 100-continue\r\n", key="wrong"))
    assert reply.startswith(b"HTTP/1.1 401") and b"connection: close" in reply


def test_a_body_follows_100_continue_and_another_request_follows_that(keyed):
    with connect(keyed) as client:
        for _ in range(2):
            client.sendall(head(len(BODY), "expect: 100-continue\r\n"))
            assert client.recv(100).startswith(b"HTTP/1.1 100")
            client.sendall(BODY)
            assert ids_in(reply_on(client)[1]) == WANTED


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_has_closed_its_own_side_is_answered(keyed, stream):
    body = json.dumps(ASK | {"stream": stream}).encode()
    with connect(keyed, head(len(body)) + body) as client:
        client.shutdown(socket.SHUT_WR)
        assert ids_in(reply_on(client)[1], stream) == WANTED


@pytest.mark.slow
def test_a_stream_that_is_read_slowly_and_steadily_is_served(fake_engine):
    """The kernel's buffer takes longer to make room for another write than the client may stall."""
    config = {"models": [model_on(fake_engine.url)], "clients": {"stall_timeout": 2}}
    large = ENDLESS | {"stream": True, "logprobs": 20, "n": 2}
    with gateway(config=config) as running, raw_request(running, large) as client, HTTPResponse(client) as reply:
        reply.begin()
        slowly = b""
        for _ in range(300):
            slowly += reply.read(1000)
            time.sleep(0.02)
        text = (slowly + reply.read()).decode()
    assert len(text) > 2**23 and len(streamed_ids(text)) == 2 * ENDLESS["max_tokens"]
