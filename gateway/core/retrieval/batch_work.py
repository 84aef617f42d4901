"""Work that goes to one engine in one piece: embedding and reranking."""

from tokenway.gateway.core.context import Context
from tokenway.gateway.core.work import Work
from tokenway.gateway.schema import Usage


class BatchWork(Work):
    """One batch of inputs, on one lease."""

    def __init__(self, context: Context, tokens: int, entries: int = 0) -> None:
        super().__init__(context, tokens, entries)
        self._lease = self._new_lease()

    @property
    def usage(self) -> Usage:
        """All of the batch, once an engine has it. A client that leaves pays too: no engine says how far it had got."""
        attempts = self._lease.attempts
        is_delivered = attempts and attempts[-1].failure is None
        return Usage(prompt_tokens=self.known_tokens if is_delivered else 0)
