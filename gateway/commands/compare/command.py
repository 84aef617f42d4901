"""The flags of `tokenway compare`, and the order of its work."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenway.backends import EngineError, EngineSpec, RequestError, TokenRequest
from tokenway.backends.registry import create_backend
from tokenway.gateway.commands.compare.prompts import built_in_prompts, read_prompts
from tokenway.gateway.commands.compare.report import Report, Thresholds, summarise, table
from tokenway.gateway.commands.compare.scoring import Run, run_prompt, warm_up
from tokenway.gateway.commands.model_flags import MODEL_HELP, add_engine_flags, add_text_flags, replica_entries
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.schema import Chat, Message
from tokenway.gateway.text.formats.chat_format import ChatFormat
from tokenway.gateway.text.loading.gguf import find_gguf
from tokenway.gateway.text.loading.model_files import ModelFiles


class Engine(msgspec.Struct, frozen=True):
    label: str
    backend: str
    spec: EngineSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The first engine is the reference. Exit status: 0, 1 if a threshold is passed, 2 for an error."
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; it gives the tokenizer and the template")
    parser.add_argument("others", nargs="*", metavar="OTHER", help="other weights, each on its embedded engine")
    add_engine_flags(parser)
    add_text_flags(parser)
    parser.add_argument("--engine-key", metavar="KEY", help="the API key that the remote engines ask for")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a message to a line, or .jsonl (see the docs)")
    parser.add_argument("--max-tokens", type=int, default=32, metavar="N", help="of each answer (default: 32)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    gate = parser.add_argument_group("thresholds")
    gate.add_argument("--min-agreement", type=float, metavar="SHARE", help="of top-1 tokens, from 0 to 1")
    gate.add_argument("--max-mean-diff", type=float, metavar="NATS", help="for the mean logprob difference")
    gate.add_argument("--max-diff", type=float, metavar="NATS", help="for the largest logprob difference")


def run(args: argparse.Namespace) -> int:
    if args.max_tokens < 1:
        raise ConfigError("--max-tokens must be at least 1")
    thresholds = Thresholds(args.min_agreement, args.max_mean_diff, args.max_diff)
    prompts = read_prompts(args.prompts) if args.prompts else built_in_prompts()
    files = ModelFiles(args.tokenizer or args.model)
    engines = _engines(args, files)
    requests = _requests(prompts, files, args)

    reference = asyncio.run(_run_engine(engines[0], requests, None))
    runs = [reference, *(asyncio.run(_run_engine(engine, requests, reference)) for engine in engines[1:])]
    figures = [
        summarise(engine.label, each, reference, files.tokenizer.spellings)
        for engine, each in zip(engines, runs, strict=True)
    ]
    failures = [failure for each in figures[1:] for failure in thresholds.failures(each)]
    report = Report(len(requests), sum(len(each.ids) for each in reference), figures, failures)
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if args.json else table(report))
    return 1 if failures else 0


def _engines(args: argparse.Namespace, files: ModelFiles) -> list[Engine]:
    engines = []
    for entry in replica_entries(args, also=args.others):
        source = entry.get("source", args.model)
        spec = EngineSpec(model=source, vocabulary=files.tokenizer, options=entry.get("options", {}))
        if url := entry.get("url"):
            spec = replace(spec, url=url, api_key=args.engine_key)
        else:
            spec = replace(spec, model=str(find_gguf(source) or source))
        engines.append(Engine(f"{entry['backend']} {url or Path(source).name}", entry["backend"], spec))
    if len(engines) < 2:
        raise ConfigError("there is only one engine to compare: name more weights, or give --backend twice")
    return engines


def _requests(
    prompts: Sequence[Chat | str | list[int] | Message], files: ModelFiles, args: argparse.Namespace
) -> list[TokenRequest]:
    tokenizer = files.tokenizer
    chat = ChatFormat(tokenizer, files.templates(args.template))
    requests = []
    for number, prompt in enumerate(prompts, 1):
        if isinstance(prompt, Message):  # a plain line: a base model continues it, and a chat model answers it
            prompt = Chat([prompt]) if chat.template else prompt.content
        if isinstance(prompt, Chat):
            prompt = tokenizer.encode(chat.render(prompt).text)
        elif isinstance(prompt, str):
            prompt = tokenizer.encode(prompt, add_special_tokens=True)
        if not prompt:
            raise ConfigError(f"prompt {number} has no tokens")
        requests.append(TokenRequest(prompt=prompt, max_tokens=args.max_tokens, stop_ids=chat.end_ids))
    return requests


async def _run_engine(engine: Engine, requests: Sequence[TokenRequest], reference: Sequence[Run] | None) -> list[Run]:
    """One engine at a time, so that they share neither memory nor cores."""
    print(f"Running {len(requests)} prompts on {engine.label}", file=sys.stderr)
    backend = create_backend(engine.backend, engine.spec)
    try:
        await backend.connect()
        await warm_up(backend, requests[0])
        return [await run_prompt(backend, each, reference[i] if reference else None) for i, each in enumerate(requests)]
    except (EngineError, RequestError) as error:
        raise ConfigError(f"{engine.label}: {error}") from None
    finally:
        await backend.close()
