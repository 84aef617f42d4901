"""One choice's token steps to its deltas: text, stop strings, reasoning, tool calls and logprob entries."""

from collections import deque
from collections.abc import Mapping, Sequence

from tokenway.backends import Step
from tokenway.gateway.schema import Delta, Entry, FinishReason
from tokenway.gateway.text.formats.reasoning import ReasoningSplitter
from tokenway.gateway.text.formats.tool_calls import CallParser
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
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
        *,
        keep_text: bool = False,
    ) -> None:
        self._index = index
        self._detokenizer = Detokenizer(bytes_of)
        self._stop_ids = stop_ids
        self._stops = StopMatcher(stop_strings) if stop_strings else None
        self._reasoning = reasoning
        self._calls = calls
        self._called = False
        self._entries: deque[Entry] = deque()  # of tokens that may yet turn out to be inside a stop string
        self._kept: list[str] | None = [] if keep_text else None
        self.tokens = 0
        self.reasoning_tokens = 0

    @property
    def text(self) -> str:
        """With `keep_text`, all that followed the reasoning, tool calls included."""
        return "".join(self._kept or ())

    def read(self, step: Step) -> Delta:
        delta = Delta(self._index, prompt_scores=step.prompt_scores)
        stops = self._stops
        finish = step.finish
        used = 0
        for token_id in step.ids:
            used += 1
            self.tokens += 1
            if token_id in self._stop_ids:
                finish = "stop"
                break
            text, offset = self._detokenizer.add(token_id)
            if step.scores:
                self._entries.append(Entry(token_id, step.scores[used - 1], offset))
            if not (stops or self._reasoning or self._calls) and self._kept is None:
                delta.content += text
                continue
            self._sort(stops.feed(text) if stops else text, delta)
            if (stops and stops.matched) or (self._calls and self._calls.done):
                finish = "stop"
                break
        delta.ids = step.ids[:used]
        if finish:
            self._finish(finish, delta)
        if self._entries:
            delta.entries = self._release_entries(finished=finish is not None)
        return delta

    def _sort(self, text: str, delta: Delta) -> None:
        if self._reasoning:
            was_thinking = self._reasoning.thinking
            thought, text = self._reasoning.feed(text)
            delta.reasoning += thought
            if was_thinking or self._reasoning.thinking:
                self.reasoning_tokens = self.tokens
            if self._reasoning.done:
                self._reasoning = None
        self._say(text, delta)

    def _say(self, text: str, delta: Delta) -> None:
        if self._kept is not None:
            self._kept.append(text)
        if self._calls:
            text, calls = self._calls.feed(text)
            if calls:
                delta.calls, self._called = [*delta.calls, *calls], True
        delta.content += text

    def _finish(self, finish: FinishReason, delta: Delta) -> None:
        stops = self._stops
        if not stops:
            self._sort(self._detokenizer.flush(), delta)
        elif not stops.matched:
            self._sort(stops.feed(self._detokenizer.flush()) + stops.flush(), delta)
        if stops and stops.matched:
            finish, delta.stop_string = "stop", stops.matched
        if self._reasoning:
            thought, text = self._reasoning.flush()
            delta.reasoning += thought
            self._say(text, delta)
        if self._calls:
            text, calls = self._calls.flush()
            delta.content += text
            delta.calls = [*delta.calls, *calls]
        delta.finish = "tool_calls" if finish == "stop" and (self._called or delta.calls) else finish

    def _release_entries(self, *, finished: bool) -> list[Entry]:
        stops, held = self._stops, self._entries
        if not stops or (finished and not stops.matched):
            released = list(held)
            held.clear()
            return released
        released = []
        while held and held[0].offset < stops.released:
            released.append(held.popleft())
        return released
