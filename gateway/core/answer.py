"""One choice: runs its sequence as the steering says, and gives its events."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing

from tokenway.backends import Step
from tokenway.gateway.core.conformance import check_calls, check_constrained
from tokenway.gateway.core.draft import Draft
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.steering import steer
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.errors import renaming
from tokenway.gateway.events import Event, PromptScores, coalesce
from tokenway.gateway.fleet import StartOverError, TokenSequence


class Answer:
    def __init__(self, index: int, request: ValidRequest, model: ServedModel, sequence: TokenSequence) -> None:
        self.index, self.sequence = index, sequence
        self._request, self._model = request, model
        self._begin()

    async def events(self) -> AsyncGenerator[Event, None]:
        sequence, draft, request = self.sequence, self.draft, self._request
        ready: list[Event] = []
        with renaming(request.field_names), closing(sequence):
            while not draft.reader.finish:
                phase = self._phase
                sequence.truncate(draft.reader.tokens)
                steps = sequence.write(phase) if isinstance(phase, int) else sequence.extend(phase)
                async with aclosing(steps):
                    async for step in steps:
                        if step.prompt_scores is not None:
                            yield PromptScores(index=self.index, scores=step.prompt_scores)
                        ready = self._steer(step) if self._steering else draft.reader.read(step)
                        if request.strict_calls:
                            await check_calls(request, ready)
                        if draft.reader.finish:
                            break
                        for event in ready:
                            yield event
                        if self._phase is not phase:
                            break
        await self._check()
        for event in ready:  # with the slot already free, however slowly the client reads
            yield event

    async def whole(self) -> list[Event]:
        while True:
            try:
                async with aclosing(self.events()) as events:
                    return coalesce([event async for event in events])
            except StartOverError:
                self._begin()

    def _begin(self) -> None:
        request, asked = self._request, self.sequence.request
        self.draft = Draft(self.index, request, self._model)
        self._steering = steer(self.draft, request, asked, self._model) if request.is_steered else None
        self._phase = next(self._steering) if self._steering else asked

    async def _check(self) -> None:
        request, start, reader = self._request, self.draft.constrained_from, self.draft.reader
        if request.constraint and reader.finish != "length" and not (start is None and reader.called):
            ids = [] if start is None else self.sequence.ids[start : reader.tokens]
            await check_constrained(request, self._model.tokenizer.spell(i for i in ids if i not in request.stop_ids))

    def _steer(self, step: Step) -> list[Event]:
        """Read `step` up to the token after which the phase changes."""
        phase = self._phase
        for part in _token_by_token(step):
            self.draft.add(part)
            if self._steering and (following := next(self._steering, None)) is not None:
                self._phase = following
            else:
                self._steering = None
            if self._phase is not phase or self.draft.reader.finish:
                break
        # Tokens that the gateway wrote wait for an engine's first, so that its refusal can still be a plain error.
        may_send = self.sequence.first_step_at or self.draft.reader.finish
        return coalesce(self.draft.take_unsent()) if may_send else []


def _token_by_token(step: Step) -> Iterator[Step]:
    for position, token in enumerate(step.ids):
        yield Step([token], step.scores[position : position + 1])
    if step.finish:
        yield Step(finish=step.finish)
