"""The flags that describe one model, and the config entry that they stand for."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from tokenway.gateway.core.catalog import embedded_backend
from tokenway.gateway.errors import ConfigError

MODEL_HELP = "a Hub id, a folder, a .gguf file, or a GGUF on the Hub as org/repo:Q4_K_M"


def add_text_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--template", metavar="NAME_OR_FILE", help="a chat template in place of the model's own")
    parser.add_argument("--tokenizer", metavar="MODEL", help="take tokenizer and template from this model instead")


def add_engine_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME[=URL_OR_WEIGHTS]",
        help="an engine: transformers, llama-cpp, vllm, vllm=URL, llama-server=URL or a plug-in; may be repeated",
    )
    parser.add_argument("--device", help="for transformers: cpu, cuda, cuda:1... (default: CUDA where there is one)")
    parser.add_argument("--dtype", help="for transformers and a local vLLM: float32, bfloat16, float16")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the engines that run here, such as threads=4 or context_length=4096; may be repeated",
    )


def replica_entries(args: argparse.Namespace, also: Sequence[str] = ()) -> list[dict[str, Any]]:
    """`also` names further weights, each for an embedded engine."""
    replicas = [_replica(text) for text in args.backend] or [{"backend": embedded_backend(args.model)}]
    replicas += [{"backend": embedded_backend(source), "source": source} for source in also]
    local = [replica for replica in replicas if "url" not in replica]
    for replica in local or replicas:
        replica["options"] = dict(map(_option, args.option))
    for flag, backends in {"device": ["transformers"], "dtype": ["transformers", "vllm"]}.items():
        if value := getattr(args, flag):
            takers = [replica for replica in local if replica["backend"] in backends]
            for replica in takers:
                replica["options"][flag] = value
            if not takers:
                print(f"tokenway: --{flag} has no effect: it is for a local {' or '.join(backends)}", file=sys.stderr)
    return replicas


def _replica(text: str) -> dict[str, Any]:
    backend, _, target = text.partition("=")
    return {"backend": backend, "url" if "://" in target else "source": target} if target else {"backend": backend}


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--option {text}: write it as KEY=VALUE")
    return name.replace("-", "_"), value
