"""tiktoken's kind of BPE, which Tekken shares: strings of bytes in the order in which they are merged."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from tokenway.gateway.text.loading import bpe
from tokenway.gateway.text.loading.splitting import Splitting
from tokenway.gateway.text.tokens.token_bytes import LETTER_OF_BYTE


def spell_ranks(tokens: Iterable[bytes]) -> list[str]:
    """The tokens in the alphabet of byte-level BPE."""
    pieces = [token.decode("latin-1").translate(LETTER_OF_BYTE) for token in tokens]
    if len({piece for piece in pieces if len(piece) == 1}) != 256:
        raise ValueError("it does not have a token for each byte")
    return pieces


def build_from_ranks(pieces: list[str], splitting: Splitting, ids: dict[str, int]) -> Tokenizer:
    merges = bpe.merges_by_rank((piece for piece in pieces if piece in ids), ids)
    # tiktoken takes a word that is in the vocabulary as it is, without merging.
    return bpe.byte_level(ids, merges, Splitting(splitting.patterns, whole_words=True, composes=splitting.composes))
