"""Fill-in-the-middle: the prompt for a completion that has a `suffix`."""

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import Input, check_text_length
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


def with_suffix(model: ServedModel, prefix: Input, suffix: str) -> list[int]:
    """Both are plain text: a file may well mention a control token."""
    tokenizer = model.tokenizer
    if not isinstance(prefix, str):
        raise bad_field("suffix", "needs `prompt` to be text")
    check_text_length(model, prefix + suffix, "prompt")
    texts = {"{prefix}": prefix, "{suffix}": suffix}
    for layout in _LAYOUTS:
        markers = {part: token for part in layout if (token := tokenizer.id_of(part)) is not None}
        if markers.keys() | texts.keys() == set(layout):
            parts = (tokenizer.encode_plain(texts[part]) if part in texts else [markers[part]] for part in layout)
            return [*tokenizer.opening, *(token for part in parts for token in part)]
    raise bad_field("suffix", "this model's vocabulary has no fill-in-the-middle tokens", code="unsupported")


def infilling_end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return tokenizer.end_ids.union(token for text in _ENDINGS if (token := tokenizer.id_of(text)) is not None)
