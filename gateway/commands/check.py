"""Check a config file, without reaching an engine or the Hub."""

import argparse
from pathlib import Path

from tokenway.gateway.access import Keyring
from tokenway.gateway.config import ConfigFile, MissingSecretError, check_adapters, check_models
from tokenway.gateway.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, default=Path("tokenway.yaml"), help="default: tokenway.yaml")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the same, spelled as for serve")
    parser.add_argument(
        "--skip-secrets", action="store_true", help="read no {env: ...} or {file: ...}, as in a pipeline that has none"
    )


def run(args: argparse.Namespace) -> None:
    path = args.config or args.file
    file = ConfigFile(path, skip_secrets=args.skip_secrets)
    try:
        config = file.read()
    except MissingSecretError as error:
        raise ConfigError(f"{error}. To check the rest without secrets, add --skip-secrets") from None
    Keyring(config.keys)
    try:
        check_models(config.models)
        not_installed = check_adapters(config.models)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    print(f"{path} is valid. Models: {len(config.models)}. Keys: {len(config.keys)}.")
    if file.skipped_secrets:
        print(f"Not checked: {', '.join(file.skipped_secrets)}.")
    for message in not_installed:
        print(f"It cannot be served on this machine: {message}")
