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
    auto_map: Any = None  # names the repository's own tokenizer code, if any
    added_tokens_decoder: dict[int, AddedTokenConfig] = {}
    additional_special_tokens: list[Any] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None
    special_tokens: dict[str, str] = {}  # gathered from the keys bos_token, eos_token and the like

    @property
    def additional_tokens(self) -> list[str]:
        return [
            str(token.get("content") if isinstance(token, dict) else token) for token in self.additional_special_tokens
        ]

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
    """Without a BOM, and with CRLF as a plain newline."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise damaged(path, "it is not UTF-8") from None


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}): check its permissions") from None


def damaged(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"{path} cannot be read ({cause}): download it again (with Git LFS, if it is from a clone)")


def _convert(value: Any, shape: type[T], path: Path) -> T:
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} cannot be used ({error}): correct it, or download it again") from None
