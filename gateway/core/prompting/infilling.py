"""Fill-in-the-middle: the prompt for a completion that has a `suffix`."""

from collections.abc import Sequence

from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.core.prompting.sizes import check_text_length
from tokenway.gateway.errors import bad_field
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

# What each family was trained on. Its markers are single tokens, by which its vocabulary is known.
_LAYOUTS = (
    ("<|fim_prefix|>", "{prefix}", "<|fim_suffix|>", "{suffix}", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "{prefix}", "<fim_suffix>", "{suffix}", "<fim_middle>"),  # StarCoder, Refact
    ("<fim-prefix>", "{prefix}", "<fim-suffix>", "{suffix}", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "{prefix}", "<｜fim▁hole｜>", "{suffix}", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "{prefix}", "<|code_suffix|>", "{suffix}", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "{prefix}", "▁<SUF>", "{suffix}", "▁<MID>"),  # Code Llama
    ("[SUFFIX]", "{suffix}", "[PREFIX]", "{prefix}"),  # Codestral
)
# These models end the middle with a token that does not end their turns.
_ENDINGS = ("<|endoftext|>", "<|file_separator|>", "<|file_sep|>", "<file_sep>", "<|fim_pad|>", "<|EOT|>", "▁<EOT>")


def with_suffix(model: ServedModel, prefix: str | Sequence[int], suffix: str) -> list[int]:
    """Gives the ids of a prompt that asks for the text between `prefix` and `suffix`.

    Both are tokenized as plain text, since a file may well mention a control token.
    """
    tokenizer = model.tokenizer
    if not isinstance(prefix, str):
        raise bad_field("suffix", "needs `prompt` to be text")
    check_text_length(model, prefix + suffix, "prompt")
    texts = {"{prefix}": prefix, "{suffix}": suffix}
    for layout in _LAYOUTS:
        markers = _ids_of(tokenizer, [part for part in layout if part not in texts])
        if len(markers) + len(texts) == len(layout):
            ids = list(tokenizer.opening)
            for part in layout:
                ids += tokenizer.encode_plain(texts[part]) if part in texts else [markers[part]]
            return ids
    raise bad_field("suffix", "this model's vocabulary has no fill-in-the-middle tokens", code="unsupported")


def infilling_end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer.end_ids.union(_ids_of(tokenizer, _ENDINGS).values())


def _ids_of(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, int]:
    """The id of each of `texts` that is one token of this vocabulary."""
    return {text: token for text in texts if (token := tokenizer.id_of(text)) is not None}
