"""The bytes that each token stands for."""

import re
from collections.abc import Container, Mapping, Sequence

from tokenizers import Tokenizer

BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable Latin-1 byte as itself, and the others, in order, from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}
LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}


class TokenBytes(dict[int, bytes]):
    """A table from id to bytes that fills as it is read, so that a large vocabulary costs nothing at start-up."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        super().__init__((i, added.content.encode()) for i, added in tokenizer.get_added_tokens_decoder().items())
        self.pop(size, None)
        self._tokenizer = tokenizer
        self._size = size
        decoder = repr(tokenizer.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder

    def __missing__(self, token_id: int) -> bytes:
        if not 0 <= token_id < self._size:
            return b""
        spelled = self[token_id] = self._spell(self._tokenizer.id_to_token(token_id) or "")
        return spelled

    def without_keeping(self, token_id: int) -> bytes:
        """Reads an entry, and leaves the table as small as it was."""
        if token_id in self or not 0 <= token_id < self._size:
            return self[token_id]
        return self._spell(self._tokenizer.id_to_token(token_id) or "")

    def _spell(self, piece: str) -> bytes:
        if self._byte_level:
            try:
                return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
            except UnicodeEncodeError:  # a piece outside the byte alphabet stands for itself
                return piece.encode()
        if self._byte_fallback and (byte := BYTE_FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


class WithoutTokens(dict[int, bytes]):
    """A table of bytes in which some tokens have none."""

    def __init__(self, bytes_of: Mapping[int, bytes], hidden: Container[int]) -> None:
        self._bytes_of, self._hidden = bytes_of, hidden

    def __missing__(self, token_id: int) -> bytes:
        return b"" if token_id in self._hidden else self._bytes_of[token_id]


class TokenLabelTable(dict[int, tuple[str, Sequence[int]]]):
    """Each token's name and bytes as a reply lists them, worked out once."""

    def __init__(self, bytes_of: TokenBytes) -> None:
        self._bytes_of = bytes_of

    def __missing__(self, token_id: int) -> tuple[str, Sequence[int]]:
        data = self._bytes_of[token_id]
        try:
            name = data.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI names like this
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        label = self[token_id] = name, tuple(data)
        return label
