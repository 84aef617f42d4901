import asyncio
import ssl
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.remote.scripted import HANG_UP, eventually, scripted, spec_for, whole
from tokenway.backends.causes import Cause
from tokenway.backends.interface import EngineError, SetupError
from tokenway.backends.remote.client import MAX_EVENT_BYTES, Client, EventSplitter, read_whole

pytestmark = pytest.mark.usefixtures("closing_clients")

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


async def fetch(client, *args):
    return await read_whole(await client.send("/x", *args))


async def test_a_connection_is_used_again():
    async with scripted(whole(b"a"), CHUNKED + b"1\r\nb\r\n0\r\n\r\n", whole(b"")) as server:
        client = Client(spec_for(server.url))
        assert [await fetch(client) for _ in range(3)] == [b"a", b"b", b""]
        assert server.connections == 1


@pytest.mark.parametrize(
    "replies",
    [([whole(b"a"), HANG_UP], whole(b"b")), (whole(b"a"), HANG_UP, whole(b"b")), (whole(b"a") * 2, whole(b"b"))],
    ids=["while idle", "as the request leaves", "after a reply to no request"],
)
async def test_a_spoiled_connection_is_replaced(replies):
    async with scripted(*replies) as server:
        client = Client(spec_for(server.url))
        assert [await fetch(client), await fetch(client)] == [b"a", b"b"]
        assert server.connections == 2


@pytest.mark.parametrize(
    "reply",
    [[b"HTTP/1.0 200 OK\r\n\r\nbody", HANG_UP], b"HTTP/1.1 103 Early Hints\r\n\r\n" + whole(b"body")],
    ids=["ended by closing", "after an interim reply"],
)
async def test_other_framings_are_read(reply):
    async with scripted(reply) as server:
        assert await fetch(Client(spec_for(server.url))) == b"body"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (HANG_UP, "closed"),
        ([whole(b"body")[:-1], HANG_UP], "closed"),
        ([CHUNKED + b"1\r\na\r\n", HANG_UP], "closed"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nx: " + b"y" * 200_000, "too long"),
    ],
    ids=["no reply", "short body", "no last chunk", "another protocol", "endless header"],
)
async def test_a_broken_reply_is_an_engine_error(reply, cause):
    async with scripted(reply) as server:
        with pytest.raises(EngineError, match=cause):
            await fetch(Client(spec_for(server.url)))


async def test_a_reply_is_bounded():
    async with scripted(whole(b"x" * 2000)) as server:
        with pytest.raises(EngineError, match="longer than 1000"):
            await read_whole(await Client(spec_for(server.url)).send("/x"), limit=1000)
    with pytest.raises(EngineError, match="longer than"):
        EventSplitter().feed(b"x" * (MAX_EVENT_BYTES + 1))


async def test_an_unread_body_is_left_with_the_engine():
    size = 32 << 20
    async with scripted(whole(b"x" * size)) as server:
        response = await Client(spec_for(server.url)).send("/x")
        for _ in range(200):
            await asyncio.sleep(0)
        first = await response.read()
        assert len(first) < 1 << 20
        assert len(first) + len(await read_whole(response)) == size


async def test_cancelling_before_the_reply_closes_the_connection():
    writers = []

    async def say_nothing(writer):
        writers.append(writer)

    async with scripted(say_nothing) as server:
        sending = asyncio.create_task(Client(spec_for(server.url)).send("/x"))
        await eventually(lambda: writers)
        sending.cancel()
        await eventually(writers[0].is_closing)


@pytest.mark.parametrize(("path", "sent"), [("/", "/x"), ("/v1", "/x"), ("/v1/", "/x"), ("/a b/v1", "/a%20b/x")])
async def test_the_urls_path_is_a_prefix(path, sent):
    async with scripted(whole(b"")) as server:
        await fetch(Client(spec_for(server.url + path)))
        assert server.requests[0].startswith(f"GET {sent} HTTP/1.1\r\n".encode())


async def test_header_values_stay_text():
    async with scripted(whole(b"")) as server:
        headers = {"x-request-id": "a\r\nx-injected: 1", "tracestate": "é", "traceparent": "00-ab"}
        await fetch(Client(spec_for(server.url, api_key="key\n")), {"a": 1}, headers)
        assert server.requests[0].split(b"\r\n")[3:] == [
            *(b"authorization: Bearer key", b"traceparent: 00-ab", b"content-length: 7", b"", b'{"a":1}')
        ]


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "localhost:8000"},
        {"url": "ftp://localhost"},
        {"url": "http://"},
        {"url": "http://localhost:port"},
        {"url": "http://user:secret@localhost"},
        {"url": "http://localhost", "api_key": "secret\nmore"},
        {"url": "https://localhost", "ca_file": "no-such-file.pem"},
    ],
    ids=str,
)
async def test_a_bad_setting_is_refused_without_its_secret(fields):
    with pytest.raises(SetupError) as refusal:
        await fetch(Client(spec_for(**fields)))
    assert "secret" not in str(refusal.value)


async def test_a_handshake_that_never_ends_times_out():
    async with scripted() as server:
        with pytest.raises(EngineError, match=r"no answer in 0\.1 s"):
            await fetch(Client(spec_for(server.url.replace("http", "https"), connect_timeout=0.1)))


@pytest.mark.slow
async def test_tls_checks_the_urls_host_while_connecting_to_the_address(tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=engine.test -addext subjectAltName=DNS:engine.test"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with scripted(whole(b"safe"), tls=tls) as server:
        port = server.url.rpartition(":")[2]

        def client(host, **fields):
            return Client(spec_for(f"https://{host}:{port}", address="127.0.0.1", **fields))

        assert await fetch(client("engine.test", ca_file=str(certificate))) == b"safe"
        assert f"host: engine.test:{port}\r\n".encode() in server.requests[0]
        for untrusting in (client("engine.test"), client("other.test", ca_file=str(certificate))):
            with pytest.raises(SetupError, match="certificate") as refusal:
                await fetch(untrusting)
            assert refusal.value.cause is Cause.UNTRUSTED_CERTIFICATE


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60)))
def test_any_cutting_gives_the_same_events(cuts):
    body, splitter = b': ping\n\ndata: {"a":1}\n\nevent: x\r\ndata:[2]\r\n\r\ndata: [DONE]\n\n', EventSplitter()
    edges = [0, *sorted(cuts), len(body)]
    events = [event for start, end in pairwise(edges) for event in splitter.feed(body[start:end])]
    assert [event.strip() for event in events] == [b'{"a":1}', b"[2]", b"[DONE]"]
