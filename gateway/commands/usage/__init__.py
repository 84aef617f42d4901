"""Show the tokens that were used, as a table or CSV. An admin's key shows everyone's, and any other its own."""

from tokenway.gateway.commands.usage.command import add_arguments, run

__all__ = ["add_arguments", "run"]
