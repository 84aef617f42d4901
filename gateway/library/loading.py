"""`tokenway.load` and `tokenway.aload`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from tokenway.gateway.config import ConfigFile, ModelOptions, build_config
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.library.async_client import AsyncClient
from tokenway.gateway.library.client import Client

Location = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The flags of `tokenway serve MODEL`."""

    name: str
    alias: str | Sequence[str]
    embeddings: bool
    template: Location
    tokenizer: Location
    tool_format: str
    defaults: Literal["model"]
    rollouts: bool
    image_host: str | Sequence[str]
    backend: str | Sequence[str]
    device: str
    dtype: str
    options: Mapping[str, Any]


def load(model: Location | None = None, *, config: Location | None = None, **options: Unpack[Options]) -> Client:
    """Load one model, or those of a config file. Close the client, or use it in a `with` block, to free them."""
    return Client(_models(model, config, options))


def aload(model: Location | None = None, *, config: Location | None = None, **options: Unpack[Options]) -> AsyncClient:
    """As `load`, for `await` or `async with`."""
    return AsyncClient(_models(model, config, options))


def _models(model: Location | None, config: Location | None, options: Mapping[str, Any]) -> Sequence[ModelSettings]:
    if config is not None and model is None and not options:
        return ConfigFile(Path(config).expanduser()).read(models_only=True).models
    if model is None or config is not None:
        raise TypeError("give either a model with its options, or `config` alone")
    source = os.fspath(model)
    chosen = ModelOptions(**{name: _plain(value) for name, value in options.items()})
    for name, remark in chosen.unused(source).items():
        warnings.warn(f"{name} {remark}", stacklevel=3)
    return build_config({"version": 1, "models": [chosen.entry(source)]}).models


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
