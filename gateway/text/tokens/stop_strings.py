"""Cuts a stream of text at a stop string, without letting any part of one through."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back no more than the longest stop string, so the cost is linear in the length of the reply."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.released = 0  # characters let through so far
        self.matched: str | None = None

    def feed(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            cut, self.matched = min(found)
            self._held = ""
        else:
            cut = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
            self._held = text[cut:]
        self.released += cut
        return text[:cut]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
