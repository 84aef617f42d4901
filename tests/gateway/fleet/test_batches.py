"""Embedding and reranking on a fleet: where a batch runs, and what it costs however it ends."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.gateway.fleet.fakes import in_order, replicas, until
from tokenway.backends import Pair
from tokenway.gateway.core import Context, Embedding, EmbeddingOptions, ModelSettings, Reranking
from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.text.loading.purpose import Purpose

PAIR = Pair(ids=[1, 2, 3], second_segment=2, query="a", document="b")


def context_on(pool):
    model = SimpleNamespace(fleet=pool, purpose=Purpose("rerank"), settings=ModelSettings(name="m"))
    model.tokenizer = SimpleNamespace(size=9, opening=[], closing=[])
    model.prompts = {}
    model.default_prompt = ""
    return Context(model)


def embedding(pool):
    work = Embedding(context_on(pool), [[1, 2, 3]], EmbeddingOptions())
    return work, asyncio.create_task(work.run())


def reranking(pool):
    work = Reranking(context_on(pool), [PAIR])
    return work, asyncio.create_task(work.logits())


@pytest.mark.parametrize("begin", [embedding, reranking])
async def test_a_client_that_leaves_pays_only_if_an_engine_had_its_batch(lab, begin):
    pool = await lab.pool(replicas("a", max_concurrency=1))
    lab["a"].hung = True
    (sent, first), (queued, second) = begin(pool), begin(pool)
    await until(lambda: pool.queued)
    for task in (second, first):
        task.cancel()
        await asyncio.wait([task])
    assert (sent.usage.prompt_tokens, queued.usage.prompt_tokens) == (3, 0)


@pytest.mark.parametrize("begin", [embedding, reranking])
async def test_a_batch_that_its_engine_fails_is_free(lab, begin):
    pool = await lab.pool(replicas("a"), queue={"outage_timeout": 0})
    lab["a"].alive = False
    work, task = begin(pool)
    with pytest.raises(UnavailableError):
        await task
    assert work.usage.prompt_tokens == 0


async def test_a_reranking_is_retried_elsewhere_and_charged_once(lab):
    pool = await lab.pool(in_order("a", "b"))
    lab["a"].alive = False
    work = Reranking(context_on(pool), [PAIR])
    assert await work.logits() == [3]
    assert (work.placement.replica, work.usage.prompt_tokens) == ("b", 3)
