"""Issue, list, change, rotate and revoke the keys of a running gateway that has a database."""

import argparse
import asyncio

from tokenway.gateway.commands.admin_flags import add_deeds, add_setting, moment

_COLUMNS = ("name", "team", "source", "admin", "expires_at", "models", "priority", "limits")
_DEEDS = {
    "list": ("list", "list the keys"),
    "issue": ("create", "make a key, and print its secret"),
    "change": ("change", "change a key's settings"),
    "rotate": ("rotate", "give a key a new secret, and print that. The old one lasts for a day"),
    "revoke": ("delete", "end a key, and its running requests"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    by_deed = add_deeds(parser, _DEEDS)
    for subparser in by_deed["create"], by_deed["change"]:
        add_setting(subparser, "team", str, "NAME")
        add_setting(subparser, "cache_group", str, "NAME")
        add_setting(subparser, "expires_at", moment, "DATE")
        admin = argparse.BooleanOptionalAction
        subparser.add_argument("--admin", dest="set_admin", action=admin, default=argparse.SUPPRESS)
    add_setting(by_deed["rotate"], "grace_seconds", int, "N")


def run(args: argparse.Namespace) -> None:
    from tokenway.gateway.commands.managing import manage  # aiohttp would slow every command's start

    asyncio.run(manage("keys", _COLUMNS, args))
