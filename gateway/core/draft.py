"""An answer as far as it has been read, whose unsent end can be taken back."""

from collections.abc import Mapping

from tokenway.backends import Step
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.events import Content, Event, Reasoning
from tokenway.gateway.text.reader import AnswerReader
from tokenway.gateway.text.tokens.stop_strings import StopMatcher
from tokenway.gateway.text.tokens.token_bytes import WithoutTokens


class Draft:
    def __init__(self, index: int, request: ValidRequest, model: ServedModel) -> None:
        self.withheld = False  # its events may yet be taken back, so none is sent
        self.content_is_reasoning = False
        self.constrained_from: int | None = None  # the token at which the request's constraint took hold
        self.events: list[Event] = []  # of the tokens that were added
        self._index, self._request, self._model = index, request, model
        self._steps: list[Step] = []
        self._sent = 0
        self.reader = self._new_reader()

    @property
    def ids(self) -> list[int]:
        return [token for step in self._steps for token in step.ids]

    def add(self, step: Step) -> None:
        """`step` holds one token, or only a finish."""
        self._steps.append(step)
        self.events += self.reader.read(step)

    def rewind(self, tokens: int) -> None:
        """A parser cannot go back, so a new one reads the tokens that stay."""
        self.reader, self._steps = self._new_reader(), self._steps[:tokens]
        self.events = [event for step in self._steps for event in self.reader.read(step)]

    def take_unsent(self) -> list[Event]:
        if self.withheld:
            return []
        events, self._sent = self.events[self._sent :], len(self.events)
        return [*map(_as_reasoning, events)] if self.content_is_reasoning else events

    def _new_reader(self) -> AnswerReader:
        request, tokenizer, parser = self._request, self._model.tokenizer, None
        if request.may_think or request.toolset or request.opens_answer:
            parser = self._model.format.parser(
                request.toolset,
                may_think=request.may_think,
                opened=request.thinking,
                earlier_calls=request.earlier_calls,
            )
        bytes_of: Mapping[int, bytes] = tokenizer.bytes_of
        if request.hides_control_tokens:
            bytes_of = WithoutTokens(
                bytes_of, tokenizer.control_ids.difference(parser.stand_ins.by_id if parser else ())
            )
        stops = (
            StopMatcher(request.stop_strings, keeps_match=request.keeps_stop_string) if request.stop_strings else None
        )
        return AnswerReader(
            self._index, bytes_of, request.stop_ids, stops, parser, request.min_tokens, request.every_entry
        )


def _as_reasoning(event: Event) -> Event:
    is_text = type(event) is Content and event.text
    return Reasoning(event.text, event.ids, event.entries, event.index) if is_text else event
