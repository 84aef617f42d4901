import json
import re

import pytest

from tests.gateway.edge.telemetry.watching import ask, config, engine, hanging_then_well
from tests.support.gateway import gateway, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fake():
    with engine() as fake:
        yield fake


@pytest.fixture(scope="module")
def server(fake):
    with gateway(config=config({"a": fake})) as server:
        yield server


def lines_about(server, reply):
    """Every line but the greeting must be JSON."""
    request_id = reply.headers["x-request-id"]
    wait_for(lambda: request_id in server.output, "the log line")
    lines = [json.loads(line) for line in server.output.splitlines() if not line.startswith("Serving on")]
    return [line for line in lines if line.get("request_id") == request_id]


def test_a_request_has_one_line_and_its_id_reaches_the_engine(server, fake):
    reply = ask(server, headers={"x-request-id": "order-17"})
    assert reply.headers["x-request-id"] == fake.asked_with["x-request-id"] == "order-17"
    [line] = lines_about(server, reply)
    usage = reply.json()["usage"]
    expected = {"status": 200, "outcome": "ok", "model": "chat", "key": "alice", "replica": "a"}
    expected |= {"prompt_tokens": usage["prompt_tokens"], "completion_tokens": usage["completion_tokens"]}
    assert expected.items() <= line.items()


@pytest.mark.parametrize("given", [b"", b'x","level":"error', b"a b", b"\xe2\x80\xa8%s{0}", b"$(id)", b"x" * 129])
def test_an_id_that_is_not_plain_is_replaced(server, fake, given):
    reply = ask(server, headers={"x-request-id": given})
    assert re.fullmatch("[0-9a-f]{24}", reply.headers["x-request-id"])
    assert fake.asked_with["x-request-id"] == reply.headers["x-request-id"]
    assert [line["level"] for line in lines_about(server, reply)] == ["info"]


def test_no_key_prompt_or_address_is_logged_even_when_things_fail(server, fake):
    replies = [ask(server, "private"), ask(server, key="private"), ask(server, model="private")]
    fake.fail_with = 500
    replies.append(ask(server, "private"))
    fake.fail_with = None
    wait_for(lambda: ask(server).is_success, "the engine to return")
    assert [lines_about(server, reply)[0]["outcome"] for reply in replies] == ["ok", "refused", "refused", "error"]
    for secret in ("private", "secret-of", f"127.0.0.1:{fake.port}", f", {fake.port})"):
        assert secret not in server.output


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "user": "ann"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2, "user": "ann"}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 2, "user": "ann"}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "metadata": {"user_id": "ann"}},
        ),
    ],
)
def test_the_line_is_found_from_the_id_in_the_body_and_names_the_user_and_the_trace(server, path, fields):
    headers = {"x-api-key": "secret-of-bob", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    reply = server.http.post(path, json=fields, headers=headers)
    [line] = lines_about(server, reply)
    expected = {"reply_id": reply.json()["id"], "user": "ann", "trace_id": "ab" * 16, "finish_reasons": ["length"]}
    assert expected.items() <= line.items()


@pytest.mark.parametrize(("user", "logged"), [('a"\n{}', 'a"\n{}'), ("a" * 999, "a" * 256), (7, "7"), ({}, None)])
def test_a_user_is_logged_as_short_text(server, user, logged):
    [line] = lines_about(server, ask(server, user=user))
    assert line["user"] == logged


def test_each_attempt_is_told_with_its_replica_its_time_and_its_cause():
    with hanging_then_well() as settings, gateway(config=settings) as server:
        [line] = lines_about(server, ask(server))
    hung, finished = line["attempts"]
    assert (hung["replica"], hung["cause"]) == ("b", "timed out: the engine went silent")
    assert (finished["replica"], finished["cause"]) == ("a", None)
    assert hung["duration_ms"] >= 300
    assert hung["start_ms"] + hung["duration_ms"] <= finished["start_ms"] + 0.2  # each is rounded
