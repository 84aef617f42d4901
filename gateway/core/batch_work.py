"""Work that goes to one engine in one piece: embedding and reranking."""

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.work import Caller, Work
from tokenway.gateway.fleet import Lease
from tokenway.gateway.schema import Usage


class BatchWork(Work):
    def __init__(self, model: ServedModel, tokens: int, caller: Caller) -> None:
        super().__init__(tokens)
        self._lease = Lease(model.fleet, caller.tenant)
        self._leases.append(self._lease)
        self._headers = caller.headers

    @property
    def usage(self) -> Usage:
        """A client that leaves pays too, since no engine says how far it had got."""
        return Usage(prompt_tokens=self.known_tokens if self._lease.batch_delivered else 0)
