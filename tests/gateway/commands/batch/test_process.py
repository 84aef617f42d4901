"""The command as a process of its own, with its models in it: routes, signals, kills and failing surroundings."""

import asyncio
import json
import os
import pty
import random
import resource
import signal
import subprocess
import termios
from contextlib import asynccontextmanager, suppress

import pytest
from openai.types.chat import ChatCompletion

from benchmarks import batching
from benchmarks.contest import Settings
from tests.gateway.commands.batch.files import request, results, statuses, write
from tests.support.engines import free_port, tokenizer_folder
from tests.support.fake_vllm import fake_vllm
from tests.support.gateway import TOKENWAY, gateway, model_on, write_config

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def command(url, out, count, *flags, **fields):
    source = write(out.with_name("in.jsonl"), [request(str(i), **fields) for i in range(count)])
    return [TOKENWAY, "batch", tokenizer_folder(), "--backend", f"vllm={url}", *flags, source, out]


def run(line, **options):
    return subprocess.run(line, capture_output=True, text=True, timeout=120, **options)


@asynccontextmanager
async def started(line):
    process = await asyncio.create_subprocess_exec(*line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        async with asyncio.timeout(120):
            yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def until_it_says(process, text):
    while text not in (line := await process.stderr.readline()):
        assert line, f"it ended without saying {text}"


def whole_lines(out):
    return out.read_bytes().split(b"\n")[:-1] if out.exists() else []


def test_each_route_gives_the_reply_of_http(relay, fake_engine, tmp_path, out):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3, "logprobs": True, "n": 2},
        "/v1/completions": {"prompt": "Hello", "max_tokens": 3},
        "/v1/messages": {"messages": HELLO, "max_tokens": 3},
        "/v1/likelihoods": {"prompt": "Hello", "candidates": [" you", " world"]},
        "/tokenize": {"prompt": "Hello"},
    }
    lines = [{"custom_id": url, "url": url, "body": {"model": "m", **body}} for url, body in bodies.items()]
    lines += [
        {"custom_id": "responses", "model": "m", "input": "Hello", "max_output_tokens": 16, "store": True},
        {"custom_id": "embeddings", "model": "e", "input": "Hello"},
        {"custom_id": "streamed", "model": "m", "messages": HELLO, "max_tokens": 3, "stream": True},
    ]
    models = [model_on(fake_engine.url), model_on(fake_engine.url, name="e", embeddings=True)]
    config = write_config(tmp_path, {"models": models, "keys": [{"name": "k", "key": {"env": "IS_NOT_SET"}}]})
    done = run([TOKENWAY, "batch", "--config", config, write(tmp_path / "in", lines), out])
    assert (done.returncode, done.stdout.partition(".")[0]) == (0, "8 lines: 8 answered"), done.stderr

    found = results(out)
    replies = {name: line["response"]["body"] for name, line in found.items()}
    for url, body in bodies.items():
        varying = dict.fromkeys(["id", "created", "usage"])
        assert replies[url] | varying == relay.http.post(url, json=body).json() | varying
    assert ChatCompletion.model_validate(replies["streamed"]).usage.completion_tokens == 3
    assert len(replies["embeddings"]["data"][0]["embedding"]) == 4
    assert [found[name]["tokenway"]["adjusted"] for name in ("streamed", "responses")] == [["stream"], ["store"]]


@pytest.mark.slow
async def test_killed_at_random_points_it_loses_and_doubles_and_repeats_nothing(out):
    count, at_once, chance = 600, 8, random.Random(16)
    async with fake_vllm(0.001) as engine:
        line = command(engine.url, out, count, f"--concurrency={at_once}")
        line[-2].write_text("{\n" + line[-2].read_text())  # with an error in the output, each start rewrites it
        kills, saved = sorted(chance.sample(range(1, count - 50), 6)), set()
        for point in kills:
            async with started(line):
                await until(lambda point=point: engine.stats.requests >= point)
                await asyncio.sleep(chance.uniform(0, 0.003))
            saved |= {each for each in whole_lines(out) if json.loads(each)["response"]}
            assert 0 <= engine.stats.requests - len(saved) <= at_once * len(kills)
        await until(lambda: not engine.connections)
        before = engine.stats.requests
        async with started(line) as process:
            assert await process.wait() == 1
    assert engine.stats.requests - before == count - len(saved) > 0
    assert saved < set(whole_lines(out))
    assert statuses(out) == {str(i): 200 for i in range(count)} | {"line-1": "invalid_json_line"}


