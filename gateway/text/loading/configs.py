"""The JSON and text files beside a model's vocabulary."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tokenway.gateway.errors import ConfigError

T = TypeVar("T")


class AddedTokenConfig(Struct):
    content: str
    special: bool = False
    normalized: bool | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    """What the gateway needs of tokenizer_config.json and special_tokens_map.json."""

    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, AddedTokenConfig] = {}
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None
    response_template: Any = None
    special_tokens: dict[str, str] = {}  # gathered from the keys bos_token, eos_token and the like

    def is_class(self, name: str) -> bool:
        return self.tokenizer_class in (name, f"{name}Fast")


class ModelConfig(Struct):
    """What the gateway needs of config.json or generation_config.json."""

    model_type: str | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def end_ids(self) -> set[int]:
        return {self.eos_token_id} if isinstance(self.eos_token_id, int) else set(self.eos_token_id or ())


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    path = folder / "tokenizer_config.json"
    fields = read_json(folder / "special_tokens_map.json", dict[str, Any]) | read_json(path, dict[str, Any])
    fields["special_tokens"] = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    return _convert({name: value for name, value in fields.items() if value is not None}, TokenizerConfig, path)


def read_json(path: Path, shape: type[T]) -> T:
    """A file that does not exist counts as an empty object."""
    try:
        # Published configs hold Infinity and NaN, which Python's json writes and msgspec refuses.
        value = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise damaged(path, error) from None
    return _convert(value, shape, path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}): check its permissions") from None
    except UnicodeDecodeError:
        raise damaged(path, "it is not UTF-8") from None


def damaged(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"{path} cannot be read ({cause}): download it again (with Git LFS, if it is from a clone)")


def _convert(value: Any, shape: type[T], path: Path) -> T:
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} cannot be used ({error}): correct it, or download it again") from None
