"""Chooses the phases of an answer that takes more than one request to an engine.

Each generator here yields, before every token, the phase in which that token is to be made. It is resumed once the
token is in the transcript. The last phase that is yielded goes on to the end of the answer.
"""

from collections.abc import Callable, Generator
from itertools import takewhile
from typing import TypeVar

from msgspec.structs import replace

from tokenway.gateway.core.generating.phases import Constrained, Forced, Free, Phase, Written
from tokenway.gateway.core.generating.transcript import Transcript
from tokenway.gateway.core.generating.validation import ValidRequest
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.events import Content, text_of
from tokenway.gateway.text.constraints.enforcement import Enforcement

T = TypeVar("T")
Phases = Generator[Phase, None, T]  # T is what the generator returns

MAX_PREAMBLE = 200  # characters that a model may say ahead of a call, where the other choice is a constrained answer


class Steering:
    """The plan of one answer: first its thinking, and then forced calls, a free answer or a constrained one."""

    def __init__(self, transcript: Transcript, request: ValidRequest, model: ServedModel) -> None:
        self._transcript = transcript
        self._request = request
        self._model = model
        self._prompt = request.prompts[0].text

    def phases(self) -> Phases[None]:
        request = self._request
        thought = False
        if request.may_think:
            thought = yield from self._think()
        if self._transcript.finish:
            return
        if request.forces_calls:
            lead = self._model.format.calls.lead(self._prompt, thought=thought, may_think=request.may_think)
            yield from self._stay_in(Forced(lead))
        elif request.content_constraint is None:
            yield from self._answer_freely()
        else:
            yield from self._call_or_answer(request.content_constraint, thought=thought)

    def _think(self) -> Phases[bool]:
        """Lets the model think, within its budget, and returns whether it did."""
        transcript = self._transcript
        budget = self._request.reasoning_budget
        # A turn that ended inside the block would leave no answer for a constraint.
        is_constrained = self._request.constraint is not None
        if not is_constrained and budget is None:
            return False  # nothing depends on it, so the free answer can include it

        if is_constrained:
            with transcript.withholding():
                yield from self._until(self._has_begun_thought_or_answer, may_end=False)
                if not transcript.parser.thought:
                    transcript.rewind(0)  # it has begun an answer without the constraint
        else:
            yield from self._until(self._has_begun_thought_or_answer)
        if not transcript.parser.thought:
            return False

        def has_thought_enough() -> bool:
            return transcript.parser.answering or (budget is not None and transcript.length >= budget)

        yield from self._until(has_thought_enough, may_end=not is_constrained)
        if transcript.parser.thinking:
            yield from self._close_thought(is_constrained=is_constrained)
        elif is_constrained and not transcript.finish:
            yield from self._take_back_overrun()
        return True

    def _has_begun_thought_or_answer(self) -> bool:
        parser = self._transcript.parser
        return parser.thought or parser.answering

    def _close_thought(self, *, is_constrained: bool) -> Phases[None]:
        """Writes the end of the block for a model that has used up its budget."""
        reasoning = self._model.format.reasoning
        if is_constrained:  # the next phase writes what leads to its answer or its calls
            yield from self._write(reasoning.closer.rstrip())
            return
        may_open_answer = reasoning.answer_openers and not self._request.toolset  # the opener would rule out a call
        opener = reasoning.answer_openers[0] if may_open_answer else ""
        yield from self._write(reasoning.closer + reasoning.joint + opener)

    def _take_back_overrun(self) -> Phases[None]:
        """Replaces a token such as `>{`, which closes the block and runs on into the answer, by its first part."""
        transcript = self._transcript
        spell = self._model.tokenizer.spell
        closer = self._model.format.reasoning.closer.strip().encode()
        ids = transcript.last_ids(len(closer))
        _, found, overrun = spell(ids).rpartition(closer)
        if found and overrun:
            end_of_closer = spell(ids[-1:]).removesuffix(overrun)
            transcript.rewind(transcript.length - 1)
            yield from self._write(end_of_closer.decode(errors="replace"))

    def _answer_freely(self) -> Phases[None]:
        """Lets the model write. Only `min_tokens` and strict tools need watching."""
        transcript = self._transcript
        while self._request.tool_constraints and not transcript.finish:
            yield from self._next_token_or_calls()
        yield from self._until(lambda: transcript.length >= self._request.min_tokens)
        yield Free()

    def _call_or_answer(self, constraint: Enforcement, *, thought: bool) -> Phases[None]:
        """Gets an answer under the constraint, unless the model may call a tool and does."""
        transcript = self._transcript
        if self._request.toolset:
            is_calling = yield from self._try_calls()
            if is_calling:
                return
        if thought or self._request.opens_answer:
            yield from self._write(self._model.format.lead_to_answer(self._prompt, thought=thought))
        transcript.begin_constrained_content()
        yield Constrained(replace(constraint.enforced, start=transcript.length))

    def _try_calls(self) -> Phases[bool]:
        """Lets the model start freely, out of the client's sight. Returns False, with all taken back, unless it calls.

        One grammar for both calls and the answer would bar the model's own way of opening a call.
        """
        transcript = self._transcript
        start = transcript.length
        preamble = 0  # characters
        latest_content = ""
        with transcript.withholding():
            while not (transcript.finish or transcript.has_called or preamble > MAX_PREAMBLE):
                events_before = len(transcript.events)
                yield from self._next_token_or_calls()
                latest_content = text_of(transcript.events[events_before:], Content)
                preamble += len(latest_content)

        if transcript.has_called:
            transcript.send_content_as_reasoning()  # clients would parse content as the constrained answer
            while not transcript.finish:
                yield from self._next_token_or_calls()
            return True
        if transcript.finish == "length" and latest_content.strip():
            return True  # a call cut short must not become an answer made up without it
        transcript.rewind(start)
        return False

    def _next_token_or_calls(self) -> Phases[None]:
        """Reads one token. If that opens calls and some tool is strict, it reads them all before any is sent.

        A call to a strict tool that does not fit is taken back, and made again by force.
        """
        transcript = self._transcript
        request = self._request
        start = transcript.length
        events_before = len(transcript.events)
        yield self._free()
        if not (request.tool_constraints and transcript.parser.in_calls):
            return

        lead = text_of(transcript.events[events_before:], Content)
        with transcript.withholding():
            yield from self._until(lambda: not transcript.parser.in_calls)
        calls = transcript.calls_since(events_before)
        fitting = list(takewhile(lambda call: not request.fault_of(call), calls))
        misfit = calls[len(fitting)].name if len(fitting) < len(calls) else transcript.unfinished_call
        can_force = transcript.finish != "length" and self._model.fleet.enforces("json_schema")
        if misfit in request.tool_constraints and can_force:
            transcript.rewind(start)
            yield from self._stay_in(Forced(lead, fitting, misfit))

    def _write(self, text: str) -> Phases[None]:
        transcript = self._transcript
        phase = Written(transcript.length, self._model.tokenizer.encode_continuation(text))
        while not transcript.finish and transcript.length < phase.start + len(phase.ids):
            yield phase

    def _until(self, condition: Callable[[], bool], *, may_end: bool = True) -> Phases[None]:
        """Lets the model write freely until the condition is met, or the answer ends."""
        while not (self._transcript.finish or condition()):
            yield self._free(may_end=may_end)

    def _stay_in(self, phase: Phase) -> Phases[None]:
        while not self._transcript.finish:
            yield phase

    def _free(self, *, may_end: bool = True) -> Free:
        return Free(may_end and self._transcript.length >= self._request.min_tokens)
