"""A query's documents to their scores."""

from collections.abc import Sequence

from tokenway.backends import Pair
from tokenway.gateway.core.batch_work import BatchWork
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.work import Caller
from tokenway.gateway.text.loading.purpose import ACTIVATIONS


class Reranking(BatchWork):
    def __init__(self, model: ServedModel, pairs: Sequence[Pair], caller: Caller) -> None:
        super().__init__(model, sum(len(pair.ids) for pair in pairs), caller)
        self._pairs = pairs
        self._activation = ACTIVATIONS[model.purpose.activation]

    async def run(self, *, activated: bool) -> list[float]:
        logits = await self._lease.rerank(self._pairs, self._headers)
        return list(map(self._activation, logits)) if activated else logits
