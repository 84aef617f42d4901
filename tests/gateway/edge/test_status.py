"""An operator sees and steers a real gateway."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.gateway.edge.telemetry.watching import Page, ask, page_with
from tests.gateway.edge.two_replicas import ADMIN_KEY, two_replicas
from tests.support.engines import MODEL, free_port
from tests.support.gateway import TOKENWAY, wait_for
from tokenway.gateway.commands.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with two_replicas() as fleet:
        yield fleet


@pytest.fixture
def fleet(running):
    yield running
    running.a.frozen = running.b.frozen = False


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("TOKENWAY_API_KEY", ADMIN_KEY)

    def run(*args, fails=False):
        assert main(["status", *args]) == (2 if fails else 0)
        printed = capsys.readouterr()
        return printed.err if fails else printed.out

    return run


def row(table, name):
    return next(" ".join(line.split()) for line in table.splitlines() if line.split()[:1] == [name])


def test_a_wrong_key_is_named_and_a_drain_under_load_loses_nothing(command):
    with two_replicas() as fleet, ThreadPoolExecutor(6) as clients:
        server, done = fleet.server, threading.Event()
        fleet.reach(("a", "up", 0), ("b", "down", 0))
        assert "401: the engine refuses the gateway's key" in row(command(server.url), "b")
        assert "replica b of chat is down: 401" in server.output
        for secret in ("secret-", f":{fleet.b.port}"):
            assert secret not in command(server.url, "--json")

        def client():
            codes = []
            while not done.is_set():
                codes.append(ask(server).status_code)
            return codes

        fleet.a.frozen = True
        load = [clients.submit(client) for _ in range(6)]
        try:
            page_with(server.url, "queued_requests", 4)
            fleet.reload(a={"drain": True}, b={})
            wait_for(lambda: fleet.b.stats.requests > 8, "the other replica to take the load")
            assert row(command(server.url), "a").startswith("a draining")
            page = Page(server.url)
            assert [page.total(f"replica_{it}", replica="a") for it in ("running_requests", "draining")] == [2, 1]
            assert "a of chat is drained" not in server.output
            fleet.a.frozen = False
            wait_for(lambda: "replica a of chat is drained" in server.output, "the log line")
            assert row(command(server.url), "a").startswith("a drained")
        finally:
            fleet.a.frozen = False
            done.set()
        codes = [code for each in load for code in each.result()]
        assert (set(codes), fleet.a.stats.requests) == ({200}, 2)
        wait_for(lambda: fleet.status()["keys"][0]["requests"] == len(codes), "the key's use")
        assert fleet.status()["keys"][0]["completion_tokens"] == 8 * len(codes)


@pytest.mark.parametrize(
    ("change", "states"),
    [
        ({"b": {}}, [("b", "up", 0), ("a", "draining", 1)]),
        ({"b": {"name": "a"}}, [("a", "up", 0), ("a", "draining", 1)]),
        ({"model": {"name": "next"}, "b": {}}, [("b", "up", 0), ("a", "draining", 1)]),
    ],
    ids=["removed", "replaced by a namesake", "its model removed"],
)
def test_what_a_reload_removed_is_counted_until_it_is_empty(fleet, change, states):
    url = fleet.server.url
    fleet.reload(a={})
    fleet.a.frozen = True
    with ThreadPoolExecutor() as clients:
        try:
            reply = clients.submit(ask, fleet.server)
            fleet.reach(("a", "up", 1))
            fleet.reload(**change)
            fleet.reach(*states)
            page = Page(url)
            assert page.total("running_requests") == page.total("replica_running_requests", replica="a") == 1
        finally:
            fleet.a.frozen = False
    assert reply.result().is_success
    fleet.reach(states[0])
    assert Page(url).total("running_requests") == 0


def test_replies_logs_and_metrics_name_the_checkpoint(fleet, command):
    server, label = fleet.server, "größer\r\nx: \x1b[2J%"
    fleet.reload(a={"checkpoint": label}, b={"source": "/private/weights", "served_name": MODEL, "tier": 1})
    for fields in ({}, {"stream": True}, {"n": 2}):
        reply = ask(server, **fields)
        assert reply.headers["x-tokenway-checkpoint"] == "gr%C3%B6%C3%9Fer%0D%0Ax:%20%1B[2J%25"
    assert reply.json()["system_fingerprint"] == label
    page = page_with(server.url, "checkpoint_requests_total", 3, checkpoint=label, outcome="ok")
    assert page.total("checkpoint_time_per_token_seconds_count", checkpoint=label) == 2
    assert label in [json.loads(line).get("checkpoint") for line in server.output.splitlines() if line[0] == "{"]
    assert r"größer\r\nx: \x1b[2J%" in row(command(server.url), "a")

    fleet.reach(("a", "up", 0), ("b", "up", 0))
    handle = fleet.a.handle
    fleet.a.handle = lambda to, path, *rest: to.refuse(500, "") if path in fleet.a.routes else handle(to, path, *rest)
    try:
        assert ask(server).headers["x-tokenway-checkpoint"].startswith("source-")
    finally:
        fleet.a.handle = handle
    assert "private" not in page_with(server.url, "checkpoint_failures_total", 1, checkpoint=label).text
    assert "private" not in command(server.url, "--json")


def test_a_rejected_reload_is_shown_without_quoting_the_file(fleet, command):
    fleet.reload(b={})
    assert "Last reload: taken" in command(fleet.server.url)
    assert "x-tokenway-checkpoint" not in ask(fleet.server).raise_for_status().headers
    fleet.server.rewrite("models: [{api_key: *secret-alias}]")
    wait_for(lambda: not fleet.status()["last_reload"]["taken"], "the reload")
    table = command(fleet.server.url)
    assert "Last reload: rejected" in table
    assert "secret" not in table


def test_only_an_admin_may_look_and_looking_leaves_no_log_line(fleet, command):
    url = fleet.server.url
    assert json.loads(command(f"{url}/v1/", "--json"))["process"]["pid"] == fleet.server.process.pid
    assert fleet.server.http.get("/status").status_code == 401
    assert "403: the status needs a key that has `admin: true`" in command(url, "--api-key=secret-of-bob", fails=True)
    wait_for(lambda: "admin_only" in fleet.server.output, "the refusal's log line")
    assert '"route":"/status","status":200' not in fleet.server.output


def test_without_keys_anyone_may_look(relay):
    status = relay.http.get("/status").json()
    [model] = status["models"]
    assert [key["name"] for key in status["keys"]] == ["anonymous"]
    assert (model["task"], model["abilities"]["max_images"], model["ready"]) == ("generate", 0, True)


def test_a_wrong_address_or_key_is_one_line(fleet, command):
    assert "cannot be reached" in command(f"127.0.0.1:{free_port()}", fails=True)
    assert "answered 404" in command(f"{fleet.server.url}/elsewhere", fails=True)
    assert "a character that no key has" in command(fleet.server.url, "--api-key", "ключ", fails=True)
    for url in ("ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://127.0.0.1:99999"):
        assert command(url, fails=True).startswith("tokenway: URL: ")


def test_a_watch_prints_a_line_of_json_each_time_until_interrupted(fleet):
    line = [TOKENWAY, "status", fleet.server.url, "--api-key", ADMIN_KEY, "--json", "--watch"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        try:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read()) == (130, b"")
    assert second["now"] > first["now"]


def test_the_key_command_can_make_an_admin(capsys):
    main(["key", "root", "--admin"])
    assert yaml.safe_load(capsys.readouterr().out)["keys"][0]["admin"] is True
