"""Streams an answer from vLLM. Every token passes through here, by one generator and two method calls."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tokenway.backends.causes import Cause
from tokenway.backends.interface import EngineError, Score, Step, TokenRequest
from tokenway.backends.remote.client import EventSplitter
from tokenway.backends.remote.engine import RemoteEngine, resumed_seed
from tokenway.backends.remote.errors import malformed_event
from tokenway.backends.remote.vllm import token_route, wire
from tokenway.backends.remote.vllm.features import Features
from tokenway.backends.remote.vllm.sampling import check_sampling, sampling_fields, speculative_fields


async def stream(
    engine: RemoteEngine, features: Features, request: TokenRequest, route: str, grammar: wire.Grammar | None = None
) -> AsyncGenerator[Step, None]:
    """The answer to `request`, by way of `route`.

    For some models vLLM adds stop ids of its own, whatever the request says. Those end no answer, so one answer can
    take several streams.
    """
    check_sampling(request)
    answer = _Answer(request, engine.room(request), engine.context_length)
    sampling = sampling_fields(request, engine.spec.vocabulary.size, grammar)
    if features.speculates:
        sampling |= speculative_fields(request, takes_top_k=not features.speculates_on_cpu)

    while answer.room > 0:
        body = _next_body(engine.served_name, route, answer, sampling)
        reader = _Reader(answer, body)
        response = await engine.open(route, body, request.headers)
        try:
            while data := await response.read():
                for step in reader.feed(data):
                    yield step
        finally:
            response.release()
        for step in reader.last_steps():
            yield step
            if step.finish:
                return
    yield Step(finish="length")


class _Answer:
    """How far an answer has come, over all its streams."""

    def __init__(self, request: TokenRequest, room: int, context_length: int) -> None:
        self.request = request
        self.ids = [*request.prompt, *request.generated]
        self.prompt_tokens = len(request.prompt)
        self.is_measured = not request.images  # whether `prompt_tokens` is as vLLM counts
        self.cached_tokens = 0
        self._most_ids = len(self.ids) + room
        self._context_length = context_length

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self._most_ids - len(self.ids)

    def measure(self, expanded_ids: Sequence[int] | None) -> None:
        """Takes note of how much longer the images made the prompt, which leaves that much less of the context."""
        if not expanded_ids:
            raise EngineError("the engine did not say how long the prompt became")
        growth = len(expanded_ids) - len(self.ids)
        self.prompt_tokens += growth
        self._most_ids = min(self._most_ids, self._context_length - growth)
        self.is_measured = True


def _next_body(model: str | None, route: str, answer: _Answer, sampling: dict[str, Any]) -> dict[str, Any]:
    """The body that asks for the rest of the answer."""
    request = answer.request
    sampling = sampling | {"max_tokens": answer.room}
    if "min_tokens" in sampling:
        sampling["min_tokens"] = answer.room
    if request.sampling.seed is not None:
        produced = len(answer.ids) - len(request.prompt)
        sampling["seed"] = resumed_seed(request.sampling.seed, produced)
    if route == wire.GENERATE:
        return token_route.stream_body(model, answer.ids, request, sampling)
    return wire.stream_body(route, model, answer.ids, request.cache_salt, sampling)


class _Reader:
    """Turns the bytes of one stream into steps, and adds their tokens to the answer."""

    def __init__(self, answer: _Answer, body: dict[str, Any]) -> None:
        self._answer = answer
        self._body = body
        self._top_logprobs = answer.request.top_logprobs
        self._splitter = EventSplitter()
        self._ids: list[int] = []  # read, and in no step yet
        self._scores: list[Score] = []
        self._finish: str | None = None
        self._versions: list[wire.WeightVersion] | None = None

    def feed(self, data: bytes) -> list[Step]:
        """The steps that `data` completes. The usage follows the finish, so the last tokens wait for `last_steps`."""
        steps = []
        try:
            for event in self._splitter.feed(data):
                if self._finish and b"[DONE]" in event:
                    continue
                chunk = wire.decode_chunk(event)
                if chunk.error:
                    raise wire.ERRORS.classify(chunk.error.code, event.decode(), self._body)
                if not self._answer.is_measured and chunk.choices:
                    self._answer.measure(chunk.prompt_token_ids)
                    steps.append(Step(prompt_tokens=self._answer.prompt_tokens))
                self._read(chunk)
        except ValueError as error:
            raise malformed_event(error) from None

        if self._ids and not self._finish:
            self._answer.ids += self._ids
            steps.append(Step(self._ids, self._scores))
            self._ids = []
            self._scores = []
        return steps

    def _read(self, chunk: wire.Chunk) -> None:
        count = self._top_logprobs
        for choice in chunk.choices:
            self._ids += choice.token_ids
            self._finish = choice.finish_reason
            self._versions = choice.weight_versions
            if count is not None and choice.logprobs:
                self._scores += choice.logprobs.scores(count)
        if count is not None and len(self._scores) != len(self._ids):
            raise EngineError("the engine sent a token without its logprob")
        if chunk.usage and chunk.usage.prompt_tokens_details:
            cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens or 0
            self._answer.cached_tokens = min(cached_tokens, self._answer.prompt_tokens)

    def last_steps(self) -> list[Step]:
        """The steps that are left when the stream has ended. The last has a finish, unless the answer goes on."""
        if self._finish not in ("stop", "length") or not self._ids:
            message = f"the stream ended before its last token ({self._finish or 'no finish'})"
            raise EngineError(message, cause=Cause.BROKE_OFF)
        self._answer.ids += self._ids
        last = Step(self._ids, self._scores)

        request = self._answer.request
        if self._finish == "length":
            last.finish = "length"
        elif self._ids[-1] in request.stop_ids:
            last.finish = "stop"
        elif request.constraint:  # a finished grammar ends on the engine's own EOS, which is no part of the answer
            last.ids = self._ids[:-1]
            last.finish = "stop"
        if last.finish:
            last.cached_tokens = self._answer.cached_tokens

        if not self._versions:
            return [last]
        *earlier, latest = self._versions  # there are several if the weights changed under this answer
        last.weight_version = latest.version
        return [*(Step(weight_version=weights.version) for weights in earlier), last]
