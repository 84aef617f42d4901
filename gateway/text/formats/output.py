"""Parts what a model writes into reasoning, content and tool calls, as it arrives."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from msgspec.structs import asdict

from tokenway.gateway.events import Call, Content, Event, Reasoning
from tokenway.gateway.schema import ToolCall, Toolset
from tokenway.gateway.text.formats.calls import CallReader, Found
from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner
from tokenway.gateway.text.formats.stand_ins import ORDINARY, StandIns
from tokenway.gateway.text.formats.syntax import CallSyntax, ReasoningFormat
from tokenway.gateway.text.tokens.control_tokens import ControlTokens


class OutputSyntax:
    """A model's formats, with stand-ins for the control tokens of its vocabulary."""

    def __init__(self, reasoning: ReasoningFormat, calls: Sequence[CallSyntax], controls: ControlTokens) -> None:
        self.stand_ins = StandIns(controls, [*reasoning.markers, *(marker for it in calls for marker in it.markers)])
        self.reasoning = ReasoningFormat(**{name: self._marked(text) for name, text in asdict(reasoning).items()})
        self.calls = [CallSyntax(**{name: self._marked(text) for name, text in asdict(it).items()}) for it in calls]
        self.call_starts = "".join(syntax.opener[0] for syntax in self.calls if not syntax.at_start)
        # These count even in an answer that had no opener. One that could be XML does not.
        self.lone_closers = tuple(closer for closer in self.reasoning.answer_closers if not closer.startswith("</"))

    def _marked(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._marked, value))
        return self.stand_ins.put_into(value) if isinstance(value, str) else value


