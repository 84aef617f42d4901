"""The bytes that each token stands for."""

import re

from tokenizers import Tokenizer

BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable Latin-1 byte as itself, and the others, in order, from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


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

    def _spell(self, piece: str) -> bytes:
        if self._byte_level:
            try:
                return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
            except UnicodeEncodeError:  # a piece outside the byte alphabet stands for itself
                return piece.encode()
        if self._byte_fallback and (byte := BYTE_FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
