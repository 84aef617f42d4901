"""Parts what a model writes into reasoning, content and tool calls, as it arrives."""

import re

from msgspec import Struct

from tokenway.gateway.events import Call, Content, Event, Reasoning
from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner
from tokenway.gateway.text.formats.tool_calls import CallReader

_EVERYTHING = re.compile(r".*", re.DOTALL)


class ReasoningFormat(Struct, frozen=True):
    opener: str = "<think>"
    closer: str = "</think>"

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)


class OutputParser:
    """A block of reasoning counts only at the very start, and white space around its markers is dropped.

    Other text is held back only while it may be a call. If it turns out not to be, it is content.
    """

    def __init__(self, reasoning: ReasoningFormat | None, calls: CallReader | None, *, opened: bool = False) -> None:
        self.thinking = opened  # inside the block now
        self.thought = opened  # there is a block, or was one
        self.answering = reasoning is None  # the block has ended, or the answer began without one
        self.idle = False  # nothing is held back, and all that follows is content
        self.done = False  # the one call that was allowed is complete, and nothing after it is read
        self._events: list[Event] = []
        self._scanner = Scanner()
        self._parser = self._read_reply(reasoning, calls)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What is certain by now."""
        self._scanner.resume(self._parser, text)
        if last:
            self._scanner.resume(self._parser, "", last=True)
        events, self._events = self._events, []
        return events

    def _pass_on(self, kind: type[Event]) -> None:
        if text := self._scanner.take():
            self._events.append(kind(text))

    def _read_reply(self, reasoning: ReasoningFormat | None, calls: CallReader | None) -> Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning)
        if calls and self.answering:
            yield from self._read_answer(calls)
        self.idle = calls is None
        while not self.done:
            self._scanner.advance(_EVERYTHING)
            self._pass_on(Content)
            yield

    def _read_reasoning(self, format: ReasoningFormat) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.span(SPACE)
        if self.thinking:
            scanner.take()
        # Some models write the opener again after the template has.
        marker = yield from scanner.marker(format.opener, *[format.closer] * self.thinking)
        if marker == format.opener:
            self.thinking = self.thought = True
            yield from scanner.drop(SPACE)
        # White space at the end may turn out to stand before the closer.
        certain = re.compile(rf"[^{re.escape(format.closer[0])}]*[^{re.escape(format.closer[0])}\s]")
        while self.thinking and marker != format.closer:
            scanner.advance(certain)
            self._pass_on(Reasoning)
            if not (yield from scanner.span(SPACE)):
                return self._pass_on(Reasoning)
            marker = yield from scanner.marker(format.closer)
        self.thinking, self.answering = False, True
        if self.thought:
            yield from scanner.drop(SPACE)
        else:
            scanner.back(0)

    def _read_answer(self, calls: CallReader) -> Reading[None]:
        scanner, opener = self._scanner, calls.format.opener
        plain = re.compile(f"[^{re.escape(opener[0])}]*")
        following = yield from scanner.span(SPACE)
        at_calls = calls.needs_no_opener(following) or bool((yield from scanner.marker(opener)))
        while True:
            if at_calls:
                self.done = yield from calls.read(scanner, lambda call: self._events.append(Call(call=call)))
            if self.done:
                return
            at_marker = scanner.advance(plain)
            self._pass_on(Content)
            if not (at_marker or (yield from scanner.peek())):
                return
            at_calls = at_marker and bool((yield from scanner.marker(opener)))
