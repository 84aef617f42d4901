"""Makes an engine score the reference's tokens. It needs no prompt logprobs, and measures the path that users get."""

import time
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tokenway.backends import EngineError, Sampling, Step, TokenRequest

Generate = Callable[[TokenRequest], AsyncIterator[Step]]
GREEDY = Sampling(temperature=0)


class Run(Struct, frozen=True):
    """One prompt on one engine. The lists have an item for each of the reference's tokens."""

    ids: Sequence[int]  # what the engine would have chosen there
    logprobs: Sequence[float]  # what it gives the reference's token
    timed_tokens: int  # in its own greedy answer
    seconds: float


async def warm_up(generate: Generate, request: TokenRequest) -> None:
    await _answer(generate, replace(request, prompt=request.prompt[:1], max_tokens=2))


async def run_prompt(generate: Generate, request: TokenRequest, reference: Run | None) -> Run:
    began = time.perf_counter()
    answer = await _answer(generate, request)
    timed_tokens, seconds = len(answer), time.perf_counter() - began
    wanted = reference.ids if reference else [token for token, _ in answer]

    ids: list[int] = []
    logprobs: list[float] = []
    while len(ids) < len(wanted):
        answer = answer or await _answer(generate, _after(request, wanted[: len(ids)], len(wanted) - len(ids)))
        token, logprob = answer.pop(0)
        if token != wanted[len(ids)]:  # what it said from here on follows another text
            logprob, answer = await _force(generate, _after(request, wanted[: len(ids)], 1), wanted[len(ids)]), []
        ids.append(token)
        logprobs.append(logprob)
    return Run(ids, logprobs, timed_tokens, seconds)


def _after(request: TokenRequest, ids: Sequence[int], max_tokens: int) -> TokenRequest:
    return replace(request, prompt=[*request.prompt, *ids], max_tokens=max_tokens)


async def _force(generate: Generate, request: TokenRequest, token: int) -> float:
    """Logprobs are raw, so a bias chooses the token without changing its figure."""
    ((made, logprob),) = await _answer(generate, request, replace(GREEDY, logit_bias={token: 100.0}))
    if made != token:
        raise EngineError(f"it gives token {token} a logprob below -100: these are not the same model")
    return logprob


async def _answer(generate: Generate, request: TokenRequest, sampling: Sampling = GREEDY) -> list[tuple[int, float]]:
    answer: list[tuple[int, float]] = []
    asked = replace(request, sampling=sampling, top_logprobs=0)
    async for step in generate(asked):
        answer += zip(step.ids, (score.logprob for score in step.scores), strict=True)
    if not answer:
        raise EngineError("it made no token: the prompt may fill its context")
    return answer
