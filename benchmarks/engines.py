"""Tokens per second of the in-process engines, beside the servers that their makers ship."""

from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.contest import Settings, in_turns
from benchmarks.engine_load import WITH_LOGPROBS, essays, send_burst
from benchmarks.engine_servers import (
    LARGER_MODEL,
    LLAMA_SERVER,
    SLOTS,
    Contestant,
    binding_server,
    llama_server,
    running,
    tokenway,
    transformers_servers,
)
from benchmarks.figures import OURS, Comparison, Target
from tests.support.engines import gguf_file, model_folder

UNIT = "tokens/s"
TOKENS = 64
NO_DRAFTS = "draft_tokens=0"  # the peers draft nothing, and a small model repeats itself enough to gain by it

Samples = dict[str, list[float]]


async def transformers(settings: Settings) -> list[Comparison]:
    contestants = [tokenway(model_folder(), NO_DRAFTS, "device=cpu"), *transformers_servers()]
    with ExitStack() as servers:
        urls = {contestant: servers.enter_context(running(contestant)) for contestant in contestants}
        alone, together = [
            await _race(urls, clients, settings.sized(TOKENS), settings.repeats) for clients in (1, SLOTS)
        ]
    peers, lone = [contestant.name for contestant in contestants[1:]], f"{OURS}, 1 client"
    scaling = {OURS: together[OURS], lone: alone[OURS]}
    return [
        Comparison("transformers, 1 client", UNIT, alone, _at_least(1, peers)),
        Comparison(f"transformers, {SLOTS} clients", UNIT, together, _at_least(1.5, peers)),
        Comparison(f"transformers, {SLOTS} against 1", UNIT, scaling, _at_least(3, [lone])),
    ]


async def llama_cpp(settings: Settings) -> list[Comparison]:
    small, larger = gguf_file("q8_0"), gguf_file("q4_0", LARGER_MODEL)
    contestants = [tokenway(small, NO_DRAFTS), llama_server(small)]
    rows = await _llama_rows("135M Q8_0", contestants, settings.sized(TOKENS), settings.rounds, 0.95)
    with running(contestants[0]) as ours, running(binding := binding_server(small)) as theirs:
        samples = await _race({contestants[0]: ours, binding: theirs}, 1, settings.sized(TOKENS), settings.repeats)
    rows.append(Comparison("llama.cpp, 135M Q8_0, 1 client", UNIT, samples, _at_least(1, [binding.name])))
    contestants = [tokenway(larger, NO_DRAFTS), llama_server(larger)]
    return rows + await _llama_rows("1.7B Q4_0", contestants, settings.sized(TOKENS // 2), 2 * settings.repeats, 1)


async def _llama_rows(
    model: str, contestants: list[Contestant], tokens: int, rounds: int, least: float
) -> list[Comparison]:
    turns = {1: 3 * rounds, SLOTS: rounds}  # a lone client's turn is the shorter, and so the noisier
    with ExitStack() as servers:
        urls = {contestant: servers.enter_context(running(contestant)) for contestant in contestants}
        return [
            Comparison(
                f"llama.cpp, {model}, {clients} client{'s' * (clients > 1)}{', both with logprobs' * bool(fields)}",
                UNIT,
                await _race(urls, clients, tokens, turns[clients], **fields),
                _at_least(least, [LLAMA_SERVER]),
                paired=True,
            )
            for fields in ({}, WITH_LOGPROBS)
            for clients in turns
        ]


async def _race(urls: dict[Contestant, str], clients: int, tokens: int, rounds: int, **fields: object) -> Samples:
    samples: Samples = {contestant.name: [] for contestant in urls}
    for contestant, url in urls.items():
        await send_burst(url, contestant.model, essays(1, 2, **fields))
    for order in in_turns(list(urls), rounds):
        bodies = essays(clients, tokens, **fields)
        for contestant in order:
            samples[contestant.name].append(
                (await send_burst(urls[contestant], contestant.model, bodies)).tokens_per_second
            )
    return samples


def _at_least(limit: float, peers: Sequence[str]) -> list[Target]:
    return [Target(peer, limit, at_least=True) for peer in peers]
