"""An answer keeps its slot and its checkpoint through all its phases, and starts again where it cannot go on."""

import asyncio

import pytest

from tests.agents.scripted import TURNS, VERDICT
from tests.backends.reference import tokenizer
from tests.gateway.core.lab import Engine, catalog_of, chat, prepare, replica
from tests.gateway.fleet.fakes import until
from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.events import Content, Reasoning, text_of

FORMAT = {"type": "json_schema", "json_schema": {"schema": VERDICT}}
YES, NO = '{"ok": true}', '{"ok": false}'
BLOCK = "Let me see.</think>"
BLOCK_TOKENS = len(tokenizer().encode_plain(BLOCK))
NO_WAIT = {"queue": {"outage_timeout": 0}}


@pytest.fixture
def thinker(tmp_path):
    (tmp_path / "opens.jinja").write_text(TURNS + "<think>\n{% endif %}")
    return {"template": str(tmp_path / "opens.jinja")}


async def test_other_weights_do_not_answer_after_the_first_have_thought(monkeypatch, thinker):
    engines = {"a": Engine(BLOCK, YES, dies_at=BLOCK_TOKENS), "q4": Engine(BLOCK, NO)}
    model = {**thinker, "replicas": [replica("a"), replica("q4", tier=1, checkpoint="q4")], "fleet": NO_WAIT}
    async with catalog_of(monkeypatch, engines, model) as catalog:
        stream, events = (await prepare(catalog, response_format=FORMAT, stream=True)).stream, []
        with pytest.raises(UnavailableError):
            async for event in stream.generation.events():
                events.append(event)
    assert (text_of(events, Reasoning), text_of(events, Content), engines["q4"].requests) == ("Let me see.", "", [])


async def test_the_answer_after_a_block_does_not_queue_behind_newcomers(monkeypatch, thinker):
    engine = Engine(BLOCK, YES, max_concurrency=1)
    async with catalog_of(monkeypatch, {"a": engine}, {**thinker, "replicas": [replica("a")]}) as catalog:
        engine.gate.clear()
        first = asyncio.create_task(chat(catalog, response_format=FORMAT, seed=1))
        await until(lambda: engine.requests)
        second = asyncio.create_task(chat(catalog, seed=2))
        await until(lambda: catalog.find("m").fleet.queued)
        engine.gate.set()
        await asyncio.gather(first, second)
    assert [request.sampling.seed for request in engine.requests] == [1, 1, 2]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    ("first", "fields"),
    [
        ({}, {"response_format": FORMAT}),
        ({"checkpoint": "canary"}, {}),
        ({}, {"seed": 7}),
        ({}, {"frequency_penalty": 1}),
    ],
    ids=["constrained", "canary", "seeded", "penalised"],
)
async def test_a_whole_reply_that_no_replica_can_continue_exactly_starts_again(monkeypatch, first, fields, n):
    engines = {"a": Engine(YES, YES, dies_at=4), "b": Engine(NO, NO)}
    async with catalog_of(monkeypatch, engines, {"replicas": [replica("a", **first), replica("b", tier=1)]}) as catalog:
        reply = await chat(catalog, logprobs=True, n=n, **fields)
    count = len(tokenizer().encode_plain(NO))
    assert [(choice.message.content, len(choice.logprobs.content)) for choice in reply.choices] == [(NO, count)] * n
    assert reply.usage.completion_tokens == n * (count + 1)
    assert [request.generated for request in engines["b"].requests] == [()] * n


@pytest.mark.parametrize("fields", [{}, {"seed": 7, "temperature": 0}, {"seed": 7, "resumes_sampling": True}])
async def test_a_whole_reply_that_can_be_continued_is(monkeypatch, fields):
    resumes = fields.get("resumes_sampling", False)
    engines = {"a": Engine(YES, dies_at=4), "b": Engine(YES, resumes_sampling=resumes)}
    async with catalog_of(monkeypatch, engines, {"replicas": [replica("a"), replica("b", tier=1)]}) as catalog:
        assert (await chat(catalog, **fields)).choices[0].message.content == YES
    assert [len(request.generated) for request in engines["b"].requests] == [4]


async def test_starting_again_has_an_end(monkeypatch):
    engines = {str(i): Engine(constrained=YES, dies_at=4) for i in range(12)}
    async with catalog_of(monkeypatch, engines, {"replicas": [*map(replica, engines)]}) as catalog:
        with pytest.raises(UnavailableError, match="not tried again"):
            await chat(catalog, response_format=FORMAT)
    assert sum(not engine.alive for engine in engines.values()) == 2
