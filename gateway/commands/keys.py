"""Issue, list, change, rotate and revoke the keys of a running gateway that has a database."""

import argparse
import asyncio

from tokenway.gateway.commands.admin_flags import add_gateway_flags, add_limit_flags, add_setting, moment

_COLUMNS = ("name", "team", "source", "admin", "expires_at", "models", "priority", "limits")
_DEEDS = {
    "list": ("list", "list the keys"),
    "issue": ("create", "make a key, and print its secret"),
    "change": ("change", "change a key's settings"),
    "rotate": ("rotate", "give a key a new secret, and print that. The old one lasts for a day"),
    "revoke": ("delete", "end a key, and its running requests"),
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
            add_setting(subparser, "team", str, "NAME")
            add_setting(subparser, "cache_group", str, "NAME")
            add_setting(subparser, "expires_at", moment, "DATE")
            admin = argparse.BooleanOptionalAction
            subparser.add_argument("--admin", dest="set_admin", action=admin, default=argparse.SUPPRESS)
        if deed == "rotate":
            add_setting(subparser, "grace_seconds", int, "N")


def run(args: argparse.Namespace) -> None:
    from tokenway.gateway.commands.managing import manage  # aiohttp would slow every command's start

    asyncio.run(manage("keys", _COLUMNS, args))
