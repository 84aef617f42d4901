"""Texts to vectors."""

from collections.abc import Sequence

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import make_prompt
from tokenway.gateway.core.work import Caller, Work
from tokenway.gateway.fleet import Lease
from tokenway.gateway.schema import Usage


class Embedding(Work):
    def __init__(self, model: ServedModel, inputs: Sequence[str | Sequence[int]], caller: Caller) -> None:
        self._inputs = [make_prompt(model, given, "input").ids for given in inputs]
        super().__init__(sum(map(len, self._inputs)))
        self._leases.append(Lease(model.fleet, caller.tenant))
        self._headers = caller.headers
        self._done = False

    @property
    def usage(self) -> Usage:
        return Usage(prompt_tokens=self.known_tokens if self._done else 0)

    async def run(self) -> list[list[float]]:
        vectors = await self._leases[0].embed(self._inputs, self._headers)
        self._done = True
        return vectors
