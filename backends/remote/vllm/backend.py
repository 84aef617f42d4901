"""vLLM, through its OpenAI-compatible server."""

import logging
import re
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from math import exp
from typing import Any

from msgspec.structs import replace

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
from tokenway.backends.remote.client import EventSplitter, read_whole
from tokenway.backends.remote.engine import RemoteEngine, resumed_seed
from tokenway.backends.remote.images import MANY_IMAGES
from tokenway.backends.remote.vllm import token_route as tokens
from tokenway.backends.remote.vllm import wire
from tokenway.backends.remote.vllm.process import VllmProcess
from tokenway.backends.remote.vllm.sampling import check_sampling, runs_on_gpu, speculative_fields
from tokenway.backends.remote.vllm.scoring import echoed_scores, one_token, resending_images, token_route_scores
from tokenway.backends.remote.vllm.wire import CHAT, COMPLETIONS, GENERATE, MAX_TOP_LOGPROBS

log = logging.getLogger(__name__)

SCORE = "/score"
CHECK_HEADERS = {"x-request-id": "tokenway-check"}
CHECK_PROMPT, UNLIKELY_WORD = "The capital of France is", "zebra"


def create(spec: EngineSpec) -> RemoteEngine:
    return SupervisedVllm(spec) if spec.url is None else Vllm(spec)