@pytest.mark.parametrize(("signals", "kept"), [([signal.SIGTERM], 4), ([signal.SIGINT, signal.SIGINT], 0)])
async def test_one_signal_lets_the_running_lines_finish_and_a_second_drops_them(out, signals, kept):
    async with (
        fake_vllm(0.001) as engine,
        started(command(engine.url, out, 9, "--concurrency=4", max_tokens=500)) as it,
    ):
        await until(lambda: engine.stats.requests)
        engine.frozen = True
        await until(lambda: engine.stats.requests == 4)
        it.send_signal(signals[0])
        await until_it_says(it, b"finishing the lines")
        if signals[1:]:
            it.send_signal(signals[1])
        else:
            engine.frozen = False
        totals, rest = await it.communicate()
    assert (it.returncode, rest) == (130, b"tokenway: stopped. Run it again to go on\n")
    assert (list(statuses(out).values()), engine.stats.requests) == ([200] * kept, 4)
    assert b"%d left" % (9 - kept) in totals


async def test_it_waits_for_an_engine_that_dies_and_comes_back(tmp_path, out):
    port, fleet = free_port(), {"queue": {"outage_timeout": 0}, "health": {"interval": 0.1, "max_backoff": 0.1}}
    config = write_config(tmp_path, {"models": [model_on(f"http://127.0.0.1:{port}", fleet=fleet)]})
    source = write(tmp_path / "in", [request(str(i)) for i in range(300)])
    async with started([TOKENWAY, "batch", "--config", config, "--concurrency=8", source, out]) as process:
        async with fake_vllm(0.001, port=port) as engine:
            await until(lambda: engine.stats.requests >= 50)
        await until_it_says(process, b"warning replica")
        async with fake_vllm(port=port) as engine:
            assert await process.wait() == 0
    assert (list(statuses(out).values()), engine.stats.requests > 0) == ([200] * 300, True)


def test_an_engine_that_is_down_at_the_start_is_an_error_and_a_finished_batch_needs_none(fake_engine, out):
    down = command(f"http://127.0.0.1:{free_port()}", out, 2)
    assert ((done := run(down)).returncode, "cannot connect" in done.stderr.splitlines()[-1]) == (2, True)
    assert run(command(fake_engine.url, out, 2)).returncode == 0
    assert ((done := run(down)).returncode, done.stdout) == (0, "2 lines: 2 answered earlier.\n")


def test_a_disk_that_fills_leaves_whole_lines_to_go_on_from(fake_engine, out):
    line = command(fake_engine.url, out, 100)
    done = run(line, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert (done.returncode, "cannot be written: File too large" in done.stderr.splitlines()[-1]) == (2, True)
    kept = results(out)
    assert (run(line).returncode, len(results(out))) == (0, 100)
    assert kept and kept.items() <= results(out).items()


def test_a_key_is_presented_and_its_limit_is_waited_out(fake_engine, tmp_path, out):
    config = {"models": [model_on(fake_engine.url)], "keys": [{"name": "k", "key": "secret", "max_concurrency": 2}]}
    source = write(tmp_path / "in", [request(str(i)) for i in range(60)])
    with gateway(config=config) as running:
        line = [TOKENWAY, "batch", "--url", running.url, source, out]
        assert "needs a valid key" in run([*line, "--api-key", "wrong"]).stderr
        assert run(line, env=os.environ | {"TOKENWAY_API_KEY": "secret"}).returncode == 0
        assert '"status":429' in running.output
    assert list(statuses(out).values()) == [200] * 60


def test_a_terminal_gets_a_bar(fake_engine, out):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run(command(fake_engine.url, out, 3), stderr=terminal, timeout=120, check=True)
    assert "| 0/3 lines, " in os.read(screen, 65536).decode()
    os.close(screen)
    os.close(terminal)


@pytest.mark.outside
async def test_the_benchmark_gives_every_contestant_a_figure():
    comparisons = await batching.batch(Settings(repeats=1, scale=0.002))
    assert [len(each.samples) for each in comparisons] == [3, 3, 1, 1]
    assert all(each.reached(each.targets[0]) > 0 for each in comparisons)
