"""The flags of `tokenway usage`."""

import argparse
import asyncio

from tokenway.gateway.commands.admin_flags import DIMENSIONS, add_gateway_flags, moment, names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_gateway_flags(parser)
    parser.add_argument("--since", type=moment, metavar="DATE", help="in UTC (default: the start of this month)")
    parser.add_argument("--until", type=moment, metavar="DATE", help="which is itself left out (default: now)")
    parser.add_argument("--month", type=month, metavar="YYYY-MM", help="in place of those two")
    by = f"any of {', '.join(DIMENSIONS)} (default: team)"
    parser.add_argument("--by", type=dimensions, default=["team"], metavar="A,B", help=by)
    parser.add_argument("--per", choices=["day", "hour"], help="a row for each, and not one for the whole time")
    for dimension in DIMENSIONS:
        parser.add_argument(f"--{dimension}", type=names, default=[], metavar="A,B", help="count only these")
    parser.add_argument("--csv", action="store_true")


def run(args: argparse.Namespace) -> None:
    from tokenway.gateway.commands.usage.report import show  # aiohttp would slow every command's start

    asyncio.run(show(args))


def month(text: str) -> int:
    return moment(f"{text.strip()}-01")


def dimensions(text: str) -> list[str]:
    given = list(dict.fromkeys(names(text.lower())))
    if not set(given) <= DIMENSIONS.keys():
        raise argparse.ArgumentTypeError(f"choose from {', '.join(DIMENSIONS)}")
    return given
