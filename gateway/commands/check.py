"""Check a config file, without reaching an engine or the Hub."""

import argparse
from pathlib import Path

from tokenway.backends import SetupError
from tokenway.gateway.config import ConfigFile, ModelSettings
from tokenway.gateway.edge.access import Keyring
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import check_replicas
from tokenway.gateway.text.formats.template import load_template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, default=Path("tokenway.yaml"), help="default: tokenway.yaml")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the same, spelled as for serve")


def run(args: argparse.Namespace) -> None:
    path = args.config or args.file
    config = ConfigFile(path).read()
    Keyring(config.keys)
    for i, model in enumerate(config.models):
        _check_model(model, f"{path}: models[{i}]")
    print(f"{path} is valid. Models: {len(config.models)}. Keys: {len(config.keys)}.")


def _check_model(model: ModelSettings, where: str) -> None:
    if model.template:
        try:
            load_template(model.template)
        except ConfigError as error:
            raise ConfigError(f"{where}.template: {error}") from None
    try:
        check_replicas(model.replicas, model.source or model.name, embeddings=model.embeddings)
    except SetupError as error:
        raise ConfigError(f"{where}.{error}") from None
