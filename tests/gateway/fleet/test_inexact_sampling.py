"""Sampling that an engine cannot do exactly is named to the client."""

import pytest

from tests.gateway.core.lab import Engine, catalog_of, prepare, replica
from tests.gateway.edge.telemetry.watching import config, engine, stream
from tests.support.engines import shares_vllm
from tests.support.gateway import gateway, model_on

SEEDED = {"seed": 1, "temperature": 1}


@pytest.mark.parametrize(
    ("fields", "resumes", "named"),
    [
        (SEEDED, (False, False), ["seed"]),
        (SEEDED, (False, True), ["seed"]),
        (SEEDED, (True, True), []),
        ({"seed": 1, "temperature": 0}, (False, False), []),
        ({"presence_penalty": 1, "frequency_penalty": 1}, (True, False), ["frequency_penalty", "presence_penalty"]),
        ({"presence_penalty": 1}, (False, True), []),
        ({"repetition_penalty": 1.1}, (False, False), []),
    ],
)
async def test_a_stream_that_moves_names_what_does_not_carry_over(monkeypatch, fields, resumes, named):
    first, second = resumes
    engines = {
        "a": Engine(" so" * 9, dies_at=4, resumes_sampling=first),
        "b": Engine(" so" * 9, resumes_sampling=second),
    }
    async with catalog_of(monkeypatch, engines, {"replicas": [replica("a"), replica("b", tier=1)]}) as catalog:
        work = (await prepare(catalog, stream=True, **fields)).work
        assert [event async for event in work.events()]
    assert work.placement.failovers == 1
    assert [(it.field, it.kind) for it in work.adjustments.made] == [(field, "sampling") for field in named]


@pytest.mark.parametrize("strict", [False, True])
def test_after_the_headers_the_next_event_names_it_or_ends_a_strict_stream(strict):
    with (
        engine(0.01) as a,
        engine(0.01) as b,
        gateway(config=config({"a": a, "b": b}, clients={"strict": strict})) as server,
        stream(server, max_tokens=100, **SEEDED) as events,
    ):
        next(events)
        (a if a.stats.running else b).cut_streams()
        rest = list(events)
    if strict:
        assert rest[-1]["error"]["param"] == "seed"
    else:
        assert [it["tokenway_adjusted"] for it in rest if "tokenway_adjusted" in it] == [["seed"]]
        assert rest[-1]["usage"]["completion_tokens"] == 100


@pytest.mark.slow
@shares_vllm
@pytest.mark.parametrize("streamed", [False, True])
def test_llama_servers_presence_penalty_is_an_adjustment(llama_server_url, streamed):
    model = model_on(replicas=[{"backend": "llama-server", "url": llama_server_url}])
    body = {"prompt": "a", "max_tokens": 2, "stream": streamed}
    with gateway(config={"models": [model]}) as running:
        replies = [
            running.http.post("/v1/completions", json=body | {it: 1})
            for it in ("presence_penalty", "frequency_penalty")
        ]
        assert running.output.count("one prefix cache for all keys") == 1
    assert [reply.headers.get("x-tokenway-adjusted") for reply in replies] == ["presence_penalty", None]