class OutputParser:
    """Text is held back only while it may be a marker or a call. If it turns out not to be, it is passed on.

    Reasoning counts only where a message begins, and white space around its markers is dropped.
    """

    def __init__(
        self,
        syntax: OutputSyntax,
        toolset: Toolset | None,
        new_id: Callable[[str], str],
        *,
        may_think: bool = True,
        opened: bool = False,  # the prompt has opened a block of reasoning
    ) -> None:
        self.thinking = opened  # inside a block now
        self.thought = opened  # there is a block, or was one
        self.answering = not may_think  # the block has ended, or the answer began without one
        self.in_calls = False  # what is being read is calls, or may be
        self.idle = False  # nothing is held back, and all that follows is content
        self.done = False  # the one call that was allowed is complete, and nothing after it is read
        self.stand_ins = syntax.stand_ins
        self._new_id = new_id
        self._given_ids: deque[str] = deque()
        self._format, self._may_think = syntax.reasoning, may_think
        self._lone_closers = syntax.lone_closers
        self._scanner = Scanner()
        self.calls = CallReader(self._scanner, syntax.calls, toolset, self.stand_ins.restore) if toolset else None
        self._call_starts = syntax.call_starts if toolset else ""
        self._parallel = bool(toolset and toolset.parallel)
        self._events: list[Event] = []
        self._reading = self._read_reply()

    @property
    def unsettled(self) -> int:
        """How many characters are held back."""
        return self._scanner.unsettled

    def expect_calls(self, ids: Iterable[str]) -> None:
        """The calls that follow are written by the gateway. All of them are read, and they get these ids."""
        self._given_ids.extend(ids)
        self._parallel = True

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What is certain by now."""
        self._scanner.resume(self._reading, text)
        if last and not self.idle:
            self._scanner.resume(self._reading, "", last=True)
        if self.idle and not self.done and (rest := self._scanner.take_all()):
            self._events.append(Content(self.stand_ins.restore(rest)))
        events, self._events = self._events, []
        return events

    def _pass_on(self, kind: type[Event]) -> None:
        if text := self._scanner.take():
            self._events.append(kind(self.stand_ins.restore(text)))

    def _add_call(self, call: Found) -> None:
        name, arguments = call
        call_id = self._given_ids.popleft() if self._given_ids else self._new_id(name)
        self._events.append(Call(call=ToolCall(name, arguments, call_id)))
        self.done = not self._parallel

    def _read_reply(self) -> Reading[None]:
        scanner, format = self._scanner, self._format
        if self._may_think and (yield from self._read_reasoning()):
            return
        while not self.done:
            if format.joint and (yield from scanner.marker(format.joint)):
                scanner.take()
                if self._may_think and (yield from self._read_reasoning()):
                    return
            elif not (yield from self._read_message()):
                return

    def _read_reasoning(self) -> Reading[bool]:
        """A block, if there is one here. True if the reply ends inside it."""
        # Some models write the opener again after the template has.
        if (yield from self._scanner.marker(self._format.opener)) or self.thinking:
            self.thinking = self.thought = True
            yield from self._scanner.drop(SPACE)
            if not (yield from self._read_block()):
                return True
            self.thinking, self.answering = False, True
            yield from self._scanner.drop(SPACE)
        self.answering = True
        return False

    def _read_block(self) -> Reading[bool]:
        scanner, closer = self._scanner, self._format.closer
        # A model may go straight on to its answer. Ordinary text that looks like that is only a thought.
        answers = [opener for opener in self._format.answer_openers if not ORDINARY.match(opener)]
        starts = closer.lstrip()[0] + self._call_starts + "".join(opener[0] for opener in answers)
        certain = _run_without(starts, ending_in_text=True)  # white space may turn out to stand before the closer
        while True:
            scanner.advance(certain)
            self._pass_on(Reasoning)
            if not (following := (yield from scanner.span(SPACE))):
                self._pass_on(Reasoning)
                return False
            if following in starts:
                if (yield from scanner.marker(closer)) or (yield from scanner.sees(*answers)):
                    return True
                mark = scanner.mark()
                yield from self._read_calls_in_block()
                if scanner.mark() == mark and (yield from scanner.peek()):
                    scanner.step()

    def _read_calls_in_block(self) -> Reading[None]:
        """A model may think about a call. It means it only if the reply ends there, with the block still open."""
        calls: list[Found] = []
        while self.calls:
            count = len(calls)
            for item in self.calls.read(at_start=False):
                if item is None:
                    yield
                elif isinstance(item, tuple):
                    calls.append(item)
            if len(calls) == count:
                break
        if self.calls:
            mark, whole, self.calls.unfinished = self._scanner.mark(), self.calls.unfinished is None, None
            if calls and whole and not (yield from self._scanner.span(SPACE)):
                self._scanner.take()
                for call in calls if self._parallel else calls[:1]:
                    self._add_call(call)
            else:
                self._scanner.back(mark)

    def _read_message(self) -> Reading[bool]:
        """Content and calls. False if the reply ends with them."""
        scanner, format = self._scanner, self._format
        if format.answer_openers and (yield from scanner.marker(*format.answer_openers)):
            scanner.take()
            if not format.joint:
                yield from scanner.drop(SPACE)
            closers, at_start = format.answer_closers, False
        else:
            closers, at_start = self._lone_closers, True
        if self.calls:
            yield from self._read_calls(self.calls, at_start=at_start)
        if not (closers or self._call_starts):
            self.idle = True
            return False
        plain = _run_without(self._call_starts + "".join(closer.lstrip()[0] for closer in closers))
        while not self.done:
            at_marker = scanner.advance(plain)
            self._pass_on(Content)
            if not (yield from scanner.peek()):
                break
            if at_marker and (yield from scanner.marker(*closers)):
                scanner.take()
                return True
            if at_marker and not (self.calls and (yield from self._read_calls(self.calls, at_start=False))):
                scanner.step()
        return False

    def _read_calls(self, reader: CallReader, *, at_start: bool) -> Reading[bool]:
        """Runs of calls, for as long as they follow one another. True if anything was read."""
        scanner, read, again = self._scanner, False, True
        self.in_calls = True
        while again:
            again, mark = False, scanner.mark()
            for item in reader.read(at_start=at_start):
                if item is None:
                    yield
                    continue
                scanner.take()
                read = again = True
                if isinstance(item, tuple):
                    self._add_call(item)
                    if self.done:
                        return True
            if reader.unfinished is not None and scanner.mark() > (0 if again else mark):
                read, again = True, False
        self.in_calls = False
        return read


@cache
def _run_without(characters: str, *, ending_in_text: bool = False) -> re.Pattern[str]:
    others = re.escape(characters)
    return re.compile(rf"[^{others}]*[^{others}\s]" if ending_in_text else f"[^{others}]*")
