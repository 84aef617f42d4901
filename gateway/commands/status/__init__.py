"""Show a running gateway's models, replicas and keys."""

from tokenway.gateway.commands.status.command import add_arguments, run

__all__ = ["add_arguments", "run"]
