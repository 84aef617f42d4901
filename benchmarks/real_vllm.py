"""What a token costs in front of a real vLLM: the gateway's CPU and that of vLLM's API process together."""

from contextlib import AsyncExitStack

from benchmarks.contest import Settings, in_turns
from benchmarks.engine_load import WITH_LOGPROBS, essays, send_burst
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import ROUTER, serving
from benchmarks.load import API_KEY
from benchmarks.processes import ProcessTree, own_cpu_seconds
from tests.support.engines import MODEL, vllm_server

STREAMS, TOKENS = 32, 96
HEADERS = {"authorization": f"Bearer {API_KEY}"}


async def vllm(settings: Settings) -> list[Comparison]:
    rows, tokens = [], settings.sized(TOKENS)
    async with AsyncExitStack() as stack:
        engine = stack.enter_context(vllm_server("--disable-uvicorn-access-log"))
        recipes = settings.recipes(OURS, ROUTER)
        fronts = {name: await stack.enter_async_context(serving(recipes[name], engine.url)) for name in recipes}

        async def cost(url: str, front: ProcessTree, bodies: list[dict[str, object]]) -> tuple[float, float]:
            before = front.cpu_seconds(), own_cpu_seconds(engine.process.pid)
            burst = await send_burst(url, MODEL, bodies, HEADERS)
            own, api = front.cpu_seconds() - before[0], own_cpu_seconds(engine.process.pid) - before[1]
            return (own + api) / burst.tokens * 1e6, own / burst.tokens * 1e6

        for suffix, fields, most in (("", {}, 1), (" with `top_logprobs: 5`", WITH_LOGPROBS, 0.8)):
            costs: dict[str, list[tuple[float, float]]] = {name: [] for name in fronts}
            for front in fronts.values():
                await cost(*front, essays(STREAMS, 4, **fields))
            for order in in_turns(list(fronts), 2 * settings.repeats):
                for name in order:
                    costs[name].append(await cost(*fronts[name], essays(STREAMS, tokens, ignore_eos=True, **fields)))
            work = f"{STREAMS} streams from a real vLLM{suffix}"
            both, own = ({name: [pair[at] for pair in costs[name]] for name in costs} for at in (0, 1))
            rows.append(
                Comparison(
                    work, "µs of CPU per token, with vLLM's API process", both, [Target(ROUTER, most)], paired=True
                )
            )
            rows.append(Comparison(work, "of which the gateway's", own))
    return rows
