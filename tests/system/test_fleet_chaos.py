"""A thousand streams, over replicas that are killed, hung and restarted at random."""

import asyncio
import random
import re
import resource
import signal
from contextlib import ExitStack

import httpx
import pytest

from tests.gateway.fleet.clients import client, complete, completion_request, config, vllms
from tests.support.fake_model import fake_model, scored_continuation
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, wait_for

pytestmark = pytest.mark.slow
STREAMS = 1000
TOKEN_INTERVAL = 0.5


def cause_faults(stack, engines, server):
    """Each fault is seen through, so that on a machine of any speed some replicas are up."""
    rng = random.Random(0)

    def is_up(number):
        events = re.findall(rf"replica r{number} of \S+ is (up|ejected)", server.output)
        return events[-1] == "up"

    def inflict(fault, victims):
        for victim in victims:
            engines[victim].process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        wait_for(lambda: not any(map(is_up, victims)), "the ejection")
        for victim in victims:
            engine = engines[victim]
            if fault == "hang":
                engine.process.send_signal(signal.SIGCONT)
            else:
                engine.process.kill()
                engine.process.wait()
                engines[victim] = stack.enter_context(fake_vllm_process(TOKEN_INTERVAL, port=engine.port))
        wait_for(lambda: all(map(is_up, victims)), "the return")

    wait_for(lambda: sum(stats(engine)["requests"] for engine in engines) >= STREAMS, "the load")
    for fault in rng.sample(["kill", "hang", "hang, then kill"], 3):
        inflict(fault, rng.sample(range(len(engines)), rng.choice([1, 2])))


def stats(engine):
    return httpx.get(f"{engine.url}/stats", trust_env=False, verify=False, timeout=60).json()


async def test_no_stream_is_lost_or_corrupted():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    finished = []

    async def keep_streaming(number, faults):
        rng = random.Random(number)
        while not faults.done():
            prompt, length = rng.choices(fake_model().words, k=20), rng.randrange(16, 48)
            request = completion_request(prompt, length, n=2 if number % 10 == 0 else 1)
            finished.append((request, await complete(http, server.url, request)))

    with ExitStack() as stack:
        engines = [stack.enter_context(fake_vllm_process(TOKEN_INTERVAL)) for _ in range(4)]
        settings = config(
            [replica | {"max_concurrency": 600} for replica in vllms(engines)],
            timeouts={"connect": 120, "first_token": 4, "between_tokens": 3},
            health={"interval": 0.5, "timeout": 60, "backoff": 0.2},
            queue={"size": 2000},
        )
        server = stack.enter_context(gateway(config=settings))
        faults = asyncio.create_task(asyncio.to_thread(cause_faults, stack, engines, server))
        async with client() as http:
            streams = [keep_streaming(number, faults) for number in range(STREAMS)]
            outcomes = await asyncio.gather(faults, *streams, return_exceptions=True)
        assert [outcome for outcome in outcomes if outcome] == []
        moves = server.output.count("failed a request")
        wait_for(lambda: not any(stats(engine)["running"] for engine in engines), "the engines to fall idle")

    print(f"{len(finished)} streams, {moves} moves")
    assert len(finished) >= STREAMS
    assert moves >= STREAMS / 4
    for request, (choices, usage) in finished:
        ids, logprobs = zip(*scored_continuation(request["prompt"], request["max_tokens"]), strict=True)
        text = fake_model().tokenizer.decode(ids)
        assert [(choice.ids, choice.text, choice.finishes) for choice in choices] == [
            (list(ids), text, ["length"])
        ] * request["n"]
        assert all(choice.logprobs == list(logprobs) for choice in choices)
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (20, len(ids) * request["n"])
