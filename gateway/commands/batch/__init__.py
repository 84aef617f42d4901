"""Answer a JSONL file of requests into another. Run it again to go on where it stopped."""

from tokenway.gateway.commands.batch.command import add_arguments, run

__all__ = ["add_arguments", "run"]
