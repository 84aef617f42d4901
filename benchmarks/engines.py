"""Tokens per second of the in-process engines, beside the servers that their makers ship."""

import argparse
import asyncio
import signal
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.engine_load import tokens_per_second
from benchmarks.engine_servers import SLOTS, Contestant, llama_cpp_contestants, running, transformers_contestants
from benchmarks.figures import OURS, Comparison, Target
from tokenway.backends.local.machine import default_threads

ENGINES = ("transformers", "llama.cpp")
UNIT = "tokens/s"
WITH_LOGPROBS = " with logprobs"

Samples = dict[int, dict[str, list[float]]]  # by concurrency, then by contestant


def measure(
    engines: tuple[str, ...] = ENGINES,
    repeats: int = 3,
    tokens: int = 64,
    threads: int | None = None,
    llama_server: Path | None = None,
) -> list[Comparison]:
    threads = threads or default_threads()
    comparisons = []
    if "transformers" in engines:
        comparisons += transformers_comparisons(race(transformers_contestants(threads), repeats, tokens, threads))
    if "llama.cpp" in engines:
        contestants = llama_cpp_contestants(threads, llama_server)
        comparisons += llama_cpp_comparisons(race(contestants, repeats, tokens, threads))
    return comparisons


def race(contestants: list[Contestant], repeats: int, tokens: int, threads: int) -> Samples:
    samples: Samples = {1: defaultdict(list), SLOTS: defaultdict(list)}
    with ExitStack() as servers:
        urls = {contestant.name: servers.enter_context(running(contestant, threads)) for contestant in contestants}
        for contestant in contestants:
            asyncio.run(tokens_per_second(urls[contestant.name], contestant.model, 2, 4, logprobs=False))
        entries = [(contestant, False) for contestant in contestants]
        entries += [(contestant, True) for contestant in contestants if contestant.logprobs]
        for repeat in range(repeats):
            print(f"repeat {repeat + 1} of {repeats}: {', '.join(urls)}", file=sys.stderr)
            for concurrency, by_name in samples.items():
                for contestant, logprobs in entries[repeat % len(entries) :] + entries[: repeat % len(entries)]:
                    burst = tokens_per_second(urls[contestant.name], contestant.model, concurrency, tokens, logprobs)
                    by_name[contestant.name + (WITH_LOGPROBS if logprobs else "")].append(asyncio.run(burst))
    return samples


def transformers_comparisons(samples: Samples) -> list[Comparison]:
    comparisons = []
    for concurrency, limit in ((1, 1.0), (SLOTS, 1.5)):
        by_name = dict(samples[concurrency])
        targets = [Target(peer, limit, at_least=True) for peer in by_name if peer != OURS]
        comparisons.append(Comparison(f"transformers, {concurrency} concurrent", UNIT, by_name, targets))
    alone = f"{OURS}, 1 concurrent"
    scaling = {OURS: samples[SLOTS][OURS], alone: samples[1][OURS]}
    return [*comparisons, Comparison(f"transformers, {SLOTS} against 1", UNIT, scaling, [Target(alone, 3, True)])]


def llama_cpp_comparisons(samples: Samples) -> list[Comparison]:
    comparisons = []
    for concurrency, by_name in samples.items():
        peers = {name: values for name, values in by_name.items() if not name.startswith(OURS)}
        plain_peers = {name: values for name, values in peers.items() if not name.endswith(WITH_LOGPROBS)}
        # With logprobs, tokenway is also held to what the peers reach without them.
        for suffix, rivals in (("", plain_peers), (WITH_LOGPROBS, peers)):
            targets = [Target(peer, 1.0, at_least=True) for peer in rivals]
            work = f"llama.cpp{suffix}, {concurrency} concurrent"
            comparisons.append(Comparison(work, UNIT, {OURS: by_name[OURS + suffix], **rivals}, targets))
    return comparisons


def table(comparisons: list[Comparison]) -> str:
    rows = [f"| Work | Server | {UNIT}, median | Range | {OURS} / server | Target |", "|---|---|--:|--:|--:|---|"]
    for comparison in comparisons:
        verdicts = {
            target.peer: f"{comparison.reached(target):.2f} | {target.limit:g}, "
            + ("met" if comparison.meets(target) else "missed")
            for target in comparison.targets
        }
        for name, values in comparison.samples.items():
            figures = f"{median(values):.1f} | {min(values):.1f} to {max(values):.1f}"
            rows.append(f"| {comparison.work} | {name} | {figures} | {verdicts.get(name, '|')} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("--only", choices=ENGINES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--threads", type=int, help="for every server (default: all cores)")
    parser.add_argument("--llama-server", type=Path, metavar="PATH", help="a build in place of the one compiled here")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    engines = (args.only,) if args.only else ENGINES
    print(table(measure(engines, args.repeats, args.tokens, args.threads, args.llama_server)))


if __name__ == "__main__":
    main()
