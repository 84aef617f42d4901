"""Has vLLM score ids that are already known: a prompt, or an answer whose stream had no raw logprobs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from tokenway.backends.interface import EngineError, RequestError, Score, TokenRequest
from tokenway.backends.remote.engine import RemoteEngine
from tokenway.backends.remote.vllm import token_route as tokens
from tokenway.backends.remote.vllm import wire
from tokenway.backends.remote.vllm.packed_scores import PackedScores

T = TypeVar("T")

RESENDS = 2


async def resending_images(request: TokenRequest, send: Callable[[], Awaitable[T]]) -> T:
    """vLLM's front end takes an image for cached even if it refused its request, so that the engine never got it.

    The next request with that image fails, which puts the cache right.
    """
    for _ in range(RESENDS if request.images else 0):
        try:
            return await send()
        except (EngineError, RequestError) as error:
            if wire.REQUEST_FAILED not in str(error.__cause__ or error):
                raise
    return await send()


async def echoed_scores(
    engine: RemoteEngine, body: dict[str, Any], wanted: int, headers: Mapping[str, str]
) -> Sequence[Score]:
    """The scores of the last `wanted` tokens of a whole completion."""
    logprobs = (await engine.call(wire.COMPLETIONS, body, wire.Echo, headers)).choices[0].logprobs
    pairs = zip(logprobs.token_logprobs[-wanted:], logprobs.top_logprobs[-wanted:], strict=False)
    count = body["logprobs"]
    scores = await PackedScores.read(
        wire.score(value, wire.decode_top(top), count) for value, top in pairs if value is not None
    )
    if len(scores) != wanted:
        raise EngineError(f"the engine scored {len(scores)} tokens of {wanted}")
    return scores


async def token_route_scores(
    engine: RemoteEngine, ids: Sequence[int], wanted: int, request: TokenRequest, max_logprobs: int
) -> tuple[Sequence[Score], int]:
    """The scores of the last `wanted` ids, and the length of all the ids once their images are expanded."""
    count = request.top_logprobs or 0
    asked = min(tokens.logprobs_for(count), max_logprobs)
    # The last id is forced, so that ids which fill the context can be scored.
    forcing = {"allowed_token_ids": ids[-1:], "prompt_logprobs": count if wanted > 1 else None}
    reply = await one_token(engine, ids[:-1], request, logprobs=asked, **forcing)
    positions = (reply.prompt_logprobs or [])[1 - wanted :] if wanted > 1 else []
    try:
        pairs = zip(positions, ids[-wanted:-1], strict=True)
        scores = await PackedScores.read(tokens.prompt_score(position, token, count) for position, token in pairs)
        [last] = reply.choices[0].logprobs.scores(count)
        if count and asked == count and last.top[-1][0] == ids[-1]:  # it may stand in a likelier token's place
            [best] = (await one_token(engine, ids[:-1], request, logprobs=count)).choices[0].logprobs.scores(count)
            last = Score(last.logprob, best.top)
    except (ValueError, LookupError) as error:
        raise EngineError(f"the engine did not score every token: {error!r}") from None
    scores.append(last)
    return scores, reply.usage.prompt_tokens + 1


async def one_token(engine: RemoteEngine, ids: Sequence[int], request: TokenRequest, **sampling: Any) -> tokens.Reply:
    body = tokens.one_token_body(engine.served_name, ids, request, **sampling)
    return await resending_images(request, partial(engine.call, wire.GENERATE, body, tokens.Reply, request.headers))
