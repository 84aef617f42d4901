"""BERT's tokenizer, from the vocabulary of a GGUF file."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers


def original_piece(text: str) -> str:
    """The file marks the pieces that begin a word, where WordPiece marks the others."""
    return text[1:] if text.startswith("▁") else f"##{text}"


def wordpiece(ids: dict[str, int], unknown: str | None, fields: Mapping[str, Any]) -> Tokenizer:
    """`fields` are the keys under tokenizer.ggml. Where they are silent, the defaults are llama.cpp's."""
    if unknown is None:
        raise ValueError("it has no token for unknown words")
    lowercase = bool(fields.get("normalizer.lowercase", True))
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=bool(fields.get("normalizer.strip_accents", lowercase))
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
