"""What an engine did for a request is charged, however the request ends."""

import asyncio

import pytest

from tests.backends.reference import tokenizer
from tests.gateway.core.lab import Engine, catalog_of, chat, prepare, replica
from tests.gateway.fleet.fakes import until
from tokenway.gateway import operations
from tokenway.gateway.core import Context
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody
from tokenway.gateway.errors import InvalidRequestError, UnavailableError

ONE = {"replicas": [replica("a")]}
TOOLS_AND_FORMAT = {"tools": [{"type": "function", "function": {"name": "f"}}], "guided_json": {"type": "object"}}


async def abandon(prepared, condition):
    running = asyncio.create_task(prepared.reply())
    await until(condition)
    running.cancel()
    await asyncio.wait([running])
    return prepared.work.charged_tokens


async def test_a_prompt_that_is_left_during_its_prefill(monkeypatch):
    async with catalog_of(monkeypatch, {"a": (engine := Engine("Yes"))}, ONE) as catalog:
        engine.gate.clear()
        assert await abandon(await prepare(catalog), lambda: engine.requests) == len(engine.requests[0].prompt)


async def test_candidates_that_are_left_while_they_are_scored(monkeypatch):
    class Stuck(Engine):
        async def generate(self, request):
            self.requests.append(request)
            yield await asyncio.Future()

    engine, body = (
        Stuck(prompt_logprobs=True, max_concurrency=2),
        LikelihoodsBody(prompt=[5] * 100, candidates=[*"abc"]),
    )
    async with catalog_of(monkeypatch, {"a": engine}, ONE) as catalog:
        prepared = await operations.likelihoods(body, Context(catalog.find("m")))
        assert await abandon(prepared, lambda: len(engine.requests) == 2) == 102


async def test_tokens_that_were_taken_back(monkeypatch):
    async with catalog_of(monkeypatch, {"a": Engine("No call here.", "{}")}, ONE) as catalog:
        prepared = await prepare(catalog, **TOOLS_AND_FORMAT)
        usage = (await prepared.reply()).usage
    assert prepared.work.charged_tokens == usage.total_tokens + len(tokenizer().encode_plain("No call here.")) + 1


async def test_but_not_a_request_that_no_engine_could_serve(monkeypatch):
    async with catalog_of(
        monkeypatch, {"a": Engine("Yes", dies_at=0)}, ONE | {"fleet": {"queue": {"outage_timeout": 0}}}
    ) as catalog:
        prepared = await prepare(catalog)
        with pytest.raises(UnavailableError):
            await prepared.reply()
    assert prepared.work.charged_tokens == 0


async def test_a_whole_reply_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr("tokenway.gateway.core.prompting.sizes.MAX_ENTRIES", 5000)
    async with catalog_of(monkeypatch, {"a": (engine := Engine(" so" * 200))}, ONE) as catalog:
        with pytest.raises(InvalidRequestError, match="max_completion_tokens: the reply would hold more than 5000"):
            await chat(catalog, n=128, logprobs=True, top_logprobs=20, max_completion_tokens=300)
    assert len(engine.requests) < 128
