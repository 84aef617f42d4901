"""Embedding and reranking."""

import secrets
from functools import partial

from tokenway.gateway.core import Caller, Embedding, PairWriter, Reranking, ServedModel
from tokenway.gateway.core.prompts import make_batch
from tokenway.gateway.core.work import INLINE_ENTRIES
from tokenway.gateway.dialects.embeddings import EmbeddingsBody
from tokenway.gateway.dialects.rerank import RerankBody
from tokenway.gateway.operations.prepared import Prepared, check_kind


async def embeddings(body: EmbeddingsBody, model: ServedModel, caller: Caller) -> Prepared:
    check_kind(model, embeddings=True)
    embedding = await caller.compute(lambda: Embedding(model, body.inputs(), caller, body.kept_tokens()))

    async def reply() -> object:
        write = partial(body.reply, model.name, await embedding.run(), embedding.known_tokens)
        return await caller.offload(write) if embedding.entries > INLINE_ENTRIES else write()

    return Prepared(reply, embedding)


async def rerank(body: RerankBody, model: ServedModel, caller: Caller) -> Prepared:
    check_kind(model, rerank=True)

    def prepare() -> Reranking:
        texts = body.texts()
        writer = PairWriter(
            model,
            body.query,
            pair_tokens=body.kept_tokens(),
            query_tokens=body.max_tokens_per_query,
            document_tokens=body.max_tokens_per_doc,
        )
        pairs = (writer.pair(text, f"documents[{i}]") for i, text in enumerate(texts))
        return Reranking(model, make_batch(pairs, "documents"), caller)

    async def reply() -> object:
        scores = await reranking.run(activated=body.use_activation is not False)
        return body.reply(secrets.token_hex(12), model.name, scores, reranking.known_tokens)

    reranking = await caller.compute(prepare)
    return Prepared(reply, reranking)
