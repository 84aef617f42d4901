"""Finding markers in text that arrives in pieces.

A parser is a generator that reads from a `Scanner` and is suspended whenever the text runs out. It never learns where
the pieces were cut and goes back over no more than a marker, so every cutting gives the same result, in linear time.
"""

import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

SPACE = re.compile(r"\s*")


class Scanner:
    """What has been read is held until the parser takes it, to pass on or to drop."""

    def __init__(self) -> None:
        self._piece = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def resume(self, parser: Reading[None], piece: str, *, last: bool = False) -> None:
        """Run `parser` until it has read all of `piece`."""
        self._piece, self._at, self._ended = piece, 0, last
        next(parser, None)

    def peek(self) -> Reading[str]:
        """The next character, left unread. Empty at the end of the text."""
        while self._at == len(self._piece) and not self._ended:
            yield
        return self._piece[self._at : self._at + 1]

    def step(self) -> None:
        """Read the character that `peek` gave."""
        self._held.append(self._piece[self._at])
        self._at += 1

    def advance(self, pattern: re.Pattern[str]) -> bool:
        """Read what `pattern` matches of the text at hand, without waiting. True if some is left."""
        if (match := pattern.match(self._piece, self._at)) and match.end() > self._at:
            self._held.append(match[0])
            self._at = match.end()
        return self._at < len(self._piece)

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a whole run of `characters`, and peek at what follows it."""
        while not self.advance(characters) and not self._ended:
            yield
        return self._piece[self._at : self._at + 1]

    def marker(self, *markers: str) -> Reading[str | None]:
        """Read as far as the text agrees with one of `markers`, and return that one if it is all there."""
        seen = ""
        while seen not in markers:
            character = yield from self.peek()
            seen += character
            if not character or not any(marker.startswith(seen) for marker in markers):
                return None
            self.step()
        return seen

    def mark(self) -> int:
        return len(self._held)

    def since(self, mark: int) -> str:
        return "".join(self._held[mark:])

    def back(self, mark: int) -> None:
        """Leave what was read since `mark` unread."""
        text = self.since(mark)
        del self._held[mark:]
        if len(text) > self._at:  # some came from earlier pieces
            self._piece, self._at = text + self._piece[self._at :], len(text)
        self._at -= len(text)

    def take(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def drop(self, characters: re.Pattern[str]) -> Reading[None]:
        """Forget what is held, and the run of `characters` that follows it."""
        yield from self.span(characters)
        self._held.clear()
