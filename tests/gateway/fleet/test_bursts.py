"""A real gateway process under more streams than it can open at once."""

import asyncio
import json
import resource
from collections import Counter

import pytest

from tests.gateway.fleet.clients import client, completion_request, config, vllms
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

PROMPT = "Some words to read, and then some more. " * 128  # 5 KB


@pytest.fixture(autouse=True)
def descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 16_384), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def outcome(http, url, number):
    async with http.post(f"{url}/v1/completions", json=completion_request(f"{number} {PROMPT}", 8)) as response:
        body = await response.text()
    if '"error"' in body:
        return json.loads(body[body.index('{"error"') :].partition("\n")[0])["error"]["code"]
    return "served" if body.endswith("data: [DONE]\n\n") else body


@pytest.mark.parametrize(("streams", "limit"), [pytest.param(5000, 16_384, marks=pytest.mark.outside), (700, 1024)])
async def test_each_stream_of_a_burst_is_served_or_told_overloaded(streams, limit):
    with fake_vllm_process(0.25) as first, fake_vllm_process(0.25) as second:
        replicas = [replica | {"max_concurrency": 6000} for replica in vllms([first, second])]
        with gateway(config=config(replicas)) as server:
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
            async with client() as http:
                outcomes = Counter(await asyncio.gather(*[outcome(http, server.url, n) for n in range(streams)]))
            log = server.output
    assert outcomes.keys() - {"overloaded"} == {"served"}
    assert "ejected" not in log
