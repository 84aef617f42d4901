"""Picks a folder's vocabulary file, and the reader for it."""

import re
from codecs import BOM_UTF8
from pathlib import Path

from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.configs import TokenizerConfig, damaged, read_bytes, read_json
from tokenway.gateway.text.loading.native.sentencepiece import read_sentencepiece
from tokenway.gateway.text.loading.native.tekken import read_tekken
from tokenway.gateway.text.loading.native.tiktoken import read_tiktoken
from tokenway.gateway.text.loading.native.vocabulary import UnsupportedError, Vocabulary, build_model_text
from tokenway.gateway.text.model_text import ModelText

_BY_PREFERENCE = ["tekken.json", "tokenizer.model.v*", "tokenizer.model", "tiktoken.model", "*.tiktoken"]
NATIVE_FILES = [*_BY_PREFERENCE, "added_tokens.json"]
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


def find_native_file(folder: Path) -> Path | None:
    for pattern in _BY_PREFERENCE:
        # Of several versions the last is taken, as mistral-common does.
        if paths := sorted(path for path in folder.glob(pattern) if path.is_file()):
            return paths[-1]
    return None


def read_native_file(path: Path, config: TokenizerConfig, model_type: str | None) -> ModelText:
    """The tokenizer, with the special tokens and end-of-turn ids that go with its format. It has no templates."""
    added_ids = read_json(path.with_name("added_tokens.json"), dict[str, int])
    try:
        return build_model_text(_read_vocabulary(path, config, model_type), config, added_ids)
    except UnsupportedError as error:
        raise ConfigError(
            f"{path} cannot give exact ids ({error}): "
            "name a model or folder that has its tokenizer.json, or a GGUF file of it, with --tokenizer"
        ) from None
    except ValueError as error:
        raise damaged(path, error) from None


def _read_vocabulary(path: Path, config: TokenizerConfig, model_type: str | None) -> Vocabulary:
    data = read_bytes(path).removeprefix(BOM_UTF8)
    if path.suffix == ".json":
        return read_tekken(data)
    if "tiktoken" in path.name or _TIKTOKEN_LINE.match(data):  # Llama 2's tokenizer.model and Llama 3's differ in kind
        return read_tiktoken(data, config)
    return read_sentencepiece(data, config, model_type)
