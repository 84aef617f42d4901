"""The config file: its shape, and reading it."""

from tokenway.gateway.config.reading import ConfigFile, build_config
from tokenway.gateway.config.settings import Config, LogSettings, ModelSettings, ServerSettings

__all__ = ["Config", "ConfigFile", "LogSettings", "ModelSettings", "ServerSettings", "build_config"]
