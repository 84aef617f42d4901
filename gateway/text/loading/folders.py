"""Reads a model's tokenizer, templates and end-of-turn ids from a folder or the Hub. No weights are fetched."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.chat_templates import read_templates
from tokenway.gateway.text.loading.configs import ModelConfig, read_json, read_tokenizer_config
from tokenway.gateway.text.loading.hub import fetch, find_cached
from tokenway.gateway.text.loading.native import NATIVE_FILES, find_native_file, read_native_file
from tokenway.gateway.text.loading.sampling_defaults import from_generation_config
from tokenway.gateway.text.loading.tokenizer_json import read_tokenizer_json
from tokenway.gateway.text.model_text import ModelText

log = logging.getLogger("tokenway")

# Version 0.1.0 cached only these. Such a copy must still start without a network.
ESSENTIAL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
TEXT_FILES = [*ESSENTIAL_FILES, "chat_template.json"]


def load_model_text(source: str) -> ModelText:
    """`source` is a local folder or a Hub id."""
    local = Path(source).expanduser()
    folder = local if local.is_dir() else _download(source)
    config = read_tokenizer_config(folder)
    model = read_json(folder / "config.json", ModelConfig)
    if (folder / "tokenizer.json").is_file():
        tokenizer = read_tokenizer_json(folder / "tokenizer.json", config, model.model_type)
        text = ModelText(tokenizer=tokenizer, end_ids=frozenset(), special_tokens=config.special_tokens, templates={})
    elif native := find_native_file(folder):
        text = read_native_file(native, config, model.model_type)
    else:
        raise ConfigError(
            f"{source} has no tokenizer.json, tekken.json, tokenizer.model or tiktoken file: "
            "name a model or folder that has one with --tokenizer"
        )

    end_ids = read_json(folder / "generation_config.json", ModelConfig).end_ids or model.end_ids
    if (eos_id := text.tokenizer.token_to_id(text.special_tokens.get("eos_token", ""))) is not None:
        end_ids.add(eos_id)
    return replace(
        text,
        end_ids=text.end_ids | end_ids,
        templates=read_templates(folder, config),
        sampling_defaults=from_generation_config(read_json(folder / "generation_config.json", dict[str, Any])),
    )


def _download(repo: str) -> Path:
    folder = _download_text_files(repo)
    if (folder / "tokenizer.json").is_file():
        return folder
    try:
        return fetch(repo, NATIVE_FILES, revision=folder.name)  # only now, since many models have both kinds
    except ConfigError:
        if find_native_file(folder):  # cached by a Hub client that keeps no listing
            return folder
        raise


def _download_text_files(repo: str) -> Path:
    if complete := find_cached(repo, TEXT_FILES):
        return complete
    if not (partial := find_cached(repo, ESSENTIAL_FILES)):
        return fetch(repo, TEXT_FILES)
    try:
        return fetch(repo, TEXT_FILES, revision=partial.name)  # the cached commit, which the weights are from too
    except ConfigError:
        log.warning("%s starts without its chat_template.json, which is not cached and the Hub did not give", repo)
        return partial
