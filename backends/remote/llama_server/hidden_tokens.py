"""llama-server sends no event for a token that ends inside a character. The next event's text has its bytes."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tokenway.backends.interface import Vocabulary

MAX_SPELLINGS = 8
MAX_HIDDEN = 64  # in a row


def ends_inside_character(text: bytes) -> bool:
    """Whether `text` does so by llama-server's own rule, which looks only at how near the end a leading byte is."""
    last, second, third = reversed(text[-3:].rjust(3))
    return 0xC0 <= last < 0xF8 or 0xE0 <= second < 0xF8 or 0xF0 <= third < 0xF8


class HiddenTokens:
    """The tokens of a vocabulary that are not whole UTF-8, by their bytes: those that a stream can leave out."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._fragments: dict[bytes, int] = {}
        for token in range(vocabulary.size):
            piece = vocabulary.token_bytes(token)
            if not piece.isascii() and piece.decode(errors="ignore").encode() != piece:
                self._fragments[piece] = token
        self._longest = max(map(len, self._fragments), default=0)

    def spellings(self, text: str, count: int, last: Sequence[int]) -> list[list[int]]:
        """The runs of `count` hidden tokens that give `text` when `last` follows. Empty if its bytes were not UTF-8."""
        whole = text.encode()
        ending = b"".join(map(self._vocabulary.token_bytes, last))
        if count > MAX_HIDDEN or not ending or not whole.endswith(ending):
            return []
        runs = self._split(whole.removesuffix(ending), 0, count, dead_ends=set())
        return list(islice(runs, MAX_SPELLINGS))

    def _split(self, text: bytes, start: int, count: int, dead_ends: set[tuple[int, int]]) -> Iterator[list[int]]:
        """Each way to cut text[start:] into `count` hidden tokens. `dead_ends` are the (start, count) with none."""
        if count == 0:
            if start == len(text):
                yield []
            return
        if (start, count) in dead_ends:
            return
        dead_ends.add((start, count))  # until a way is found
        furthest = min(len(text), start + self._longest)
        for end in range(furthest, start, -1):
            token = self._fragments.get(text[start:end])
            if token is None or not ends_inside_character(text[max(0, end - 3) : end]):
                continue
            for rest in self._split(text, end, count - 1, dead_ends):
                dead_ends.discard((start, count))
                yield [token, *rest]
