"""The config: its shape, and getting it from a file or from the options for one model."""

from tokenway.gateway.config.checks import check_adapters, check_models
from tokenway.gateway.config.options import ModelOptions
from tokenway.gateway.config.reading import ConfigFile, MissingSecretError, build_config
from tokenway.gateway.config.settings import Config, LogSettings

__all__ = [
    "Config",
    "ConfigFile",
    "LogSettings",
    "MissingSecretError",
    "ModelOptions",
    "build_config",
    "check_adapters",
    "check_models",
]
