"""Add, list, change and remove the teams of a running gateway that has a database."""

import argparse
import asyncio

from tokenway.gateway.commands.admin_flags import add_gateway_flags, add_limit_flags

_COLUMNS = ("name", "source", "models", "priority", "limits")
_DEEDS = {
    "list": ("list", "list the teams that have settings"),
    "add": ("create", "give a team settings, which its keys and users share"),
    "change": ("change", "change a team's settings"),
    "remove": ("delete", "remove a team that no key names"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")
    for word, (deed, meaning) in _DEEDS.items():
        subparser = subparsers.add_parser(word, help=meaning, description=meaning)
        subparser.set_defaults(deed=deed)
        add_gateway_flags(subparser)
        subparser.add_argument("--json", action="store_true", help="print the gateway's reply")
        if deed != "list":
            subparser.add_argument("name", metavar="NAME")
        if deed in ("create", "change"):
            add_limit_flags(subparser)


def run(args: argparse.Namespace) -> None:
    from tokenway.gateway.commands.managing import manage  # aiohttp would slow every command's start

    asyncio.run(manage("teams", _COLUMNS, args))
