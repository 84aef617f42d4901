"""Follows one of llama-server's streams, and fills in what it leaves out.

It sends no event for a token that ends inside a character, and no logprobs with a drafted token.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from tokenway.backends.interface import Score, Step
from tokenway.backends.remote.llama_server import wire
from tokenway.backends.remote.llama_server.completions import Completions
from tokenway.backends.remote.llama_server.events import EventStream
from tokenway.backends.remote.llama_server.recovery import recover

Steps = AsyncGenerator[Step, None]


class Stream:
    """One streamed completion that goes on from `ids`, and adds its tokens to that list."""

    _events: EventStream

    def __init__(self, completions: Completions, ids: list[int], body: dict[str, Any]) -> None:
        self._completions = completions
        self._request = completions.request
        self._body = body
        self._ids = ids
        self._start = len(ids)
        self._reported = len(ids)  # the ids from here on are in no step yet
        self._scores: list[Score] = []  # of those ids
        self._cached_tokens = 0
        self._stop_type: str | None = None  # set when the stream has ended

    async def steps(self) -> Steps:
        """A step for each read. With images, one that says how long the prompt became goes before them."""
        count = self._request.top_logprobs
        n_probs = 0 if count is None else max(count, 1)  # with 0 it gives no logprob at all
        self._events = await self._completions.stream(self._ids, self._body | {"n_probs": n_probs})
        try:
            first = await self._events.peek()
            await self._completions.account_for(self._ids, first)
            if self._request.images:
                growth = first.tokens_evaluated - self._start
                yield Step(prompt_tokens=len(self._request.prompt) + growth)
            while not self._stop_type:
                async with aclosing(self._read()) as steps:
                    async for step in steps:
                        yield step
        finally:
            self._events.close()
            if len(self._ids) > self._start:
                self._completions.remember(self._ids[:-1])  # the server never read the last token

    async def _read(self) -> Steps:
        """Takes in the events that have come, and gives a step with their tokens. Others may go before it."""
        for event in await self._events.read():
            async with aclosing(self._take(event)) as steps:
                async for step in steps:
                    yield step
            if self._stop_type:
                break
        step = self._next_step()
        if self._stop_type and self._request.constraint:  # no other stream could take up the grammar
            step.finish = "stop" if self._stop_type == "eos" else "length"
        yield step

    async def _take(self, event: wire.Event) -> Steps:
        """Adds the tokens that were hidden before the event, and then its own. Gives steps only if that is slow."""
        self._cached_tokens = event.timings.cache_n
        hidden_count = self._start + event.tokens_predicted - len(self._ids) - len(event.tokens)
        if hidden_count > 0:
            spellings = self._completions.server.hidden.spellings(event.content, hidden_count, event.tokens)
            if not spellings:  # the answer was cut inside a character, or is not UTF-8
                self._events.close()
                spellings = [await self._sample_again(hidden_count)]
                event = wire.Event(stop_type="limit")
            async with aclosing(self._fill(spellings)) as signs_of_life:
                async for step in signs_of_life:
                    yield step

        self._stop_type = event.stop_type
        count = self._request.top_logprobs
        if not event.tokens:
            return
        if self._only_ends_grammar(event.tokens[0]):
            self._stop_type = "eos"
        elif count is None:
            self._ids += event.tokens
        elif event.completion_probabilities:
            self._ids += event.tokens
            self._scores.append(wire.event_score(event, count))
        else:  # a drafted token
            async with aclosing(self._fill([list(event.tokens)])) as signs_of_life:
                async for step in signs_of_life:
                    yield step
            yield self._next_step()  # at once, since the next token may take as long

    async def _fill(self, spellings: list[list[int]]) -> Steps:
        """Adds the likeliest of `spellings`, with its scores, and gives empty steps while that takes time."""
        recovery = asyncio.create_task(recover(self._completions, self._ids, spellings))
        try:
            # With every slot taken this waits, and only the stream can show that the engine lives.
            while not recovery.done():
                await asyncio.wait([recovery], timeout=1)
                if not recovery.done() and self._events.has_advanced():
                    yield Step()
        finally:
            recovery.cancel()
        recovered = recovery.result()
        self._ids += recovered.ids
        self._scores += recovered.scores

    async def _sample_again(self, count: int) -> list[int]:
        """The next `count` tokens, from a whole reply, which leaves none out."""
        if self._request.constraint:  # the server cannot take up a grammar part-way
            return []
        reply = await self._completions.whole(self._ids, self._body | {"n_predict": count})
        return list(reply.tokens)

    def _only_ends_grammar(self, token: int) -> bool:
        """Whether this is the server's own end token after a finished grammar, which is no part of the answer."""
        is_control = token in self._completions.server.vocabulary.control_ids
        return self._request.constraint is not None and is_control and token not in self._request.stop_ids

    def _next_step(self) -> Step:
        """A step with the tokens that were added since the last."""
        step = Step(self._ids[self._reported :], self._scores, cached_tokens=self._cached_tokens)
        self._reported = len(self._ids)
        self._scores = []
        return step
