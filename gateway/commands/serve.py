"""Serve some models, or everything in a config file."""

import argparse
import json
import os
import shlex
import socket
from collections.abc import Callable
from pathlib import Path

from tokenway.gateway.commands.failures import reporting_failures
from tokenway.gateway.commands.model_flags import (
    MODEL_HELP,
    add_engine_flags,
    add_serving_flags,
    add_text_flags,
)
from tokenway.gateway.commands.model_lists import UNLOAD_AFTER, model_entries
from tokenway.gateway.config import Config, ConfigFile, build_config, check_adapters, check_models
from tokenway.gateway.edge.gateway import Gateway, supervisor_for
from tokenway.gateway.edge.keeper import Keeper
from tokenway.gateway.edge.process.last_good import LastGood
from tokenway.gateway.edge.process.serving import Sockets, serve
from tokenway.gateway.edge.process.sockets import bind, is_loopback
from tokenway.gateway.edge.process.workers import Workers
from tokenway.gateway.edge.telemetry.exposition import shared_between_workers
from tokenway.gateway.edge.telemetry.logs import Logs, log
from tokenway.gateway.errors import ConfigError

SERVER_FLAGS = (
    "host",
    "port",
    "metrics_port",
    "workers",
    "inspector",
    "drain_delay",
    "allowed_hosts",
    "memory_budget",
    "gpu_memory_budget",
)
MODEL_FLAGS = (
    "name",
    "alias",
    "embeddings",
    "template",
    "tokenizer",
    "tool_format",
    "defaults",
    "rollouts",
    "image_host",
    "backend",
    "device",
    "dtype",
    "option",
    "api_key",
    "unload_after",
    "scale_from_zero",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    many = "Several, or a folder of them, load on demand"
    what.add_argument("models", nargs="*", default=[], metavar="MODEL", help=f"{MODEL_HELP}. {many}")
    what.add_argument("--config", type=Path, metavar="FILE", help="a config file, followed as it changes")

    server = parser.add_argument_group("the server (these override a config file)")
    server.add_argument("--host", help="default: 127.0.0.1")
    server.add_argument("--port", type=int, help="default: 8000; 0 takes a free one")
    server.add_argument("--metrics-port", type=int, metavar="PORT", help="move /metrics to a port of its own")
    server.add_argument("--workers", type=int, metavar="N", help="processes, which share the engines (default: 1)")
    server.add_argument("--no-inspector", dest="inspector", action="store_false", default=None, help="no page at /")
    server.add_argument("--drain-delay", type=float, metavar="SECONDS", help="take requests this long after SIGTERM")
    server.add_argument(
        "--allowed-host",
        dest="allowed_hosts",
        action="append",
        metavar="NAME",
        help="without keys, also answer under this name; may be repeated",
    )
    server.add_argument(
        "--memory-budget", metavar="SIZE", help="for the engines here, as 12GiB (default: all there is)"
    )
    server.add_argument("--gpu-memory-budget", metavar="SIZE", help="the same, on each GPU")

    model = parser.add_argument_group("with MODEL")
    model.add_argument("--name", help="what clients call the model (default: MODEL)")
    model.add_argument("--alias", action="append", default=[], help="another name for it; may be repeated")
    add_text_flags(model)
    add_serving_flags(model)
    add_engine_flags(model)
    model.add_argument(
        "--unload-after",
        type=float,
        metavar="SECONDS",
        help=f"load on demand, and unload after this long unused (default with several models: {UNLOAD_AFTER})",
    )
    model.add_argument(
        "--scale-from-zero", action="store_true", help="let requests wait for a remote engine to come up"
    )
    model.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help="require this key (default: $TOKENWAY_API_KEY)"
    )


def run(args: argparse.Namespace) -> int:
    overrides = {flag: value for flag in SERVER_FLAGS if (value := getattr(args, flag)) is not None}
    file = ConfigFile(args.config, overrides) if args.config else None
    if file and (stray := [flag for flag in MODEL_FLAGS if _is_given(getattr(args, flag))]):
        raise ConfigError(f"--{stray[0].replace('_', '-')} goes with MODEL: with --config, set it in the file")
    config = file.read() if file else _config_of_flags(args, overrides)
    settings = config.server
    logs = Logs(config.log)
    if len(config.models) > 1:
        # Some models may fail while the others serve, but a fault in the settings stops the start.
        check_models(config.models)
        check_adapters(config.models)
    listener = bind(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    metrics_listener = _bind_metrics(settings.host, settings.metrics_port, port)
    if not config.asks_for_keys and not is_loopback(listener):
        log.warning("serving on %s without keys: anyone who can reach it may use it. Set --api-key, or `keys`", host)

    if settings.database_url and not any(key.admin for key in config.keys):
        log.warning("the config has no admin key, and issuing the first takes one: run `tokenway key NAME --admin`")

    last_good = LastGood() if file and settings.workers > 1 else None

    def work(listener: socket.socket, keeper_link: socket.socket | None, is_last_up: Callable[[], bool]) -> int:
        def announce(gateway: Gateway) -> None:
            if is_last_up():
                print(_greeting(gateway, host, port), flush=True)

        sockets = Sockets(listener, metrics_listener, keeper_link)
        return reporting_failures(lambda: serve(config, file, sockets, announce, last_good))

    if settings.workers == 1:
        return work(listener, None, lambda: True)
    listener.close()
    with shared_between_workers() as forget:
        keeper = Keeper(settings, supervisor_for(config, logs))
        return Workers(settings.workers, (host, port), work, keeper, forget).run()


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != []


def _bind_metrics(host: str, port: int | None, api_port: int) -> socket.socket | None:
    if port in (0, api_port):
        raise ConfigError(f"--metrics-port cannot be {port}: give it a port of its own, or leave it out")
    return None if port is None else bind(host, port, flag="--metrics-port")


def _config_of_flags(args: argparse.Namespace, server: dict[str, object]) -> Config:
    models = model_entries(args)
    secrets = args.api_key or os.environ.get("TOKENWAY_API_KEY", "").split()
    keys = [{"name": f"key-{number}", "key": secret} for number, secret in enumerate(secrets, 1)]
    return build_config({"version": 1, "server": server, "models": models, "keys": keys})


def _greeting(gateway: Gateway, host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    model = next(iter(gateway.catalog.models.values()))
    fields: dict[str, object]
    if model.task == "embed":
        path, fields = "embeddings", {"input": "Hello"}
    elif model.task == "rerank":
        path, fields = "rerank", {"query": "What do cats eat?", "documents": ["Rates rose.", "Cats eat fish."]}
    elif model.format.template:
        path, fields = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    else:
        path, fields = "completions", {"prompt": "Hello"}
    key = ' -H "authorization: Bearer $TOKENWAY_API_KEY"' if gateway.config.asks_for_keys else ""
    body = shlex.quote(json.dumps({"model": model.name, **fields}))
    return f"Serving on {url}  Try: curl {url}/v1/{path}{key} -d {body}"
