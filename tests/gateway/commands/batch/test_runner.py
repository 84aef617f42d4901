import asyncio
import json
from collections import Counter

import pytest

from tests.gateway.commands.batch.files import request, statuses, write
from tokenway.gateway.commands.batch import progress, runner
from tokenway.gateway.commands.batch.lines import open_input
from tokenway.gateway.commands.batch.output import open_output
from tokenway.gateway.commands.batch.progress import Progress
from tokenway.gateway.commands.batch.replies import Usage, read_reply
from tokenway.gateway.commands.batch.runner import Runner

ANSWER = read_reply(200, {}, b'{\n"usage": {"prompt_tokens": 1}\n}')


def refusal(status, code, headers=None):
    return read_reply(status, headers or {}, json.dumps({"error": {"message": code, "code": code}}).encode())


class Scripted:
    """`script` gives the reply to a line's id on its nth try."""

    slots = 4

    def __init__(self, script):
        self.script, self.tries, self.running, self.most_running = script, Counter(), 0, 0

    async def post(self, path, body):
        name = json.loads(body)["prompt"].removeprefix("Text ")
        self.tries[name] += 1
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        return self.script(name, self.tries[name])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LONGEST_PAUSE", 0.01)

    async def run(target, count, patience=600):
        source = write(tmp_path / "in", [request(str(i)) for i in range(count)])
        with open_input(source, None, None) as lines, open_output(tmp_path / "out") as output:
            running = Runner(target, {}, output, Progress(count, 0), concurrency=None, patience=patience)
            await asyncio.wait_for(running.run(lines), 60)
        return statuses(tmp_path / "out"), running.outage

    return run


async def test_the_target_is_filled_and_no_more(run):
    found, _ = await run(target := Scripted(lambda *_: ANSWER), 50)
    assert (Counter(found.values()), target.most_running, target.tries.total()) == ({200: 50}, 4, 50)


async def test_large_lines_go_fewer_at_a_time(run, monkeypatch):
    monkeypatch.setattr(runner, "MOST_BYTES", 50)
    found, _ = await run(target := Scripted(lambda *_: ANSWER), 9)
    assert (len(found), target.most_running) == (9, 2)


@pytest.mark.parametrize(
    ("reply", "tries", "status"),
    [
        (refusal(429, "rate_limit_exceeded"), 6, 200),
        (refusal(503, "overloaded"), 6, 200),
        (refusal(503, "no_healthy_replica"), 6, 200),
        (read_reply(502, {}, b"<html>Bad Gateway</html>"), 6, 200),
        (refusal(503, "engine_failed"), 3, 503),
        (refusal(503, "engine_failed", {"x-should-retry": "false"}), 1, 503),
        (refusal(429, "rate_limit_exceeded", {"x-should-retry": "false"}), 1, 429),
        (refusal(502, "constraint_not_enforced"), 1, 502),
        (refusal(400, "context_length_exceeded"), 1, 400),
        (read_reply(200, {}, b"<html>Sign in</html>"), 1, "no_reply"),
    ],
)
async def test_only_a_passing_failure_is_tried_again(run, reply, tries, status):
    target = Scripted(lambda name, nth: reply if name == "1" and nth <= 5 else ANSWER)
    assert await run(target, 3) == ({"0": 200, "1": status, "2": 200}, None)
    assert target.tries == {"0": 1, "1": tries, "2": 1}


async def test_an_outage_ends_the_run_without_spending_the_file(run):
    target = Scripted(lambda name, _: ANSWER if int(name) < 10 else refusal(503, "no_healthy_replica"))
    found, outage = await run(target, 1000, patience=0.05)
    assert (outage, Counter(found.values())[200]) == ("no_healthy_replica", 10)
    assert len(target.tries) <= 10 + target.slots


async def test_a_gateway_that_is_only_busy_is_never_given_up_on(run):
    target = Scripted(lambda _, nth: ANSWER if nth > 3 else refusal(429, "rate_limit_exceeded"))
    assert await run(target, 1, patience=0) == ({"0": 200}, None)


async def test_a_refused_line_takes_the_next_room_and_does_not_wait_out_its_pause(run):
    limited = refusal(429, "rate_limit_exceeded", {"retry-after": "3600"})
    target = Scripted(lambda name, nth: limited if name in ("1", "2", "3") and nth == 1 else ANSWER)
    found, _ = await run(target, 20)
    assert Counter(found.values()) == {200: 20}


async def test_without_a_terminal_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    shown = Progress(2000, earlier=1000)
    shown.succeeded(Usage(input_tokens=2, cache_read_input_tokens=3, output_tokens=4))
    shown.waiting("no engine is up")
    async with shown.shown():
        while not (logged := capsys.readouterr().err):
            await asyncio.sleep(0.01)
    assert logged.startswith("1,001/2,000 lines, ")
    assert logged.endswith(" left, waiting: no engine is up\n")
    assert shown.totals().startswith("2,000 lines: 1 answered, 1,000 answered earlier, 999 left. 5 tokens in and 4 out")
