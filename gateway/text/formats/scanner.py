"""Finding markers in text that arrives in pieces.

A parser is a generator that reads from a `Scanner` and is suspended whenever the text runs out. It never learns where
the pieces were cut and goes back over any text only a few times. So every cutting gives the same result, in linear
time.
"""

import re
from collections.abc import Generator
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

SPACE = re.compile(r"\s*")
EVERYTHING = re.compile(r".*", re.DOTALL)


class Scanner:
    """What has been read is held until the parser takes it, to pass on or to drop."""

    def __init__(self) -> None:
        self._piece = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []
        self.unsettled = 0  # characters that have come, and have not been taken or dropped
        self.is_cut = False  # the text ended because its tokens ran out, and not because the model had done
        self.has_run_out = False  # a parser has looked for more at the end of the text. It may reset this

    def resume(self, parser: Reading[None], piece: str, *, last: bool = False) -> None:
        """Run `parser` until it has read all of `piece`."""
        self._piece, self._at, self._ended = piece, 0, last
        self.unsettled += len(piece)
        next(parser, None)

    def peek(self) -> Reading[str]:
        """The next character, left unread. Empty at the end of the text."""
        while self._at == len(self._piece) and not self._ended:
            yield
        self.has_run_out |= self._at == len(self._piece)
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
        self.has_run_out |= self._at == len(self._piece)
        return self._piece[self._at : self._at + 1]

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a whole run of `characters`, and return it."""
        start = self.mark()
        yield from self.span(characters)
        return self.since(start)

    def is_at_end(self) -> Reading[bool]:
        """Whether nothing but white space is left. It reads nothing."""
        mark = self.mark()
        following = yield from self.span(SPACE)
        self.back(mark)
        return not following

    def exactly(self, text: str) -> Reading[bool]:
        """Read `text`, or else nothing."""
        mark = self.mark()
        while text and (yield from self.peek()):
            at_hand = self._piece[self._at : self._at + len(text)]
            if not text.startswith(at_hand):
                break
            self._held.append(at_hand)
            self._at, text = self._at + len(at_hand), text[len(at_hand) :]
        if text:
            self.back(mark)
        return not text

    def marker(self, *markers: str) -> Reading[bool]:
        """Read the first of `markers` that is there, with any white space before and between its words."""
        mark = len(self._held)
        for marker in markers:
            for word in marker.split():
                following = yield from self.span(SPACE)
                if following != word[0] or not (yield from self.exactly(word)):
                    self.back(mark)
                    break
            else:
                return True
        return False

    def sees(self, *markers: str) -> Reading[bool]:
        """As `marker`, but it is left unread."""
        mark = self.mark()
        found = yield from self.marker(*markers)
        self.back(mark)
        return found

    def until(self, marker: str, characters: re.Pattern[str], most: int) -> Reading[str | None]:
        """Read up to `most` of `characters`, white space aside, and then `marker`. Returns what came before it."""
        start = self.mark()
        for _ in range(most + 1):
            end = self.mark()
            if (yield from self.marker(marker)):
                return self.since(start, end)
            if not characters.fullmatch((yield from self.span(SPACE))):
                break
            self.step()
        return None

    def mark(self) -> int:
        return len(self._held)

    def since(self, mark: int, until: int | None = None) -> str:
        return "".join(self._held[mark:until])

    def back(self, mark: int) -> None:
        """Leave what was read since `mark` unread."""
        if mark >= len(self._held):
            return
        text = self.since(mark)
        del self._held[mark:]
        if len(text) > self._at:  # some came from earlier pieces
            self._piece, self._at = text + self._piece[self._at :], len(text)
        self._at -= len(text)

    def take(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        self.unsettled -= len(text)
        return text

    def take_all(self) -> str:
        """Takes what is held, and the rest of the text at hand."""
        text = "".join(self._held) + self._piece[self._at :]
        self._held.clear()
        self._at = len(self._piece)
        self.unsettled = 0
        return text

    def drop(self, characters: re.Pattern[str]) -> Reading[None]:
        """Forget what is held, and the run of `characters` that follows it."""
        yield from self.span(characters)
        self.take()


@cache
def run_without(characters: str) -> re.Pattern[str]:
    """The pattern for a run that has none of these characters."""
    return re.compile(f"[^{re.escape(characters)}]*") if characters else EVERYTHING
