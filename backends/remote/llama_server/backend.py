"""llama.cpp's own server."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from tokenway.backends import Capabilities, EngineError, EngineSpec, RequestError, Score, SetupError, Step, TokenRequest
from tokenway.backends.remote.engine import RemoteEngine, resumed_seed
from tokenway.backends.remote.errors import unenforceable, unsupported
from tokenway.backends.remote.images import MANY_IMAGES
from tokenway.backends.remote.llama_server import wire
from tokenway.backends.remote.llama_server.hidden_tokens import HiddenTokens, ends_inside_character
from tokenway.backends.remote.llama_server.privacy import WHAT_IS_LEFT, WORTH_CACHING, OwnPrefixes, with_images
from tokenway.backends.remote.llama_server.prompt import SAMPLE, PromptSpeller

log = logging.getLogger(__name__)

COMPLETION = "/completion"
PLAIN_WORD = " the"  # one token, and so long that no unfinished character before it hides it
SEARCHES = (64, 2048)  # how many alternatives to search for a hidden token, before asking for them all


def create(spec: EngineSpec) -> RemoteEngine:
    if spec.url is None:
        raise SetupError("llama-server needs its URL, as in --backend llama-server=http://HOST:8080")
    return LlamaServer(spec)


class LlamaServer(RemoteEngine):
    errors = wire.ERRORS
    _hidden: HiddenTokens
    _speller: PromptSpeller
    _logits: int

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._own_prefixes = OwnPrefixes()
        log.info("%s", WHAT_IS_LEFT)

    async def inspect(self) -> Capabilities:
        props = await self.call("/props", None, wire.Props)
        [card] = (await self.call("/v1/models", None, wire.Models)).data
        if self.served_name and self.served_name not in (card.id, *card.aliases):  # it would answer to any name
            raise SetupError(
                f"the engine has no model named {self.served_name!r}: it serves {card.id}, so remove served_name"
            )
        self._logits = card.meta.n_vocab
        self._own_prefixes = OwnPrefixes()  # it may have started again, with an empty cache
        await self.check_vocabulary("content", self._logits)
        self._hidden = await asyncio.to_thread(HiddenTokens, self.spec.vocabulary)
        if props.modalities.vision:
            sample = await self.call("/tokenize", {"content": SAMPLE, "add_special": True}, wire.Tokenized)
            self._speller = PromptSpeller(self.spec.vocabulary, sample.tokens)
        return Capabilities(
            context_length=props.default_generation_settings.n_ctx,
            max_concurrency=props.total_slots,
            max_images=MANY_IMAGES if props.modalities.vision else 0,
            constraints=frozenset({"json_schema", "choice"}),
            separates_caches=True,
        )

    def approximations(self, request: TokenRequest) -> Mapping[str, str]:
        sampling, causes = request.sampling, {}
        if sampling.presence_penalty:
            causes["presence_penalty"] = "this model's engine counts the prompt's tokens too"
        if sampling.frequency_penalty and sampling.repetition_penalty != 1:
            causes["frequency_penalty"] = "this model's engine applies it only roughly beside `repetition_penalty`"
        return causes

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        if request.score_prompt_from is not None:
            raise RequestError("this model's engine gives no logprobs for a prompt", param="prompt_logprobs")
        ids = [*request.prompt, *request.generated]
        own_length = self._own_prefixes.length(ids, request) if request.cache_salt else None
        end = len(ids) + self.room(request)
        if request.images and self._speller.whole_length(ids) < len(ids):
            raise unsupported("images", "with them, this model's engine cannot go on from inside a character")
        if request.images and len(ids) == end:
            reply = await self._complete(request.prompt, wire.forcing_body(0, 0), request)
            yield Step(prompt_tokens=reply.tokens_evaluated)
        body = wire.sampling_body(request, self.spec.vocabulary, self.context_length)
        if request.constraint and len(ids) < end:
            grammar = await self.translate(request.constraint, wire.grammar_body)
            body |= await self._checked_grammar(ids, grammar, request)
        seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        cached = prompt_tokens = None
        # The server stops at its own end tokens, whatever the request says, so an answer can take several streams.
        while (start := len(ids)) < end:
            body["seed"] = resumed_seed(seed, start - len(request.prompt)) % wire.RANDOM_SEED
            async with aclosing(self._stream(ids, body | {"n_predict": end - start}, request)) as steps:
                async for step in steps:
                    if step.prompt_tokens:
                        end = min(end, self.context_length - step.prompt_tokens + len(request.prompt))
                        if prompt_tokens:
                            continue
                        prompt_tokens = step.prompt_tokens
                    if cached is None and step.ids:
                        length = prompt_tokens or len(request.prompt)
                        if own_length is not None:
                            step.cached_tokens = with_images(own_length, request, length - len(request.prompt))
                        cached = step.cached_tokens = min(step.cached_tokens, length)
                    else:
                        step.cached_tokens = 0
                    if not request.stop_ids.isdisjoint(step.ids):
                        kept = 1 + next(i for i, token in enumerate(step.ids) if token in request.stop_ids)
                        step.ids, step.scores, step.finish = step.ids[:kept], step.scores[:kept], "stop"
                    elif len(ids) >= end and not step.finish:
                        step.finish = "length"
                    yield step
                    if step.finish:
                        return
            if len(ids) == start:
                raise EngineError("the engine ended a stream without a token")
        yield Step(finish="length")

    async def _stream(self, ids: list[int], body: dict[str, Any], request: TokenRequest) -> AsyncGenerator[Step, None]:
        """Follows one stream, adding its tokens to `ids`."""
        start, count = len(ids), request.top_logprobs
        asked = await self._prompt_fields(ids, request) | {
            "stream": True,
            "n_probs": 0 if count is None else count or 1,
        }
        stream = wire.EventStream(await self.open(COMPLETION, body | asked, request.headers))
        try:
            first = await stream.peek()
            await self._account_for(ids, first, request)
            if request.images:
                growth = first.tokens_evaluated - start
                yield Step(prompt_tokens=len(request.prompt) + growth)
            while True:
                sent, scores = len(ids), list[Score]()
                for event in await stream.read():
                    if (missing := start + event.tokens_predicted - len(ids) - len(event.tokens)) > 0:
                        spellings = self._hidden.spellings(event.content, missing, event.tokens)
                        if not spellings:
                            # The answer was cut inside a character, or is not UTF-8. Only a whole reply has such ids.
                            stream.close()
                            event = wire.Event(stop_type="limit", timings=event.timings)
                            spellings = [await self._sample_again(ids, body | {"n_predict": missing}, request)]
                        async with aclosing(self._fill(ids, scores, spellings, stream, request)) as signs_of_life:
                            async for step in signs_of_life:
                                yield step
                    if event.tokens and self._ends_grammar_alone(event.tokens[0], request):
                        event = wire.Event(stop_type="eos", timings=event.timings)
                    elif event.tokens and count is not None and not event.completion_probabilities:
                        # Under speculative decoding, a drafted token comes without its logprobs.
                        async with aclosing(
                            self._fill(ids, scores, [[*event.tokens]], stream, request)
                        ) as signs_of_life:
                            async for step in signs_of_life:
                                yield step
                        yield Step(ids[sent:], scores, cached_tokens=event.timings.cache_n)  # the next may take as long
                        sent, scores = len(ids), []
                    elif event.tokens:
                        ids += event.tokens
                        scores += [] if count is None else [wire.event_score(event, count)]
                    if event.stop_type:
                        break
                step = Step(ids[sent:], scores, cached_tokens=event.timings.cache_n)
                if event.stop_type and request.constraint:
                    step.finish = "stop" if event.stop_type == "eos" else "length"
                yield step
                if event.stop_type:
                    return
        finally:
            stream.close()
            if request.cache_salt and len(ids) > start:
                self._own_prefixes.remember(ids[:-1], request)  # the server never read the last token

    async def _sample_again(self, ids: Sequence[int], body: dict[str, Any], request: TokenRequest) -> list[int]:
        if request.constraint:  # the server cannot take up a grammar part-way
            return []
        return list((await self._complete(ids, body, request)).tokens)

    async def _prompt_fields(self, ids: Sequence[int], request: TokenRequest) -> dict[str, Any]:
        prompt: wire.Prompt = ids
        if request.images:
            # The server draws a new marker at each start, and may start again between two probes.
            marker = (await self.call("/props", None, wire.Props)).media_marker
            prompt = await asyncio.to_thread(self._speller.prompt, ids, request.images, marker)
        uses_cache = not request.cache_salt or self._own_prefixes.length(ids, request) >= WORTH_CACHING * len(ids)
        return {"prompt": prompt, "cache_prompt": uses_cache}

    async def _account_for(self, ids: Sequence[int], first: wire.Event, request: TokenRequest) -> None:
        """The server has read `ids`. Hides the time that it saved through other salts, and credits them to this one."""
        if request.cache_salt:
            own_length = self._own_prefixes.length(ids, request)
            own_tokens = with_images(own_length, request, first.tokens_evaluated - len(ids))
            await self._own_prefixes.even_out(first.timings, own_tokens)
            self._own_prefixes.remember(ids, request)

    async def _fill(
        self,
        ids: list[int],
        scores: list[Score],
        spellings: list[list[int]],
        stream: wire.EventStream,
        request: TokenRequest,
    ) -> AsyncGenerator[Step, None]:
        """Adds what the stream left out to `ids` and `scores`, and gives empty steps while that takes time."""
        recovery = asyncio.create_task(self._recover(ids, spellings, request))
        try:
            # With every slot taken this waits, and only the stream can show that the engine lives.
            while not (await asyncio.wait([recovery], timeout=1))[0]:
                if stream.has_advanced():
                    yield Step()
        finally:
            recovery.cancel()
        ids += recovery.result()[0]
        scores += recovery.result()[1]

    def _ends_grammar_alone(self, token: int, request: TokenRequest) -> bool:
        """A finished grammar ends on one of the server's end tokens, which is no part of the answer."""
        control_ids = self.spec.vocabulary.control_ids
        return request.constraint is not None and token in control_ids and token not in request.stop_ids

    async def _recover(
        self, ids: list[int], spellings: list[list[int]], request: TokenRequest
    ) -> tuple[list[int], list[Score]]:
        """The likeliest of the spellings that fit a gap, and its scores if they are wanted."""
        if len(spellings) == 1 and request.top_logprobs is None:
            return spellings[0], []
        scored = [
            (spelling, [await self._score(ids + spelling[:i], token, request) for i, token in enumerate(spelling)])
            for spelling in spellings
        ]
        spelling, scores = max(scored, key=lambda pair: sum(score.logprob for score in pair[1]))
        return spelling, [] if request.top_logprobs is None else scores

    async def _score(self, before: list[int], token: int, request: TokenRequest) -> Score:
        """One decode step, given the cache. A hidden token is found among the alternatives to a forced plain one."""
        vocabulary, count = self.spec.vocabulary, request.top_logprobs or 0
        # With images the prompt is a string, so the tokens of an unfinished character are forced after it.
        whole = self._speller.whole_length(before) if request.images else len(before)
        prompt, unfinished = before[:whole], before[whole:]
        if not unfinished and not ends_inside_character(vocabulary.token_bytes(token)):
            return wire.event_score(await self._complete(prompt, wire.forcing_body(token, count or 1), request), count)
        run = [*unfinished, vocabulary.encode_plain(PLAIN_WORD)[0]]
        in_turn = {}
        if unfinished:
            in_turn = wire.forcing_run(run, wire.text_counts(prompt, request), self.context_length)
        for breadth in (*SEARCHES, self._logits):
            reply = await self._complete(prompt, wire.forcing_body(run[-1], breadth) | in_turn, request)
            if unfinished and list(reply.tokens) != run:
                raise unsupported("images", "with them, this model's engine cannot score a character of the answer")
            for position in reply.completion_probabilities[-1:]:
                for other in position.top_logprobs:
                    if other.id == token:
                        return wire.score(other.logprob, position.top_logprobs, count)
        raise EngineError(f"the engine gave no logprob for token {token}")

    async def _checked_grammar(self, ids: list[int], grammar: dict[str, Any], request: TokenRequest) -> dict[str, Any]:
        """The server ignores a grammar that it cannot parse. No JSON starts with `~`, so forcing that shows it."""
        if "json_schema" in grammar:
            tilde = self.spec.vocabulary.encode_plain("~")[0]
            if tilde in (await self._complete(ids, wire.forcing_body(tilde, 0) | grammar, request)).tokens:
                raise unenforceable("this JSON Schema: one of its patterns is the likely cause")
        return grammar

    async def _complete(self, ids: Sequence[int], body: dict[str, Any], request: TokenRequest) -> wire.Event:
        """A whole reply that goes on from `ids`."""
        reply = await self.call(COMPLETION, body | await self._prompt_fields(ids, request), wire.Event, request.headers)
        await self._account_for(ids, reply, request)
        return reply
