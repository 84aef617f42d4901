"""Makes one answer of llama-server's streams, and decides where it ends."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from tokenway.backends.causes import Cause
from tokenway.backends.interface import Constraint, EngineError, RequestError, Step, TokenRequest
from tokenway.backends.remote.engine import resumed_seed
from tokenway.backends.remote.errors import unenforceable, unsupported
from tokenway.backends.remote.llama_server import bodies
from tokenway.backends.remote.llama_server.completions import Completions
from tokenway.backends.remote.llama_server.privacy import with_images
from tokenway.backends.remote.llama_server.server import Server
from tokenway.backends.remote.llama_server.streaming import Stream


async def generate(server: Server, request: TokenRequest) -> AsyncGenerator[Step, None]:
    """The answer to `request`. The server stops at its own end tokens, so one answer can take several streams."""
    if request.score_prompt_from is not None:
        raise RequestError("this model's engine gives no logprobs for a prompt", param="prompt_logprobs")
    completions = Completions(server, request)
    answer = _Answer(
        request, server.engine.room(request), server.engine.context_length, completions.own_length_at_start
    )
    if request.images and server.speller.whole_length(answer.ids) < len(answer.ids):
        raise unsupported("images", "with them, this model's engine cannot go on from inside a character")
    if request.images and not answer.room:  # no stream will say how long the prompt became
        reply = await completions.whole(request.prompt, bodies.forcing_body(0, 0))
        yield Step(prompt_tokens=reply.tokens_evaluated)

    body = bodies.sampling_body(request, server.vocabulary, server.engine.context_length)
    if request.constraint and answer.room:
        body |= await _checked_grammar(completions, answer.ids, request.constraint)

    while answer.room > 0:
        length_before = len(answer.ids)
        stream = Stream(completions, answer.ids, body | answer.next_fields())
        async with aclosing(stream.steps()) as steps:
            async for step in steps:
                if step.prompt_tokens:
                    answer.leave_room_for(step.prompt_tokens)
                    if answer.is_measured:  # every stream says it, and the gateway is told once
                        continue
                answer.settle(step)
                yield step
                if step.finish:
                    return
        if len(answer.ids) == length_before:
            raise EngineError("the engine ended a stream without a token", cause=Cause.BROKE_OFF)
    yield Step(finish="length")


async def _checked_grammar(completions: Completions, ids: Sequence[int], constraint: Constraint) -> dict[str, Any]:
    """The fields that ask for `constraint`. Raises RequestError if the server would not enforce it.

    It ignores a grammar that it cannot parse. No JSON starts with `~`, so forcing that shows whether it does.
    """
    server = completions.server
    grammar = await server.engine.translate(constraint, bodies.grammar_body)
    if constraint.kind == "json_schema":
        tilde = server.vocabulary.encode_plain("~")[0]
        reply = await completions.whole(ids, bodies.forcing_body(tilde, 0) | grammar)
        if tilde in reply.tokens:
            raise unenforceable("this JSON Schema: one of its patterns is the likely cause")
    return grammar


class _Answer:
    """How far an answer has come, over all its streams, and what the gateway has been told of it."""

    def __init__(self, request: TokenRequest, room: int, context_length: int, own_length: int) -> None:
        """`own_length` is how many of the request's ids its salt has sent before."""
        self.ids = [*request.prompt, *request.generated]  # each stream adds its tokens
        self.is_measured = False  # whether a step has said how long the images made the prompt
        self._request = request
        self._most_ids = len(self.ids) + room
        self._context_length = context_length
        self._own_length = own_length
        self._growth = 0  # of the prompt, by its images
        self._has_reported_cache = False
        self._seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self._most_ids - len(self.ids)

    def next_fields(self) -> dict[str, int]:
        """The fields that ask for the rest of it."""
        produced = len(self.ids) - len(self._request.prompt)
        return {"n_predict": self.room, "seed": resumed_seed(self._seed, produced) % bodies.RANDOM_SEED}

    def settle(self, step: Step) -> None:
        """Makes a stream's step one of the whole answer, with the right cached tokens and finish."""
        if step.prompt_tokens:
            self._growth = step.prompt_tokens - len(self._request.prompt)
            self.is_measured = True
        self._set_cached_tokens(step)
        self._set_finish(step)

    def leave_room_for(self, prompt_tokens: int) -> None:
        """Cuts the answer's room to what the context has beside a prompt that its images made this long."""
        growth = prompt_tokens - len(self._request.prompt)
        self._most_ids = min(self._most_ids, self._context_length - growth)

    def _set_cached_tokens(self, step: Step) -> None:
        """Leaves a count on the first step with tokens alone. A salted request's is of what its own salt has sent."""
        if self._has_reported_cache or not step.ids:
            step.cached_tokens = 0
            return
        if self._request.cache_salt:
            step.cached_tokens = with_images(self._own_length, self._request, self._growth)
        step.cached_tokens = min(step.cached_tokens, len(self._request.prompt) + self._growth)
        self._has_reported_cache = True

    def _set_finish(self, step: Step) -> None:
        """Ends the answer at its first stop id, which the server knows nothing of, or where its room ends."""
        for count, token in enumerate(step.ids, 1):
            if token in self._request.stop_ids:
                step.ids = step.ids[:count]
                step.scores = step.scores[:count]
                step.finish = "stop"
                return
        if self.room <= 0 and not step.finish:
            step.finish = "length"