class Vllm(RemoteEngine):
    errors = wire.ERRORS
    _speculates = False
    _speculates_on_cpu = False
    _can_sleep = False
    _pairs_agree = True
    _has_token_route = False
    _max_logprobs = MAX_TOP_LOGPROBS
    _constrained_route = COMPLETIONS

    async def inspect(self) -> Capabilities:
        context_length = self.context_length = await self._find_model()
        self._can_sleep = await self._has_sleep_route()
        await self._check_awake()
        await self.check_vocabulary("prompt")
        if self.spec.embeddings or self.spec.rerank:
            return Capabilities(context_length=context_length)
        self._max_logprobs = await self._check_logprobs(tokens.logprobs_for(MAX_TOP_LOGPROBS))
        # A CPU build checks drafts against a `top_k` from uninitialised memory, and dies of it.
        self._speculates_on_cpu = self._speculates and not await self._runs_on_gpu()
        self._has_token_route = bool(await self._try_route(GENERATE))
        self._constrained_route = await self._find_constrained_route()
        return Capabilities(
            context_length=context_length,
            max_top_logprobs=min(self._max_logprobs, MAX_TOP_LOGPROBS),
            prompt_logprobs=True,
            max_images=await self._count_images() if self._has_token_route else 0,
            constraints=frozenset({"json_schema", "regex", "choice"}),
            separates_caches=True,
        )

    async def probe(self) -> None:
        await super().probe()
        await self._check_awake()

    def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        is_plain = request.score_prompt_from is None and request.constraint is None and not request.images
        return self._stream(request, self._route(request)) if is_plain else self._stream_and_score(request)

    def approximations(self, request: TokenRequest) -> Mapping[str, str]:
        samples = request.sampling.temperature > 0 and request.sampling.top_k != 1
        if samples and self._speculates_on_cpu:
            return {"temperature": "this model's engine decodes speculatively on a CPU, which skews its samples"}
        return {}

    def pooling_fields(self) -> dict[str, Any]:
        """vLLM caches the prefixes of a causal embedding model too. A new salt for each call shares none."""
        return {"cache_salt": secrets.token_hex(16)}

    async def rerank(self, pairs: Sequence[Pair], headers: Mapping[str, str]) -> list[float]:
        """As text, since no route of vLLM's takes token types beside ids, and BERT scores wrongly without them."""
        body = {
            "model": self.served_name,
            "queries": [pair.query for pair in pairs],
            "documents": [pair.document or " " for pair in pairs],  # an empty one would lose its separator
            "use_activation": False,
            **self.pooling_fields(),
        }
        reply = await self.call(SCORE, body, wire.PairScores, headers)
        if len(reply.data) != len(pairs):
            raise EngineError(f"the engine gave {len(reply.data)} scores for {len(pairs)} pairs")
        length = sum(len(pair.ids) for pair in pairs)  # 1 in a health check, whose pair has no separators
        if self._pairs_agree and length not in (1, reply.usage.prompt_tokens):
            self._pairs_agree = False
            log.warning(
                "a vLLM of %s tokenized a query and its documents otherwise than the gateway, so its scores may differ "
                "from other engines': check its --tokenizer and --chat-template",
                self.spec.model,
            )
        return [item.score for item in sorted(reply.data, key=lambda item: item.index)]

    def _fits_token_route(self, top_logprobs: int | None) -> bool:
        return self._has_token_route and tokens.logprobs_for(top_logprobs or 0) <= self._max_logprobs

    def _route(self, request: TokenRequest) -> str:
        if request.images:
            return GENERATE
        if request.constraint:
            return self._constrained_route
        return GENERATE if self._fits_token_route(request.top_logprobs) else COMPLETIONS

    async def _stream(self, request: TokenRequest, route: str, grammar: object = None) -> AsyncGenerator[Step, None]:
        check_sampling(request)
        ids = [*request.prompt, *request.generated]
        end = len(ids) + self.room(request)
        sampling = wire.sampling_fields(request, self.spec.vocabulary.size, grammar)
        if self._speculates:
            sampling |= speculative_fields(request, takes_top_k=not self._speculates_on_cpu)
        count = request.top_logprobs
        prompt_tokens, is_measured, cached = len(request.prompt), not request.images, 0
        while len(ids) < end:
            if request.sampling.seed is not None:
                sampling["seed"] = resumed_seed(request.sampling.seed, len(ids) - len(request.prompt))
            sampling["max_tokens"] = end - len(ids)
            if "min_tokens" in sampling:
                sampling["min_tokens"] = sampling["max_tokens"]
            if route == GENERATE:
                sent = tokens.stream_body(self.served_name, ids, request, sampling)
            else:
                sent = wire.stream_body(route, self.served_name, ids, request.cache_salt, sampling)
            response = await self.open(route, sent, request.headers)
            events, finish, versions = EventSplitter(), None, None
            fresh: list[int] = []
            scores: list[Score] = []
            try:
                # The usage follows the finish, so the last tokens wait for the end of the body.
                while data := await response.read():
                    for event in events.feed(data):
                        if finish and b"[DONE]" in event:
                            continue
                        chunk = wire.decode_chunk(event)
                        if not is_measured and chunk.choices:
                            if not chunk.prompt_token_ids:
                                raise EngineError("the engine did not say how long the prompt became")
                            growth, is_measured = len(chunk.prompt_token_ids) - len(ids), True
                            prompt_tokens, end = prompt_tokens + growth, min(end, self.context_length - growth)
                            yield Step(prompt_tokens=prompt_tokens)
                        for choice in chunk.choices:
                            fresh += choice.token_ids
                            finish, versions = choice.finish_reason, choice.weight_versions
                            if count is not None and choice.logprobs:
                                scores += choice.logprobs.scores(count)
                        if count is not None and len(scores) != len(fresh):
                            raise EngineError("the engine sent a token without its logprob")
                        if chunk.usage and (details := chunk.usage.prompt_tokens_details):
                            cached = min(details.cached_tokens or 0, prompt_tokens)
                        if chunk.error:
                            raise self.errors.classify(chunk.error.code, event.decode(), sent)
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
            step = Step(fresh, scores)
            if versions:
                for earlier in versions[:-1]:  # the weights changed under this answer
                    yield Step(weight_version=earlier.version)
                step.weight_version = versions[-1].version
            # The server adds stop ids of its own for some models, whatever the request says. Those end no answer.
            if finish == "length" or request.constraint or ids[-1] in request.stop_ids:
                step.finish, step.cached_tokens = "stop" if finish == "stop" else "length", cached
                yield step
                return
            yield step
        yield Step(finish="length")

    async def _begin(self, request: TokenRequest, grammar: object) -> tuple[Step, AsyncGenerator[Step, None]]:
        """A stream's first step, and the rest of it. vLLM's refusal comes in place of that step."""
        steps = self._stream(request, self._route(request), grammar)
        return await anext(steps), steps

    async def _begin_first_accepted(
        self, request: TokenRequest, ways: Sequence[object]
    ) -> tuple[Step, AsyncGenerator[Step, None]]:
        """Tries each way to ask for a grammar."""
        for way in ways[:-1]:
            with suppress(RequestError):
                return await resending_images(request, partial(self._begin, request, way))
        return await resending_images(request, partial(self._begin, request, ways[-1]))

    async def _stream_and_score(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        self.room(request)
        ways: Sequence[object] = [None]
        if request.constraint:
            ways = await self.translate(request.constraint, wire.structured_outputs)
        prompt_scores = prompt_tokens = None
        if request.score_prompt_from is not None:
            prompt_scores, prompt_tokens = await self._score(request.prompt, request.score_prompt_from, request)
        if request.images and not request.max_tokens and prompt_tokens is None:
            prompt_tokens = (await one_token(self, request.prompt, request, logprobs=0)).usage.prompt_tokens
        # Under a grammar vLLM reports logprobs after the mask, and with images its limit may leave it one alternative
        # short. The right ones take a pass over the whole text, so there is just one, and the tokens wait for it.
        is_short = request.images and not self._fits_token_route(request.top_logprobs)
        holds_tokens = request.top_logprobs is not None and (request.constraint or is_short)
        held: list[int] = []
        streamed = replace(request, top_logprobs=None) if holds_tokens else request
        step, steps = await self._begin_first_accepted(streamed, ways)
        step.prompt_scores, step.prompt_tokens = prompt_scores, step.prompt_tokens or prompt_tokens
        async with aclosing(steps):
            while not step.finish:
                if holds_tokens:
                    held += step.ids
                    step.ids = ()
                yield step
                step = await anext(steps)
        if holds_tokens:
            before, step.ids = [*request.prompt, *request.generated], [*held, *step.ids]
            step.scores, _ = await self._score([*before, *step.ids], len(before), request)
        yield step

    async def _score(self, ids: Sequence[int], start: int, request: TokenRequest) -> tuple[Sequence[Score], int | None]:
        """The scores of ids[start:], and with images how long the ids became."""
        count, wanted = request.top_logprobs or 0, len(ids) - start
        if wanted <= 0:
            return [], None
        if request.images or self._fits_token_route(count):
            scores, length = await token_route_scores(self, ids, wanted, request, self._max_logprobs)
            return scores, length if request.images else None
        body = wire.scoring_body(self.served_name, ids, request.cache_salt, count, echo=wanted > 1)
        return await echoed_scores(self, body, wanted, request.headers), None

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

    async def _runs_on_gpu(self) -> bool:
        return runs_on_gpu(await read_whole(await self.client.send("/metrics")))

    async def _has_sleep_route(self) -> bool:
        """Only a vLLM in development mode can be put to sleep, and only that one has the route."""
        response = await self.client.send("/is_sleeping")
        return b'"is_sleeping":' in await read_whole(response) and response.status == 200

    async def _check_awake(self) -> None:
        """A sleeping vLLM passes /health, and holds every request until it is woken."""
        if self._can_sleep and (await self.call("/is_sleeping", None, wire.Sleep)).is_sleeping:
            raise EngineError("the engine is asleep")

    async def _try_route(self, route: str, regex: str | None = None) -> list[int]:
        """The token that a route gives for a trial prompt. Empty if the server or a proxy does not offer it."""
        request = TokenRequest(
            prompt=self.spec.vocabulary.encode_plain(CHECK_PROMPT),
            max_tokens=1,
            sampling=Sampling(temperature=0),
            top_logprobs=None if regex else 0,  # to see their shape, which has changed between versions
            constraint=Constraint("regex", regex) if regex else None,
            headers=CHECK_HEADERS,
        )
        try:
            return [i async for step in self._stream(request, route, regex and {"regex": regex}) for i in step.ids]
        except OverloadedError:
            raise
        except (RequestError, EngineError):
            return []

    async def _count_images(self) -> int:
        """How many images a prompt may have. vLLM says so only in refusing more."""
        response = await self.client.send(GENERATE, tokens.counting_body(self.served_name, MANY_IMAGES), CHECK_HEADERS)
        report = (await read_whole(response)).decode(errors="replace")
        if response.status > 500:  # such as a full queue, which says nothing about images
            raise self.errors.classify(response.status, report, {})
        if limit := re.search(r"At most (\d+) (image|vision_chunk)", report):
            return int(limit[1])
        return MANY_IMAGES if "multi_modal_data" in report else 0  # it took them all, and then missed their data

    async def _find_constrained_route(self) -> str:
        """A reasoning parser holds a grammar back until the model has thought. Finds a route where it does not."""
        usual = GENERATE if self._has_token_route else COMPLETIONS
        for route in (usual, CHAT):
            ids = await self._try_route(route, UNLIKELY_WORD)
            if ids and UNLIKELY_WORD.encode().startswith(self.spec.vocabulary.token_bytes(ids[0])):
                return route
        log.warning(
            "a vLLM of %s did not enforce a trial constraint: if it has a reasoning parser, "
            "start it with --structured-outputs-config.enable_in_reasoning true",
            self.spec.model,
        )
        return usual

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
            [forced] = await echoed_scores(self, body, 1, CHECK_HEADERS)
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
