"""Cuts a stream of text at a stop string, without letting any part of one through."""

from bisect import bisect_right
from collections.abc import Sequence


class StopMatcher:
    """Holds back no more than the longest stop string and a token, so the cost is linear in the length of the reply."""

    def __init__(self, stops: Sequence[str], *, keeps_match: bool = False) -> None:
        self._stops, self._keeps_match = stops, keeps_match
        self._starts: list[int] = []  # of the pieces in `held`
        self.held = ""  # once one has matched: all from the cut on
        self.matched: str | None = None

    def feed(self, piece: str, *, last: bool = False) -> str:
        """A piece is held back whole, so that a token's text and its entry leave together."""
        self._starts.append(len(self.held))
        text = self.held + piece
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            cut, self.matched = min(found)
            cut += len(self.matched) * self._keeps_match
        else:
            earliest = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
            cut = earliest if earliest == len(text) else self._starts[bisect_right(self._starts, earliest) - 1]
        self.held, self._starts = text[cut:], [start - cut for start in self._starts if cut <= start < len(text)]
        return text[:cut]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
