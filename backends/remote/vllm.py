"""vLLM, through its OpenAI-compatible server."""

import logging
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from math import exp
from typing import Any

from tokenway.backends.interface import (
    Capabilities,
    Constraint,
    EngineError,
    EngineSpec,
    OverloadedError,
    Pair,
    RequestError,
    Sampling,
    Score,
    SetupError,
    Step,
    TokenRequest,
)
from tokenway.backends.remote import vllm_wire as wire
from tokenway.backends.remote.client import EventSplitter, read_whole
from tokenway.backends.remote.engine import RemoteEngine, resumed_seed
from tokenway.backends.remote.vllm_process import VllmProcess
from tokenway.backends.remote.vllm_sampling import check_sampling, runs_on_gpu, speculative_fields

log = logging.getLogger(__name__)

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SCORE = "/score"
MAX_TOP_LOGPROBS = 20
CHECK_HEADERS = {"x-request-id": "tokenway-check"}
CHECK_PROMPT, UNLIKELY_WORD = "The capital of France is", "zebra"


def create(spec: EngineSpec) -> RemoteEngine:
    return SupervisedVllm(spec) if spec.url is None else Vllm(spec)


class Vllm(RemoteEngine):
    errors = wire.ERRORS
    _speculates = False
    _takes_top_k = True
    _can_sleep = False
    _pairs_agree = True
    _constrained_route = COMPLETIONS

    async def inspect(self) -> Capabilities:
        context_length = self.context_length = await self._find_model()
        self._can_sleep = await self._has_sleep_route()
        await self._check_awake()
        await self.check_vocabulary("prompt")
        if self.spec.embeddings or self.spec.rerank:
            return Capabilities(context_length=context_length)
        max_top_logprobs = await self._check_logprobs(MAX_TOP_LOGPROBS)
        # A CPU build checks drafts against a `top_k` from uninitialised memory, and dies of it.
        self._takes_top_k = not self._speculates or runs_on_gpu(await read_whole(await self.client.send("/metrics")))
        self._constrained_route = await self._find_constrained_route()
        return Capabilities(
            context_length=context_length,
            max_top_logprobs=max_top_logprobs,
            prompt_logprobs=True,
            constraints=frozenset({"json_schema", "regex", "choice"}),
        )

    async def probe(self) -> None:
        await super().probe()
        await self._check_awake()

    def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        is_plain = request.score_prompt_from is None and request.constraint is None
        return self._stream(request) if is_plain else self._stream_and_score(request)

    async def rerank(self, pairs: Sequence[Pair], headers: Mapping[str, str]) -> list[float]:
        """As text, since no route of vLLM's takes token types beside ids, and BERT scores wrongly without them."""
        body = {
            "model": self.served_name,
            "queries": [pair.query for pair in pairs],
            "documents": [pair.document or " " for pair in pairs],  # an empty one would lose its separator
            "use_activation": False,
        }
        reply = await self.call(SCORE, body, wire.PairScores, headers)
        if len(reply.data) != len(pairs):
            raise EngineError(f"the engine gave {len(reply.data)} scores for {len(pairs)} pairs")
        tokens = sum(len(pair.ids) for pair in pairs)  # 1 in a health check, whose pair has no separators
        if self._pairs_agree and tokens not in (1, reply.usage.prompt_tokens):
            self._pairs_agree = False
            log.warning(
                "a vLLM of %s tokenized a query and its documents otherwise than the gateway, so its scores may differ "
                "from other engines': check its --tokenizer and --chat-template",
                self.spec.model,
            )
        return [item.score for item in sorted(reply.data, key=lambda item: item.index)]

    async def _stream(
        self, request: TokenRequest, grammar: object = None, route: str = COMPLETIONS
    ) -> AsyncGenerator[Step, None]:
        check_sampling(request)
        ids = [*request.prompt, *request.generated]
        end = len(ids) + self.room(request)
        body = wire.stream_body(self.served_name, request, self.spec.vocabulary.size) | {"structured_outputs": grammar}
        if self._speculates:
            body |= speculative_fields(request, takes_top_k=self._takes_top_k)
        count = request.top_logprobs or 0
        cached = 0
        while len(ids) < end:
            if request.sampling.seed is not None:
                body["seed"] = resumed_seed(request.sampling.seed, len(ids) - len(request.prompt))
            body |= {"prompt": ids, "max_tokens": end - len(ids)}
            if "min_tokens" in body:
                body["min_tokens"] = body["max_tokens"]
            response = await self.open(route, wire.chat_body(body) if route == CHAT else body, request.headers)
            events, finish = EventSplitter(), None
            fresh: list[int] = []
            scores: list[Score] = []
            try:
                # The usage follows the finish, so the last tokens wait for the end of the body.
                while data := await response.read():
                    for event in events.feed(data):
                        if finish and b"[DONE]" in event:
                            continue
                        chunk = wire.decode_chunk(event)
                        for choice in chunk.choices:
                            fresh += choice.token_ids
                            finish = choice.finish_reason
                            if logprobs := choice.logprobs:
                                for logprob, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
                                    scores.append(wire.score(logprob, top, count))
                            elif body["logprobs"] is not None and choice.token_ids:
                                raise EngineError("the engine sent a token without its logprob")
                        if chunk.usage and (details := chunk.usage.prompt_tokens_details):
                            cached = min(details.cached_tokens or 0, len(request.prompt))
                        if chunk.error:
                            raise self.errors.classify(chunk.error.code, event.decode(), body)
                    if fresh and not finish:
                        ids += fresh
                        yield Step(fresh, scores)
                        fresh, scores = [], []
            except ValueError as error:
                raise EngineError(f"the engine sent a malformed event: {error}") from None
            finally:
                response.release()
            if finish not in ("stop", "length") or not fresh:
                raise EngineError(f"the stream ended before its last token ({finish or 'no finish'})")
            ids += fresh
            if request.constraint and finish == "stop" and ids[-1] not in request.stop_ids:
                del fresh[-1:]  # the engine's own EOS is no part of the answer
            if finish == "length" or request.constraint or ids[-1] in request.stop_ids:
                yield Step(fresh, scores, "stop" if finish == "stop" else "length", None, cached)
                return
            # The server adds stop ids of its own for some models, whatever the request says.
            yield Step(fresh, scores)
        yield Step(finish="length")

    async def _stream_first_accepted(self, request: TokenRequest, ways: Sequence[object]) -> AsyncGenerator[Step, None]:
        """Tries each way to ask for a grammar. vLLM's refusal comes in place of the stream's first token."""
        for way in ways:
            async with aclosing(self._stream(request, way, self._constrained_route if way else COMPLETIONS)) as steps:
                try:
                    first = await anext(steps)
                except RequestError:
                    if way is ways[-1]:
                        raise
                    continue
                yield first
                async for step in steps:
                    yield step
                return

    async def _stream_and_score(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        self.room(request)
        ways: Sequence[object] = [None]
        if request.constraint:
            ways = await self.translate(request.constraint, wire.structured_outputs)
        prompt_scores = None
        if request.score_prompt_from is not None:
            prompt_scores = await self._score(request.prompt, request.score_prompt_from, request)
        # Under a grammar vLLM reports logprobs after the mask. Raw ones take a pass over the whole text, so there is
        # just one, and the tokens wait for it.
        holds_tokens = request.constraint is not None and request.top_logprobs is not None
        held: list[int] = []
        async with aclosing(self._stream_first_accepted(request, ways)) as steps:
            async for step in steps:
                if holds_tokens:
                    held += step.ids
                    step.ids = ()
                    if step.finish:
                        before = [*request.prompt, *request.generated]
                        step.ids, step.scores = held, await self._score(before + held, len(before), request)
                step.prompt_scores, prompt_scores = prompt_scores, None
                yield step

    async def _score(self, ids: Sequence[int], start: int, request: TokenRequest) -> list[Score]:
        if start >= len(ids):
            return []
        count, wanted = request.top_logprobs or 0, len(ids) - start
        body = wire.scoring_body(self.served_name, ids, count, echo=wanted > 1)
        return await self._scores(body, wanted, request.headers)

    async def _scores(self, body: dict[str, Any], wanted: int, headers: Mapping[str, str]) -> list[Score]:
        """The scores of the last `wanted` tokens of a whole reply."""
        logprobs = (await self.call(COMPLETIONS, body, wire.Echo, headers)).choices[0].logprobs
        pairs = zip(logprobs.token_logprobs[-wanted:], logprobs.top_logprobs[-wanted:], strict=False)
        count = body["logprobs"]
        scores = [wire.score(value, wire.decode_top(top), count) for value, top in pairs if value is not None]
        if len(scores) != wanted:
            raise EngineError(f"the engine scored {len(scores)} tokens of {wanted}")
        return scores

    async def _find_model(self) -> int:
        """Settle which of the engine's models is meant, and give its context length."""
        cards = {card.id: card for card in (await self.call("/v1/models", None, wire.Models)).data}
        bases = [name for name, card in cards.items() if card.parent is None]
        name = self.spec.served_name or (self.spec.model if self.spec.model in cards else next(iter(bases), ""))
        if name not in cards:
            raise SetupError(f"the engine has no model named {name!r}: it serves {', '.join(cards)}")
        card = cards[name]
        context_length = card.max_model_len or cards.get(card.parent or "", card).max_model_len
        if context_length is None:
            raise SetupError("the engine gives no max_model_len: check that the URL is that of a vLLM server")
        self.served_name = name
        return context_length

    async def _has_sleep_route(self) -> bool:
        """Only a vLLM in development mode can be put to sleep, and only that one has the route."""
        response = await self.client.send("/is_sleeping")
        return b'"is_sleeping":' in await read_whole(response) and response.status == 200

    async def _check_awake(self) -> None:
        """A sleeping vLLM passes /health, and holds every request until it is woken."""
        if self._can_sleep and (await self.call("/is_sleeping", None, wire.Sleep)).is_sleeping:
            raise EngineError("the engine is asleep")

    async def _find_constrained_route(self) -> str:
        """A reasoning parser holds a grammar back until the model has thought. Finds a route where it does not."""
        vocabulary = self.spec.vocabulary
        request = TokenRequest(
            prompt=vocabulary.encode_plain(CHECK_PROMPT),
            max_tokens=1,
            sampling=Sampling(temperature=0),
            constraint=Constraint("regex", UNLIKELY_WORD),
            headers=CHECK_HEADERS,
        )
        for route in (COMPLETIONS, CHAT):
            try:
                ids = [
                    token async for step in self._stream(request, {"regex": UNLIKELY_WORD}, route) for token in step.ids
                ]
            except OverloadedError:
                raise
            except (RequestError, EngineError):  # a proxy may not pass the route
                continue
            if ids and UNLIKELY_WORD.encode().startswith(vocabulary.token_bytes(ids[0])):
                return route
        log.warning(
            "a vLLM of %s did not enforce a trial constraint: if it has a reasoning parser, "
            "start it with --structured-outputs-config.enable_in_reasoning true",
            self.spec.model,
        )
        return COMPLETIONS

    async def _check_logprobs(self, count: int, speculates: bool = False) -> int:
        """Force a token to see that logprobs are raw. Gives how many alternatives the engine will report."""
        vocabulary = self.spec.vocabulary
        token = vocabulary.encode_plain(UNLIKELY_WORD)[0]
        body = {
            "model": self.served_name,
            "prompt": vocabulary.encode_plain(CHECK_PROMPT),
            "max_tokens": 1,
            "temperature": 0,
            **({"allowed_token_ids": [token]} if speculates else {"logit_bias": {token: 100}}),
            "logprobs": count,
            "return_tokens_as_token_ids": True,
        }
        try:
            [forced] = await self._scores(body, 1, CHECK_HEADERS)
        except RequestError as error:
            cap = re.search(r"max allowed: (\d+)", str(error.__cause__))
            if cap and int(cap[1]) < count:
                return await self._check_logprobs(int(cap[1]), speculates)
            if "speculative decoding" in str(error.__cause__) and not speculates:
                return await self._check_logprobs(count, speculates=True)
            raise
        top = [logprob for _, logprob in forced.top]
        is_distribution = not top or (top[0] <= 0 and exp(top[0]) > 0.5 / vocabulary.size and sum(map(exp, top)) < 1.01)
        if forced.logprob > -0.01 or not is_distribution:
            raise SetupError("the engine's logprobs are not raw: start vLLM with --logprobs-mode raw_logprobs")
        self._speculates = speculates
        return count


class SupervisedVllm(Vllm):
    in_process = True

    def __init__(self, spec: EngineSpec) -> None:
        self._process = VllmProcess(spec, partial(RemoteEngine.probe, self))  # one that sleeps is not restarted
        super().__init__(self._process.spec)

    async def connect(self) -> Capabilities:
        await self._process.start()
        return await super().connect()

    async def close(self) -> None:
        await super().close()
        await self._process.stop()
