"""A query's documents to their scores."""

from collections.abc import Sequence

from tokenway.backends import Pair
from tokenway.gateway.core.context import Context
from tokenway.gateway.core.retrieval.batch_work import BatchWork
from tokenway.gateway.fleet.batches import rerank
from tokenway.gateway.text.loading.purpose import ACTIVATIONS


class Reranking(BatchWork):
    """The pairs of one request to rerank: its query with each of its documents."""

    def __init__(self, context: Context, pairs: Sequence[Pair]) -> None:
        super().__init__(context, tokens=sum(len(pair.ids) for pair in pairs))
        self._pairs = pairs

    async def run(self, *, activated: bool) -> list[float]:
        """Gives each pair's logit or, if `activated`, that after the model's activation, such as a sigmoid."""
        logits = await rerank(self._lease, self._pairs, self._context.engine_headers)
        activation = ACTIVATIONS[self._context.model.purpose.activation]
        return list(map(activation, logits)) if activated else logits
