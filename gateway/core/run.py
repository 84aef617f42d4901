"""Runs a plan on the fleet. Streams and whole replies, chat and completions, all come this way."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from tokenway.backends import TokenRequest
from tokenway.gateway.core.checking import check_answer, check_calls
from tokenway.gateway.core.merging import fold, merge
from tokenway.gateway.core.model import Model
from tokenway.gateway.core.plan import Plan
from tokenway.gateway.core.sampling import seeded
from tokenway.gateway.core.steering import steer
from tokenway.gateway.fleet import Ticket
from tokenway.gateway.schema import Delta, FinishReason, Request, Usage
from tokenway.gateway.text.formats.reasoning import ReasoningSplitter
from tokenway.gateway.text.formats.tool_calls import CallParser
from tokenway.gateway.text.reader import AnswerReader

UNBOUNDED = 2**31  # the fleet clips an open-ended answer to its replica's context


class Generation:
    def __init__(self, request: Request, model: Model, plan: Plan, ticket: Ticket, headers: Mapping[str, str]) -> None:
        self._request = request
        self._model = model
        self._plan = plan
        self._ticket = ticket
        self._headers = headers
        self._count = len(plan.prompts) * request.n
        ticket.open_ended = request.max_tokens is None or request.clips_max_tokens
        ticket.affinity = plan.affinity
        self.usage = Usage(prompt_tokens=sum(len(prompt.ids) for prompt in plan.prompts))  # complete once closed
        self.first_token_at: float | None = None
        self.finishes: list[FinishReason] = []

    def deltas(self) -> AsyncGenerator[Delta, None]:
        if self._count == 1:
            return self._choice(0)
        return merge(map(self._choice, range(self._count)), self._count)

    async def whole(self) -> list[Delta]:
        by_choice: list[list[Delta]] = [[] for _ in range(self._count)]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                by_choice[delta.index].append(delta)
        return [fold(deltas) for deltas in by_choice]

    async def _choice(self, index: int) -> AsyncGenerator[Delta, None]:
        plan = self._plan
        asked, reader = self._token_request(index), self._reader(index)
        steps, choice = steer(asked, plan, self._model, self._ticket)
        cached = 0
        try:
            async for step in steps:
                cached = cached or step.cached_tokens
                if not (step.ids or step.finish or step.prompt_scores is not None):
                    continue  # only a sign of life
                if self.first_token_at is None:
                    self.first_token_at = time.monotonic()
                delta = reader.read(step)
                if choice and choice.calls and delta.finish != "length":  # clients would parse content as the answer
                    delta.reasoning, delta.content = delta.reasoning + delta.content, ""
                if delta.calls:
                    await check_calls(plan, delta.calls)
                if delta.finish:
                    break
                yield delta
        finally:
            self.usage.completion_tokens += reader.tokens
            self.usage.reasoning_tokens += reader.reasoning_tokens
            if index % self._request.n == 0:  # a prompt counts once, however many choices it has
                self.usage.cached_tokens += min(cached, len(asked.prompt))
            await steps.aclose()
        assert delta.finish, "the fleet ends every stream with a finish or an error"
        if plan.constraint and delta.finish != "length" and not (choice and choice.calls):
            await check_answer(plan.constraint, reader.text)
        self.finishes.append(delta.finish)
        yield delta

    def _token_request(self, index: int) -> TokenRequest:
        request, plan = self._request, self._plan
        prompt, choice = divmod(index, request.n)
        max_tokens = request.max_tokens
        return TokenRequest(
            prompt=plan.prompts[prompt].ids,
            max_tokens=self._model.default_max_tokens or UNBOUNDED if max_tokens is None else max_tokens,
            sampling=seeded(plan.sampling, request.seed, choice),
            stop_ids=plan.stop_ids,
            top_logprobs=request.top_logprobs,
            score_prompt_from=1 if request.echo and request.top_logprobs is not None else None,
            constraint=plan.constraint,
            step_tokens=1 if request.stream or plan.may_interrupt else self._model.pool.longest_step,
            headers=self._headers,
        )

    def _reader(self, index: int) -> AnswerReader:
        plan = self._plan
        return AnswerReader(
            index,
            self._model.tokenizer.bytes_of,
            plan.stop_ids,
            plan.stop_strings,
            ReasoningSplitter(plan.thinking) if plan.may_think else None,
            CallParser(self._model.chat.tool_format, plan.toolset) if plan.toolset else None,
            keep_text=plan.constraint is not None,
        )
