"""Fetches usage page by page, adds it up, and prints it."""

import argparse
import csv
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from tokenway.gateway.commands.admin_flags import DIMENSIONS, written
from tokenway.gateway.commands.asking import Asker, asking
from tokenway.gateway.commands.terminal import table
from tokenway.gateway.edge.api.usage import Bucket, CompletionsResult, UsagePage
from tokenway.gateway.errors import ConfigError

_FIGURES = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_FORMULA_STARTS = ("=", "+", "-", "@")


async def show(args: argparse.Namespace) -> None:
    sums: defaultdict[tuple[str, ...], list[int]] = defaultdict(lambda: [0] * len(_FIGURES))
    async with asking(args.url, args.api_key) as gateway:
        async for bucket in _buckets(gateway, args):
            for result in bucket.results:
                when = [written(bucket.start_time)] if args.per else []
                group = (*when, *(getattr(result, DIMENSIONS[name]) or "" for name in args.by))
                figures = [result.num_model_requests, result.input_tokens, 0, 0]
                if isinstance(result, CompletionsResult):
                    figures[2:] = result.input_cached_tokens, result.output_tokens
                sums[group] = [so_far + more for so_far, more in zip(sums[group], figures, strict=True)]
    columns = [*([args.per] if args.per else []), *args.by, *_FIGURES]
    if args.csv:
        rows = [[*map(as_text, group), *figures] for group, figures in sorted(sums.items())]
        csv.writer(sys.stdout).writerows([columns, *rows])
    else:
        rows = [[*(name or "-" for name in group), *figures] for group, figures in sorted(sums.items())]
        print(*table([column.upper().replace("_", " ") for column in columns], rows), sep="\n")


def as_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula. Some split cells at a semicolon too."""
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in name.split(";"))


async def _buckets(gateway: Asker, args: argparse.Namespace) -> AsyncIterator[Bucket]:
    query = [*_period(args), ("bucket_width", "1h" if args.per == "hour" else "1d")]
    if {"key", "user"} & set(args.by):  # a page holds only so many results
        query.append(("limit", "7"))
    query += [("group_by", DIMENSIONS[name]) for name in args.by]
    query += [(f"{field}s", value) for name, field in DIMENSIONS.items() for value in getattr(args, name)]
    for kind in "completions", "embeddings":
        cursor: str | None = "0"
        while cursor:
            content = await gateway.ask("GET", "v1", "organization", "usage", kind, query=[*query, ("page", cursor)])
            page = gateway.read(content, UsagePage)
            for bucket in page.data:
                yield bucket
            cursor = page.next_page


def _period(args: argparse.Namespace) -> list[tuple[str, str]]:
    start, end = args.since, args.until
    if args.month:
        if start or end:
            raise ConfigError("give --month, or --since and --until")
        start = args.month
        end = _start_of_month(datetime.fromtimestamp(start, UTC) + timedelta(days=31))
    if start is None:
        start = _start_of_month(datetime.fromtimestamp(end - 1, UTC) if end else datetime.now(UTC))
    return [("start_time", str(start)), *([("end_time", str(end))] if end else [])]


def _start_of_month(moment: datetime) -> int:
    return int(datetime(moment.year, moment.month, 1, tzinfo=UTC).timestamp())
