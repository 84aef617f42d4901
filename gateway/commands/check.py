"""Check a config file, without reaching an engine or the Hub."""

import argparse
from pathlib import Path

from tokenway.gateway.config import ConfigFile, check_models
from tokenway.gateway.edge.access import Keyring
from tokenway.gateway.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, default=Path("tokenway.yaml"), help="default: tokenway.yaml")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the same, spelled as for serve")


def run(args: argparse.Namespace) -> None:
    path = args.config or args.file
    config = ConfigFile(path).read()
    Keyring(config.keys)
    try:
        check_models(config.models, thorough=True)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    print(f"{path} is valid. Models: {len(config.models)}. Keys: {len(config.keys)}.")
