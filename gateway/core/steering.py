"""The phases of an answer that takes more than one request to an engine.

Each function here yields, before every token, the phase in which that token is to be made, and is resumed once the
token is in the draft. The last phase yielded holds to the end.
"""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.core.draft import Draft
from tokenway.gateway.core.drafter import held_to
from tokenway.gateway.core.forcing import ForcedCalls
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.events import Call, Content, text_of
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.schema import ToolCall

T = TypeVar("T")
Phase = Callable[[TokenSequence], AsyncGenerator[Step, None]]
Phases = Generator[Phase, None, T]

MAX_PREAMBLE = 200  # characters that a model may say ahead of a call, where the other choice is a constrained answer


class Steering:
    def __init__(self, draft: Draft, request: ValidRequest, asked: TokenRequest, model: ServedModel) -> None:
        self._draft, self._request, self._model, self._format = draft, request, model, model.format
        self._asked = replace(asked, constraint=None)
        bias = {**asked.sampling.logit_bias, **dict.fromkeys(asked.stop_ids, -100.0)}
        self._free = partial(TokenSequence.extend, request=self._asked)
        self._endless = partial(
            TokenSequence.extend, request=replace(self._asked, sampling=replace(asked.sampling, logit_bias=bias))
        )
        self._prompt = request.prompts[0].text

    def phases(self) -> Phases[None]:
        draft, request = self._draft, self._request
        thought = request.may_think and (yield from self._think())
        if draft.reader.finish:
            return
        if request.forces_calls:
            yield from self._force(self._format.calls.lead(self._prompt, thought=thought, may_think=request.may_think))
        elif request.form is None:
            yield from self._answer_freely()
        elif request.toolset and (yield from self._try_calls()):
            return
        else:
            if thought or request.opens_answer:
                yield from self._write(self._format.lead_to_answer(self._prompt, thought=thought))
            draft.reader.parser, draft.constrained_from = None, draft.reader.tokens  # all that fits is content
            yield partial(held_to, request.form, request=self._asked)

    def _think(self) -> Phases[bool]:
        """Let the model think, within its budget, and say whether it did. Under a constraint, no answer is kept."""
        draft, request, reasoning = self._draft, self._request, self._format.reasoning
        parser, budget = draft.reader.parser, request.reasoning_budget
        assert parser
        constrained = draft.withheld = request.constraint is not None
        if not constrained and budget is None:
            return False
        # A turn that ended inside the block would leave no answer to a constraint.
        yield from self._until(lambda: parser.thought or parser.answering, endless=constrained)
        if constrained and not parser.thought:
            draft.rewind(0)
        draft.withheld = False
        if not parser.thought:
            return False
        yield from self._until(
            lambda: parser.answering or (budget is not None and draft.reader.tokens >= budget), endless=constrained
        )
        if parser.thinking and constrained:
            yield from self._write(reasoning.closer.rstrip())
        elif parser.thinking:  # the answer's opener would rule out a call
            opener = "" if request.toolset else "".join(reasoning.answer_openers[:1])
            yield from self._write(reasoning.closer + reasoning.joint + opener)
        elif constrained and not draft.reader.finish:
            yield from self._take_back_overrun(reasoning.closer.strip().encode())
        return True

    def _take_back_overrun(self, closer: bytes) -> Phases[None]:
        """A token such as `>{` closes the block and runs on into the answer."""
        draft, spell = self._draft, self._model.tokenizer.spell
        ids = draft.ids[-len(closer) :]
        _, found, overrun = spell(ids).rpartition(closer)
        if found and overrun:
            draft.rewind(draft.reader.tokens - 1)
            yield from self._write(spell(ids[-1:]).removesuffix(overrun).decode(errors="replace"))

    def _answer_freely(self) -> Phases[None]:
        draft, request = self._draft, self._request
        while request.tool_forms and not draft.reader.finish:
            yield from self._watch_for_calls()
        yield from self._until(lambda: draft.reader.tokens >= request.min_tokens)
        yield self._free

    def _try_calls(self) -> Phases[bool]:
        """Let the model start freely, out of the client's sight, and take it all back unless it makes a call.

        One grammar for both calls and the answer would bar the model's own way of opening a call.
        """
        draft = self._draft
        tokens, seen, said, latest = draft.reader.tokens, len(draft.events), 0, ""
        draft.withheld = True
        while not (draft.reader.finish or draft.reader.called or said > MAX_PREAMBLE):
            yield from self._watch_for_calls()
            said += len(latest := text_of(draft.events[seen:], Content))
            seen = len(draft.events)
        draft.withheld = False
        if not draft.reader.called:
            if draft.reader.finish == "length" and latest.strip():
                return True  # a call cut short must not become an answer made up without it
            draft.rewind(tokens)
            return False
        draft.content_is_reasoning = True  # clients would parse content as the answer
        while not draft.reader.finish:
            yield from self._watch_for_calls()
        return True

    def _watch_for_calls(self) -> Phases[None]:
        """One token, or a whole run of calls. If one to a strict tool does not fit, it is made again by force."""
        draft, request, parser = self._draft, self._request, self._draft.reader.parser
        tokens, before, withheld = draft.reader.tokens, len(draft.events), draft.withheld
        yield self._endless if tokens < request.min_tokens else self._free
        if not (request.tool_forms and parser and parser.calls and parser.in_calls):
            return
        lead, draft.withheld = text_of(draft.events[before:], Content), True
        yield from self._until(lambda: not parser.in_calls)
        made = [event.call for event in draft.events[before:] if isinstance(event, Call)]
        good = next((i for i, call in enumerate(made) if request.fault_of(call)), len(made))
        name = made[good].name if good < len(made) else parser.calls.unfinished
        draft.withheld = withheld
        if name in request.tool_forms and draft.reader.finish != "length" and self._model.fleet.enforces("json_schema"):
            draft.rewind(tokens)
            yield from self._force(lead, made[:good], name)

    def _force(self, lead: str, made: Sequence[ToolCall] = (), name: str | None = None) -> Phases[None]:
        parser = self._draft.reader.parser
        assert parser
        forced = ForcedCalls(self._model, self._request, lead, parser.new_id, made, name)
        ids = (call.id for call in forced.calls)  # read only once the calls have been made
        parser.new_id, parser.parallel, phase = lambda name: next(ids, None) or forced.new_id(name), True, forced.steps
        while not self._draft.reader.finish:
            yield phase

    def _until(self, condition: Callable[[], bool], *, endless: bool = False) -> Phases[None]:
        while not (self._draft.reader.finish or condition()):
            yield self._endless if endless or self._draft.reader.tokens < self._request.min_tokens else self._free

    def _write(self, text: str) -> Phases[None]:
        ids = self._model.tokenizer.encode_continuation(text)
        phase, end = partial(TokenSequence.write, ids=ids), self._draft.reader.tokens + len(ids)
        while not self._draft.reader.finish and self._draft.reader.tokens < end:
            yield phase
