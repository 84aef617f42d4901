"""The characters that a model can write under a grammar.

A grammar that demands any other leaves no token to choose: llama-server aborts then, and vLLM fails the request.
"""

from tokenway.backends.interface import Vocabulary
from tokenway.backends.remote.errors import unenforceable

_LONGEST_CHARACTER = 4  # bytes


class Alphabet:
    """The tokens of one vocabulary that are short enough to be a character, or part of one."""

    def __init__(self, vocabulary: Vocabulary | None = None) -> None:
        """With no vocabulary, every byte is taken to have a token."""
        if vocabulary is None:
            self._pieces = {bytes([byte]) for byte in range(256)}
        else:
            plain = map(vocabulary.token_bytes, set(range(vocabulary.size)) - vocabulary.control_ids)
            self._pieces = {piece for piece in plain if len(piece) <= _LONGEST_CHARACTER}
        self._pieces.discard(b"\0")  # the engines' grammars take it for the end of the text

    def __contains__(self, character: str) -> bool:
        encoded = character.encode(errors="ignore")
        if not encoded:  # half of a surrogate pair
            return False
        return encoded in self._pieces or all(bytes([byte]) in self._pieces for byte in encoded)

    def fault(self, text: str) -> str | None:
        """Why a constraint that demands `text` cannot be enforced, if it cannot."""
        for character in set(text):
            if character not in self:
                return f"a constraint with the character U+{ord(character):04X}: no token writes it"
        return None

    def require(self, text: str) -> None:
        if fault := self.fault(text):
            raise unenforceable(fault)
