"""Recorded usage equals that of the replies, through restarts and while the database is away."""

import random
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest

from tests.gateway.access.postgresql import postgresql_server
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, wait_for
from tests.system.company import ADMIN, bearer, chat, company_config, issue, usage_of

pytestmark = pytest.mark.slow
FIGURES = ("num_model_requests", "input_tokens", "input_cached_tokens", "output_tokens")


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """Its address, and a block in which nothing can be written to it."""

    @contextmanager
    def locked():
        with closing(sqlite3.connect(tmp_path / "tokenway.db", timeout=60)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    @contextmanager
    def crashed():
        server.crash()
        try:
            yield
        finally:
            server.start()

    if request.param == "sqlite":
        yield str(tmp_path / "tokenway.db"), locked
    else:
        with postgresql_server() as server:
            yield server.new_database(), crashed


def recorded(server):
    sums = Counter()
    with suppress(httpx.HTTPStatusError):
        for result in usage_of(server, group_by=["api_key_id", "user_id"]):
            sums.update({(result["api_key_id"], result["user_id"], figure): result[figure] for figure in FIGURES})
    return +sums


@pytest.mark.parametrize("outage_seconds", [4, pytest.param(60, marks=pytest.mark.outside)])
def test_three_gateways_under_load_record_every_token_once(database, outage_seconds):
    address, outage = database
    expected, lock, is_over = Counter(), threading.Lock(), threading.Event()
    with ExitStack() as stack:
        config = company_config(stack.enter_context(fake_vllm_process(0.002)), address)
        servers = [stack.enter_context(gateway(config=config)) for _ in range(3)]
        keys = {name: issue(servers[0], name, team="t") for name in "xy"}
        wait_for(lambda: all(each.http.get("/v1/models", headers=bearer(keys["y"])).is_success for each in servers))

        def client(seed):
            dice = random.Random(seed)
            while not is_over.wait(0.02):
                name, user = dice.choice("xy"), dice.choice("uv")
                try:
                    reply = chat(dice.choice(servers), keys[name], user=user, max_tokens=dice.randint(1, 9))
                except httpx.TransportError:  # that gateway is restarting, and had not taken the request
                    continue
                usage = reply.raise_for_status().json()["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                figures = zip(FIGURES, (1, usage["prompt_tokens"], cached, usage["completion_tokens"]), strict=True)
                with lock:
                    expected.update({(name, user, figure): value for figure, value in figures})

        def restart(index):
            assert servers[index].process.wait(120) == 0
            servers[index] = stack.enter_context(gateway(config=config))

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(client, seed) for seed in range(4)]
            try:
                time.sleep(1)
                servers[0].process.terminate()
                restart(0)
                with outage():
                    before = expected.total()
                    time.sleep(outage_seconds / 2)
                    servers[1].process.terminate()  # it has usage that it cannot write yet
                    time.sleep(outage_seconds / 2)
                    assert expected.total() > before
                restart(1)
                time.sleep(1)
            finally:
                is_over.set()
            for each in clients:
                each.result()
        with suppress(AssertionError):
            wait_for(lambda: recorded(servers[2]) == +expected, seconds=60)
        assert recorded(servers[2]) == +expected
        assert not any("not-to-be-logged" in server.output for server in servers)


def test_a_gateway_that_starts_during_an_outage_serves_its_configs_keys_and_is_not_ready():
    with postgresql_server() as postgresql, fake_vllm_process() as engine:
        config = company_config(engine, postgresql.new_database())
        with gateway(config=config) as first:
            key = issue(first, "early")
        postgresql.crash()
        with gateway(config=config) as server:
            statuses = [chat(server, ADMIN).status_code, chat(server, key).status_code]
            statuses.append(server.http.get("/ready").status_code)
            postgresql.start()
            assert statuses == [200, 503, 503]
            wait_for(lambda: server.http.get("/ready").is_success)
            assert chat(server, key).status_code == 200
            wait_for(lambda: usage_of(server, api_key_ids="root"))
