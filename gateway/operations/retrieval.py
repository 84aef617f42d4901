"""Embedding."""

from tokenway.gateway.core import Caller, Embedding, ServedModel
from tokenway.gateway.dialects.embeddings import EmbeddingsBody
from tokenway.gateway.operations.prepared import Prepared, check_kind


async def embeddings(body: EmbeddingsBody, model: ServedModel, caller: Caller) -> Prepared:
    check_kind(model, embeddings=True)
    embedding = await caller.compute(lambda: Embedding(model, body.inputs(), caller))

    async def reply() -> object:
        return body.reply(model.name, await embedding.run(), embedding.known_tokens)

    return Prepared(reply, embedding)
