"""Several gateway processes side by side: behind nginx, on the same replicas, and on one Valkey."""

import asyncio
import random
from contextlib import AsyncExitStack, ExitStack, contextmanager
from itertools import count

import pytest

from tests.gateway.access.valkey_server import valkey_server
from tests.gateway.fleet.clients import client, complete, completion_request, config, vllms
from tests.support.engines import MODEL, free_port, serve
from tests.support.fake_model import continuation, fake_model
from tests.support.fake_vllm import fake_vllm, fake_vllm_process
from tests.support.gateway import gateway, wait_for
from tests.support.tools import conda_bin

pytestmark = pytest.mark.slow

# Open-source nginx does not watch /ready, so it sends requests up to the moment a gateway closes its sockets.
# Those that cross the close were never read, and `non_idempotent` lets it pass them to the other gateway.
NGINX = """
daemon off;
user {user} {group};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path f; uwsgi_temp_path u; scgi_temp_path s;
    upstream gateways {{
        server 127.0.0.1:{0} max_fails=0;
        server 127.0.0.1:{1} max_fails=0;
        keepalive 32;
    }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://gateways;
            proxy_next_upstream error non_idempotent;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header Host localhost;
        }}
    }}
}}
"""


@contextmanager
def nginx(folder, upstream_ports):
    port = free_port()
    (folder / "nginx.conf").write_text(
        NGINX.format(*upstream_ports, port=port, user=folder.owner(), group=folder.group())
    )
    command = [conda_bin("nginx", "nginx") / "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with serve(command, port) as server:
        yield server


async def test_gateways_behind_nginx_restart_in_turn_without_a_failed_request(tmp_path):
    served = []

    def wait_for_traffic():
        enough = len(served) + 60
        wait_for(lambda: len(served) >= enough or failed, "traffic")

    def restart_in_turn():
        for index in (0, 1, 0):
            wait_for_traffic()
            gateways[index].process.terminate()
            assert gateways[index].process.wait(120) == 0
            gateways[index] = stack.enter_context(gateway(config=settings, port=gateways[index].port))

    async def keep_asking(number, restarts):
        async with client() as http:
            for turn in count():
                prompt, length = [1000 + number, 1000 + turn], (2, 100)[number % 2]
                try:
                    [choice], _ = await complete(http, proxy.url, completion_request(prompt, length))
                    assert choice.ids == continuation(prompt, length)
                    served.append(number)
                except Exception as error:
                    failed.append(error)
                if restarts.done():
                    return

    failed = []
    with ExitStack() as stack:
        settings = config(vllms([stack.enter_context(fake_vllm_process(0.02))])) | {"server": {"drain_delay": 0.5}}
        gateways = [stack.enter_context(gateway(config=settings)) for _ in range(2)]
        proxy = stack.enter_context(nginx(tmp_path, [server.port for server in gateways]))
        restarts = asyncio.create_task(asyncio.to_thread(restart_in_turn))
        await asyncio.gather(restarts, *[keep_asking(number, restarts) for number in range(16)])
    print(f"{len(served)} requests")
    assert failed == []


async def test_two_gateways_send_a_conversation_to_the_replica_that_has_it():
    system = {"role": "system", "content": "You are a careful assistant who answers in few words. " * 20}
    warm = []

    async def chat(http, rng):
        messages, previous = [system], 0
        for _ in range(4):
            messages.append({"role": "user", "content": fake_model().tokenizer.decode(rng.choices(words, k=40))})
            url = f"{rng.choice(gateways).url}/v1/chat/completions"
            response = await http.post(url, json={"model": MODEL, "messages": messages, "max_tokens": 8})
            reply = await response.json()
            if previous:  # the engine caches whole blocks of 16 tokens
                warm.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= previous - 16)
            previous = reply["usage"]["prompt_tokens"]
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

    async def user(number):
        async with client() as http:
            for conversation in range(10):
                await chat(http, random.Random(number * 10 + conversation))

    words = fake_model().words
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(fake_vllm(0.01)) for _ in range(4)]
        replicas = vllms(engines)
        gateways = [
            await asyncio.to_thread(stack.enter_context, gateway(config=config(listed)))
            for listed in (replicas, replicas[::-1])
        ]
        await asyncio.gather(*map(user, range(32)))

    loads = [engine.stats.requests for engine in engines]
    print(f"{sum(warm)} of {len(warm)} later turns were warm; loads {loads}")
    # These engines read a prompt in no time, so a turn leaves a crowded one readily.
    assert sum(warm) >= 0.8 * len(warm)
    assert max(loads) <= 1.25 * sum(loads) / len(loads)


def test_gateways_share_limits_and_outlive_valkey():
    def ask(server, key):
        body = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
        return server.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})

    def statuses(key):
        return [ask(server, key).status_code for server in gateways * 2]

    with ExitStack() as stack:
        valkey = stack.enter_context(valkey_server())
        settings = config(vllms([stack.enter_context(fake_vllm_process())])) | {
            "keys": [{"name": key, "key": key, "requests_per_minute": 1} for key in ("before", "during", "after")],
            "server": {"redis_url": valkey.url},
        }
        gateways = [stack.enter_context(gateway(config=settings)) for _ in range(2)]
        assert statuses("before") == [200, 429, 429, 429]
        refused = ask(gateways[1], "before")
        assert (refused.headers["x-ratelimit-remaining-requests"], "retry-after" in refused.headers) == ("0", True)

        valkey.kill()
        assert statuses("during") == [200, 200, 429, 429]

        valkey.start()
        wait_for(lambda: all("limits store is back" in server.output for server in gateways))
        assert statuses("after") == [200, 429, 429, 429]
