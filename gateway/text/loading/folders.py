"""Reads a model's tokenizer, templates and end-of-turn ids from a folder or the Hub. No weights are fetched."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.hub import fetch
from tokenway.gateway.text.model_text import ModelText

TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_model_text(source: str) -> ModelText:
    """`source` is a local folder or a Hub id."""
    local = Path(source).expanduser()
    folder = local if local.is_dir() else fetch(source, TEXT_FILES)
    tokenizer_config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    model_config = _read_json(folder / "config.json")

    tokenizer = _read_tokenizer(folder / "tokenizer.json", source)
    _follow_transformers(tokenizer, tokenizer_config, model_config.get("model_type"))
    special_tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in tokenizer_config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    end_ids = _eos_ids(_read_json(folder / "generation_config.json")) or _eos_ids(model_config)
    if (eos_id := tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is not None:
        end_ids.add(eos_id)
    return ModelText(
        tokenizer=tokenizer,
        end_ids=frozenset(end_ids),
        special_tokens=special_tokens,
        templates=_read_templates(folder, tokenizer_config),
    )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except ValueError as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _read_tokenizer(path: Path, source: str) -> Tokenizer:
    if not path.is_file():
        raise ConfigError(f"{source} has no tokenizer.json: name a model or folder that has one with --tokenizer")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises no narrower type
        raise ConfigError(f"{path} cannot be read: {error}") from None
    return tokenizer


def _follow_transformers(tokenizer: Tokenizer, config: dict[str, Any], model_type: str | None) -> None:
    """transformers 5 does not take tokenizer.json as it stands, and the gateway promises transformers' ids."""
    added = config.get("added_tokens_decoder", {})
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{flag: token[flag] for flag in ADDED_TOKEN_FLAGS if flag in token})
            for _, token in sorted(added.items(), key=lambda item: int(item[0]))
        ]
    )
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if kind == "GPT2Tokenizer" and _splits_digits_first(tokenizer):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif kind == "LlamaTokenizer" and model_type == "llama" and not isinstance(tokenizer.decoder, decoders.ByteLevel):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _splits_digits_first(tokenizer: Tokenizer) -> bool:
    steps = tokenizer.pre_tokenizer
    return isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Digits)


def _eos_ids(config: dict[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    return {ids} if isinstance(ids, int) else set(ids or ())


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    inline = config.get("chat_template") or []
    templates = {"default": inline} if isinstance(inline, str) else {t["name"]: t["template"] for t in inline}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    return templates | {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.is_file()}
