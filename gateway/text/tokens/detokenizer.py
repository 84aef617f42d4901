"""Ids to text, a token at a time."""

from codecs import utf_8_decode
from collections.abc import Iterable, Mapping


class Detokenizer:
    """The pieces it returns join to the tokens' bytes, decoded as UTF-8 with replacement."""

    def __init__(self, bytes_of: Mapping[int, bytes]) -> None:
        self._bytes_of = bytes_of
        self._unfinished = b""  # the start of a character
        self.length = 0  # of the text so far

    def add(self, token_id: int) -> tuple[str, int]:
        """The characters that the token completes, and the offset of the one that its first byte belongs to."""
        data = self._bytes_of[token_id]
        offset = self.length
        if self._unfinished:
            offset += len((self._unfinished + data[:1]).decode(errors="replace")) - 1
            data = self._unfinished + data
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self.length += len(text)
        return text, offset

    def add_all(self, ids: Iterable[int]) -> str:
        """The characters that these tokens complete, for a caller that needs no offsets."""
        data = self._unfinished + b"".join(map(self._bytes_of.__getitem__, ids))
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self.length += len(text)
        return text

    def flush(self) -> str:
        return self._unfinished.decode(errors="replace")
