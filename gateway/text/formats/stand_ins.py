"""Lets a parser that reads text tell a control token from the characters that spell it."""

import re
from collections.abc import Iterable

from tokenway.gateway.text.tokens.control_tokens import ControlTokens

_SURROGATE = 0xD800  # decoded text never holds one
ORDINARY = re.compile("[^\ud800-\udfff]")


class StandIns:
    """In the text that the parser is given, such a token's first character is replaced by a surrogate."""

    def __init__(self, controls: ControlTokens, markers: Iterable[str]) -> None:
        """Only the control tokens in `markers` get a stand-in."""
        ids = {piece for marker in markers for piece in controls.split(marker) if isinstance(piece, int)}
        self.by_id = {token: chr(_SURROGATE + i) + controls.text_of[token][1:] for i, token in enumerate(ids)}
        self._by_text = {controls.text_of[token]: stand_in for token, stand_in in self.by_id.items()}
        self._originals = {ord(stand_in[0]): text[0] for text, stand_in in self._by_text.items()}

    def put_into(self, text: str) -> str:
        for original in sorted(self._by_text, key=len, reverse=True):
            text = text.replace(original, self._by_text[original])
        return text

    def restore(self, text: str) -> str:
        return text if text.isascii() or not self._originals else text.translate(self._originals)
