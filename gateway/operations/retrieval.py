"""Embedding and reranking."""

import secrets
from functools import partial

from tokenway.gateway.core import Context, Embedding, PairWriter, Reranking, make_batch
from tokenway.gateway.dialects.embeddings import EmbeddingsBody
from tokenway.gateway.dialects.rerank import RerankBody
from tokenway.gateway.operations.prepared import Prepared, check_task


async def embeddings(body: EmbeddingsBody, context: Context) -> Prepared:
    check_task(context.model, "embed")
    caller = context.caller
    embedding = await caller.compute(lambda: Embedding(context, body.inputs(), body.kept_tokens()))

    async def reply() -> object:
        write = partial(body.reply, context.model.name, await embedding.run(), embedding.known_tokens)
        return await caller.offload(write) if embedding.has_large_reply else write()

    return Prepared(reply, embedding)


async def rerank(body: RerankBody, context: Context) -> Prepared:
    check_task(context.model, "rerank")
    reply_id = secrets.token_hex(12)

    def prepare() -> Reranking:
        texts = body.texts()
        writer = PairWriter(
            context,
            body.query,
            pair_tokens=body.kept_tokens(),
            query_tokens=body.max_tokens_per_query,
            document_tokens=body.max_tokens_per_doc,
        )
        pairs = (writer.pair(text, f"documents[{i}]") for i, text in enumerate(texts))
        return Reranking(context, make_batch(pairs, "documents"))

    async def reply() -> object:
        scores = await reranking.run(activated=body.use_activation is not False)
        return body.reply(reply_id, context.model.name, scores, reranking.known_tokens)

    reranking = await context.caller.compute(prepare)
    return Prepared(reply, reranking, reply_id=reply_id)
