"""One choice: runs its sequence as the steering says, and gives its events."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing
from functools import partial

from tokenway.backends import Step
from tokenway.gateway.core.conformance import check_answer, check_calls, misfit
from tokenway.gateway.core.draft import Draft
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.steering import Phase, Steering
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import renaming
from tokenway.gateway.events import Content, Event, Finish, PromptScores, coalesce
from tokenway.gateway.fleet import StartOverError, TokenSequence

SIGN_OF_LIFE_SECONDS = 1.0


class Answer:
    def __init__(
        self, index: int, request: ValidRequest, model: ServedModel, sequence: TokenSequence, caller: Caller
    ) -> None:
        self.index, self.sequence = index, sequence
        self._request, self._model, self._caller = request, model, caller
        self._signalled_at = 0.0
        self._begin()

    async def events(self) -> AsyncGenerator[Event, None]:
        sequence, draft, request = self.sequence, self.draft, self._request
        ready: list[Event] = []
        with renaming(request.field_names), closing(sequence):
            while not draft.reader.finish:
                phase = self._phase
                sequence.truncate(draft.reader.tokens)
                async with aclosing(phase(sequence)) as steps:
                    async for step in steps:
                        if step.prompt_scores is not None:
                            yield PromptScores(index=self.index, scores=step.prompt_scores)
                        ready = self._steer(step) if self._steering else draft.reader.read(step)
                        if request.tool_forms:
                            await check_calls(request, ready, self._caller)
                        if draft.reader.finish:
                            break
                        if request.toolset and self._owes_sign_of_life(step):
                            yield Content(index=self.index)
                        for event in ready:
                            yield event
                        if self._phase is not phase:
                            break
        await self._check()
        if isinstance(finish := ready[-1], Finish):
            finish.checkpoint = sequence.checkpoint_label
        for event in ready:  # with the slot already free, however slowly the client reads
            yield event

    async def whole(self, grow: Callable[[int], None]) -> list[Event]:
        """`grow` is told how many tokens each event adds."""
        while True:
            try:
                gathered = []
                async with aclosing(self.events()) as events:
                    async for event in events:
                        gathered.append(event)
                        if event.ids:
                            grow(len(event.ids))
                return coalesce(gathered)
            except StartOverError:
                self.sequence.reset()
                self._begin()

    def _begin(self) -> None:
        request, asked = self._request, self.sequence.request
        self.draft = Draft(self.index, request, self._model)
        self._steering = Steering(self.draft, request, asked, self._model).phases() if request.is_steered else None
        self._phase: Phase = next(self._steering) if self._steering else partial(TokenSequence.extend, request=asked)

    def _owes_sign_of_life(self, step: Step) -> bool:
        """A call is sent whole, and clients give up on a stream that has only comments for minutes."""
        parser = self.draft.reader.parser
        holding = not step.ids or (parser and parser.calls and parser.in_calls and parser.calls.unfinished is not None)
        if not (holding and (began := self.sequence.first_step_at)):
            return False
        if due := time.monotonic() >= (self._signalled_at or began) + SIGN_OF_LIFE_SECONDS:
            self._signalled_at = time.monotonic()
        return due

    async def _check(self) -> None:
        request, start, reader = self._request, self.draft.constrained_from, self.draft.reader
        if request.constraint is None or reader.finish == "length" or (start is None and reader.called):
            return
        if start is None or request.form is None:
            raise misfit("the model ended its turn without the answer or the call that was asked for")
        ids = (token for token in self.sequence.ids[start : reader.tokens] if token not in request.stop_ids)
        await check_answer(request.form, self._model.tokenizer.spell(ids).decode(errors="replace"), self._caller)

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
