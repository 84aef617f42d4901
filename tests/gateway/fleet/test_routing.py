import asyncio
import random
import subprocess
import sys
from collections import Counter

import pytest

from tests.gateway.fleet.fakes import CONTROL, Ticket, answer, begin, in_order, replicas, request, settings
from tokenway.gateway.fleet.prefixes import Prefixes


def tokens(rng, count):
    return [rng.randrange(50_000) for _ in range(count)]


async def route(pool, prompt, **fields):
    ticket = Ticket(**fields)
    await answer(pool, request(prompt, 1), ticket)
    return ticket.replica


@pytest.mark.parametrize("kind", ["chat", "chat with shared examples", "raw with control tokens", "raw"])
async def test_two_gateways_keep_conversations_together_and_spread_them(lab, kind):
    rng = random.Random(0)
    gateways = [await lab.pool(replicas(*"abcd")), await lab.pool(replicas(*"dcba"))]
    system, marker = tokens(rng, 500), [CONTROL] * (kind != "raw")
    load, hits = Counter(), []
    for _ in range(400):
        prompt, previous = list(system), None
        for _ in range(4):
            prompt += marker + tokens(rng, 40) + marker
            affinity = {"chat": 542, "chat with shared examples": 300}.get(kind)
            chosen = await route(rng.choice(gateways), prompt, affinity=affinity)
            load[chosen] += 1
            hits += [chosen == previous] * bool(previous)
            previous = chosen
            prompt += tokens(rng, 40)
    assert sum(hits) / len(hits) >= (1 if kind == "chat" else 0.95)
    assert max(load.values()) <= 1.25 * load.total() / 4


def test_a_prompts_key_is_the_same_in_another_process():
    program = "from tokenway.gateway.fleet.prefixes import *; print(Prefixes(frozenset()).hash_of(list(range(99)), 50))"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert int(printed) == Prefixes(frozenset()).hash_of(list(range(99)), 50)


def test_memory_for_prefixes_is_bounded():
    prefixes, filler = Prefixes(frozenset()), [7] * 4000
    for number in range(1500):
        prefixes.hash_of([number, *filler], None)
    assert len(prefixes) == 32_768


async def test_weights_set_the_shares(lab):
    pool = await lab.pool(replicas("a", weight=3) + replicas("b"))
    load = Counter([await route(pool, [number], affinity=1) for number in range(2000)])
    assert load["a"] == pytest.approx(1500, abs=60)


async def test_losing_a_replica_moves_only_its_own_conversations(lab):
    pool = await lab.pool(replicas(*"abcd"))
    before = [await route(pool, [number], affinity=1) for number in range(200)]
    await pool.configure(replicas(*"abc"), settings())
    after = [await route(pool, [number], affinity=1) for number in range(200)]
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"d"}


@pytest.mark.parametrize(("affinity", "most"), [(3, 36), (None, 25)])
async def test_one_hot_prefix_spills_and_a_short_prompt_goes_to_the_least_loaded(lab, affinity, most):
    pool = await lab.pool(replicas(*"abcd"))
    gates = [lab[name].hold() for name in "abcd"]
    tasks = [await begin(pool, request(), Ticket(affinity=affinity)) for _ in range(100)]
    assert max(status.running for status in pool.status()) == most
    assert lab.events["hit"] == (most if affinity else 0)
    for gate in gates:
        gate.set()
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("spill_over", [False, True])
async def test_a_backup_tier_takes_overflow_only_if_told_to(lab, spill_over):
    pool = await lab.pool(in_order("gpu", "cpu", max_concurrency=2), routing={"spill_over": spill_over})
    gate = lab["gpu"].hold()
    tasks = [await begin(pool, request()) for _ in range(3)]
    gate.set()
    await asyncio.gather(*tasks)
    assert len(lab["cpu"].requests) == spill_over
