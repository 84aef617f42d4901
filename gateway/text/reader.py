"""One choice's tokens to its events: text, stop strings, reasoning, tool calls and logprob entries."""

from collections import deque
from collections.abc import Mapping, Sequence

from tokenway.backends import Score, Step
from tokenway.gateway.events import Call, Content, Entry, Event, Finish, FinishReason, coalesce
from tokenway.gateway.text.formats.output import OutputParser
from tokenway.gateway.text.tokens.detokenizer import Detokenizer
from tokenway.gateway.text.tokens.stop_strings import StopMatcher


class AnswerReader:
    """It goes token by token, so the answer is the same however the engine groups tokens into steps."""

    def __init__(
        self,
        index: int,
        bytes_of: Mapping[int, bytes],
        stop_ids: frozenset[int],
        stop_strings: Sequence[str] = (),
        parser: OutputParser | None = None,
    ) -> None:
        self.parser = parser  # None once all that follows is content
        self.tokens = 0
        self.reasoning_tokens = 0
        self.called = False
        self.finish: FinishReason | None = None
        self._index = index
        self._detokenizer = Detokenizer(bytes_of)
        self._stop_ids = stop_ids
        self._stops = StopMatcher(stop_strings) if stop_strings else None
        self._entries: deque[Entry] = deque()  # of tokens that may yet turn out to be inside a stop string

    def read(self, step: Step) -> list[Event]:
        if self.parser or self._stops or not self._stop_ids.isdisjoint(step.ids):
            events: list[Event] = []
            for position, token in enumerate(step.ids):
                if not self.finish:
                    events += self._read_token(token, step.scores[position] if step.scores else None)
            events = coalesce(events) if len(events) > 1 else events
        else:
            events = [self._read_plain(step)] if step.ids else []
        if step.finish and not self.finish:
            events += self._end(step.finish)
        return events

    def _read_plain(self, step: Step) -> Event:
        """Most tokens come this way."""
        self.tokens += len(step.ids)
        add = self._detokenizer.add
        if len(step.ids) == 1:
            text, offset = add(step.ids[0])
            entries = [Entry(step.ids[0], step.scores[0], offset)] if step.scores else ()
            return Content(text, step.ids, entries, self._index)
        texts, offsets = zip(*map(add, step.ids), strict=True)
        return Content("".join(texts), step.ids, list(map(Entry, step.ids, step.scores, offsets)), self._index)

    def _read_token(self, token: int, score: Score | None) -> list[Event]:
        self.tokens += 1
        if token in self._stop_ids:
            return [Content("", [token], index=self._index), *self._end("stop")]
        text, offset = self._detokenizer.add(token)
        if score:
            self._entries.append(Entry(token, score, offset))
        events = self._events(text)
        events[0].ids = [token]
        if (self._stops and self._stops.matched) or (self.parser and self.parser.done):
            events += self._end("stop")
        elif self.parser and self.parser.idle:
            self.parser = None
        return events

    def _end(self, reason: FinishReason) -> list[Event]:
        stops = self._stops
        events = [] if stops and stops.matched else self._events(self._detokenizer.flush(), last=True)
        matched = stops.matched if stops else None
        reason = "stop" if matched else reason
        self.finish = "tool_calls" if reason == "stop" and self.called else reason
        return [*events, Finish(index=self._index, reason=self.finish, stop_string=matched)]

    def _events(self, text: str, *, last: bool = False) -> list[Event]:
        """At least one, and the first has the entries that are certain by now."""
        parser, stops = self.parser, self._stops
        if stops:
            text = stops.feed(text, last=last)
        if parser:
            was_thinking = parser.thinking
            events = parser.feed(text, last=last) or [Content()]
            if was_thinking or parser.thinking:
                self.reasoning_tokens = self.tokens
        else:
            events = [Content(text)]
        for event in events:
            event.index = self._index
            self.called |= type(event) is Call
        if held := self._entries:
            unsure = stops and (stops.matched or not last)
            count = sum(entry.offset < stops.released for entry in held) if unsure and stops else len(held)
            events[0].entries = [held.popleft() for _ in range(count)]
        return events
