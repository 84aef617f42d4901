"""What a connection may cost before it has shown a key."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest

from tests.gateway.edge.test_serving import ENDLESS, running_on
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import TOKENWAY, gateway, model_on, wait_for
from tokenway.gateway.edge.protocol.connection import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
IMPATIENT = """from tokenway.gateway.edge.protocol import connection
from tokenway.gateway.commands.main import main
connection.HEAD_SECONDS = 0.3
main()"""


def connect(running, data=b""):
    client = socket.create_connection(("127.0.0.1", running.port), timeout=60)
    client.sendall(data)
    return client


def all_that_comes(running, data):
    try:
        with connect(running, data) as client:
            return client.makefile("rb").read()
    except ConnectionError:
        return b""


def post(fields):
    body = json.dumps(fields).encode()
    return b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


@pytest.mark.parametrize(
    "head",
    [
        HEALTH + b"a: " + b"b" * 2**22,
        HEALTH + b"a:b\r\n" * 2**20,
        HEALTH + b"a:b\r\n" * MAX_HEADERS + b"\r\n",
        b"GET /" + b"a" * 2**22,
    ],
    ids=["one header", "endless headers", "one header too many", "path"],
)
def test_a_head_past_its_limit_is_431(relay, head):
    status, _, body = all_that_comes(relay, head).partition(b"\r\n\r\n")
    assert status.startswith(b"HTTP/1.1 431") and json.loads(body)["error"]["code"] == "head_too_large"


def test_a_head_within_its_limits_is_served_again_and_again(relay):
    head = HEALTH + b"a:b\r\n" * (MAX_HEADERS - 3) + b"c: " + b"d" * (MAX_HEAD_BYTES - 2000) + b"\r\n"
    assert all_that_comes(relay, head + b"\r\n" + head + b"connection: close\r\n\r\n").count(b"200 OK") == 2


@pytest.mark.parametrize(
    "data", [CHUNKED + b"a:b\r\n" * 2**16, (HEALTH + b"\r\n") * (MAX_PIPELINED + 2)], ids=["trailers", "pipeline"]
)
def test_other_endless_framing_ends_the_connection(relay, data):
    assert all_that_comes(relay, data) == b""


def test_a_connection_that_never_finishes_a_request_is_closed(fake_engine):
    config = {"models": [model_on(fake_engine.url)], "keys": [{"name": "a", "key": "a"}]}
    with (
        gateway(config=config, command=(sys.executable, "-c", IMPATIENT)) as running,
        connect(running, HEALTH + b"\r\n") as idle,
    ):
        assert all_that_comes(running, b"") == b""
        assert all_that_comes(running, HEALTH).startswith(b"HTTP/1.1 408")
        with connect(running, post({})[:-2]) as refused:
            assert refused.recv(12) == b"HTTP/1.1 401"
            refused.sendall(b"{")
            assert b"HTTP" not in refused.makefile("rb").read()
        idle.sendall(HEALTH + b"connection: close\r\n\r\n")
        assert idle.makefile("rb").read().count(b"200 OK") == 2


def test_idle_connections_make_room_for_one_that_has_a_request(fake_engine):
    command = ("prlimit", "--nofile=128:128", TOKENWAY)
    with gateway(config={"models": [model_on(fake_engine.url)]}, command=command) as running, ExitStack() as stack:
        silent = [stack.enter_context(connect(running)) for _ in range(200)]
        assert running.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 2}).status_code == 200
        assert silent[0].recv(12) == b"HTTP/1.1 503"


@pytest.mark.parametrize("size", [0, 300_000, 3 * 2**20])
def test_a_client_that_leaves_behind_pipelined_requests_cancels_the_first(size):
    with fake_vllm_process(0.02) as engine, gateway(config={"models": [model_on(engine.url)]}) as running:
        with connect(running, post(ENDLESS)) as client:
            wait_for(lambda: running_on(engine))
            client.sendall(post(ENDLESS | {"user": "a" * size}))
        wait_for(lambda: '"status":499' in running.output.replace(" ", ""), seconds=30)
        wait_for(lambda: not running_on(engine), seconds=30)
        assert "bug" not in running.output
