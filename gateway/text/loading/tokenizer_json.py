"""Reads tokenizer.json. transformers 5 does not take it as it stands, and the gateway promises transformers' ids."""

from pathlib import Path

from msgspec.structs import asdict
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from tokenway.gateway.text.loading.configs import TokenizerConfig, damaged, read_text


def read_tokenizer_json(path: Path, config: TokenizerConfig, model_type: str | None) -> Tokenizer:
    source = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises no narrower type
        raise damaged(path, error) from None
    tokenizer.add_tokens(
        [
            AddedToken(**{flag: value for flag, value in asdict(token).items() if value is not None})
            for _, token in sorted(config.added_tokens_decoder.items())
        ]
    )
    is_llama = config.is_class("LlamaTokenizer") and model_type == "llama"
    if config.is_class("GPT2Tokenizer") and _splits_digits_first(tokenizer):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.add_prefix_space))
    elif is_llama and not isinstance(tokenizer.decoder, decoders.ByteLevel):
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = llama_metaspace(config)
    return tokenizer


def llama_metaspace(config: TokenizerConfig) -> pre_tokenizers.Metaspace:
    """How transformers' LlamaTokenizer marks spaces, and where it adds one."""
    scheme = "never" if config.add_prefix_space is False else "always" if config.legacy else "first"
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _splits_digits_first(tokenizer: Tokenizer) -> bool:
    steps = tokenizer.pre_tokenizer
    return isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Digits)
