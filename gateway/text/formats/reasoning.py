"""Parts a streamed reply into its `<think>` block and its answer."""

import re

from tokenway.gateway.text.formats.scanner import SPACE, Reading, Scanner, drain

OPEN = "<think>"
CLOSE = "</think>"

_SURELY_REASONING = re.compile(r"[^<]*[^<\s]")  # white space at the end may turn out to stand before the tag
_EVERYTHING = re.compile(r".*", re.DOTALL)


def opens_reasoning(prompt_text: str) -> bool:
    """Whether the template has already written the opening tag."""
    return prompt_text.rstrip().endswith(OPEN)


class ReasoningSplitter:
    """A block counts only at the very start of the reply. White space around its tags is dropped."""

    def __init__(self, opened: bool) -> None:
        self.thinking = opened  # inside the block now
        self.closed = False  # the block has ended, or the answer began without one
        self.done = False  # nothing is held back, and all that follows is content
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._scanner = Scanner()
        self._parser = self._read_reply()

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are certain by now."""
        if self.done:
            return "", text
        self._scanner.resume(self._parser, text)
        return drain(self._reasoning), drain(self._content)

    def flush(self) -> tuple[str, str]:
        """Whatever was held back, once the reply has ended."""
        self._scanner.resume(self._parser, "", last=True)
        return drain(self._reasoning), drain(self._content)

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.span(SPACE)
        if self.thinking:
            scanner.take()
        # Some models write the opening tag again after the template has.
        tag = yield from (scanner.marker(OPEN, CLOSE) if self.thinking else scanner.marker(OPEN))
        if tag == OPEN:
            self.thinking = True
            yield from self._drop_tag()
        if self.thinking and tag != CLOSE and not (yield from self._read_block()):
            return
        had_block, self.thinking, self.closed = self.thinking, False, True
        if had_block:
            yield from self._drop_tag()
        scanner.advance(_EVERYTHING)
        self._content.append(scanner.take())
        self.done = True

    def _read_block(self) -> Reading[bool]:
        """False if the reply ends inside the block."""
        scanner = self._scanner
        while True:
            scanner.advance(_SURELY_REASONING)
            self._reasoning.append(scanner.take())
            following = yield from scanner.span(SPACE)
            if following == "<" and (yield from scanner.marker(CLOSE)):
                return True
            if not following:
                self._reasoning.append(scanner.take())
                return False

    def _drop_tag(self) -> Reading[None]:
        yield from self._scanner.span(SPACE)
        self._scanner.take()
