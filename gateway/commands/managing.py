"""Sends what `tokenway keys` and `tokenway teams` ask for, and prints the reply."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from tokenway.gateway.commands.admin_flags import LIMITS, settings_of, written
from tokenway.gateway.commands.asking import asking
from tokenway.gateway.commands.terminal import table
from tokenway.gateway.errors import ConfigError

Card = dict[str, Any]


async def manage(collection: str, columns: Sequence[str], args: argparse.Namespace) -> None:
    """`args.deed` is `list`, `create`, `change`, `rotate` or `delete`."""
    name = getattr(args, "name", "")
    if args.deed != "list" and not (name[:1].isalnum() and "/" not in name):
        raise ConfigError("NAME: it must begin with a letter or a digit, and have no `/`")
    if args.deed == "change" and not settings_of(args):
        raise ConfigError("name a setting to change: --help lists them")
    given = {field: value for field, value in settings_of(args).items() if value is not None}
    method, path, body = {
        "list": ("GET", (), None),
        "create": ("POST", (), {"name": name, **given}),
        "change": ("PATCH", (name,), settings_of(args)),
        "rotate": ("POST", (name, "rotate"), given),
        "delete": ("DELETE", (name,), None),
    }[args.deed]
    async with asking(args.url, args.api_key) as gateway:
        content = await gateway.ask(method, "admin", collection, *path, body=body)
        reply = gateway.read(content, Card)
    if args.json:
        print(content.decode())
    elif "key" in reply:
        print(f"The key {name}, which is shown only now:", file=sys.stderr)
        print(reply["key"])
    elif args.deed != "delete":
        rows = [[_cell(card, column) for column in columns] for card in reply.get("data", [reply])]
        print(*table([column.upper().replace("_", " ") for column in columns], rows), sep="\n")


def _cell(card: Card, column: str) -> str:
    value = card.get(column)
    match column:
        case "limits":
            return ", ".join(f"{card[name]} {name.replace('_', ' ')}" for name in LIMITS if card.get(name)) or "-"
        case "models":
            return "all" if value is None else ",".join(value) or "none"
        case "expires_at" if value:
            return written(value)
    return "yes" if value is True else str(value or "-")
