"""A query's documents to their scores."""

from collections.abc import Sequence

from tokenway.backends import Pair
from tokenway.gateway.core.context import Context
from tokenway.gateway.core.retrieval.batch_work import BatchWork
from tokenway.gateway.fleet.batches import rerank


class Reranking(BatchWork):
    """The pairs of one request to rerank: its query with each of its documents."""

    def __init__(self, context: Context, pairs: Sequence[Pair]) -> None:
        super().__init__(context, tokens=sum(len(pair.ids) for pair in pairs))
        self._pairs = pairs

    async def logits(self) -> list[float]:
        return await rerank(self._lease, self._pairs, self._context.engine_headers)
