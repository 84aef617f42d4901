"""Score the same tokens on two or more engines or quantizations, and say how far they differ."""

from tokenway.gateway.commands.compare.command import add_arguments, run

__all__ = ["add_arguments", "run"]
