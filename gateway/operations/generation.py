"""Generating and scoring."""

import time
from os import urandom

from msgspec.structs import replace

from tokenway.gateway import core
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.core import Caller, Scoring, ServedModel, make_prompt
from tokenway.gateway.core.work import INLINE_ENTRIES
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody
from tokenway.gateway.dialects.responses import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.shared.pieces import encoded_list
from tokenway.gateway.dialects.shared.writer import Envelope, GenerationBody
from tokenway.gateway.operations.prepared import OnFinish, Prepared, Stream, check_kind
from tokenway.gateway.operations.reading import read_input
from tokenway.gateway.schema import Usage
from tokenway.gateway.storage import ResponseStore


async def generate(
    body: GenerationBody, model: ServedModel, caller: Caller, on_finish: OnFinish | None = None
) -> Prepared:
    """Every dialect of generation."""
    check_kind(model)
    caller = caller.within(model, body.cache_salt)
    request, images = await read_input(body.request, model, caller)
    generation = await core.generate(model, replace(request, images=images) if images else request, caller)
    heading, tokenizer = (urandom(12).hex(), model.name, int(time.time())), model.tokenizer
    collect = encoded_list if caller.reads_json and generation.entries > INLINE_ENTRIES else list
    writer = body.writer(Envelope(*heading, generation.prompts, tokenizer.spellings, tokenizer.token_json, collect))

    async def reply() -> object:
        choices = await generation.whole()
        usage = generation.usage
        if generation.entries > INLINE_ENTRIES:
            whole = await caller.offload(writer.whole, choices, usage)
        else:
            whole = writer.whole(choices, usage)
        if on_finish:
            await on_finish(usage)
        return whole

    return Prepared(
        reply, generation, Stream(generation, writer, on_finish) if request.stream else None, request.field_names
    )


async def respond(body: ResponsesBody, model: ServedModel, caller: Caller, store: ResponseStore) -> Prepared:
    """Generation in the Responses API, which may go on from stored responses and be stored in its turn."""
    if body.store and not store.enabled:
        adjust("store", "store", "this server stores nothing")
    stores = store.enabled and body.store is not False
    conversation = await store.recall(body.previous_response_id, body.items)
    resolved = ResolvedBody(body, conversation.earlier, conversation.items, stores=stores)
    caller = replace(caller, request_bytes=caller.request_bytes + conversation.recalled_bytes)

    async def save(usage: Usage) -> None:
        """Before the reply ends, so that the client's next request finds it."""
        reply = resolved.finished_reply(usage)
        reply.store = await store.save(conversation, reply)

    return await generate(resolved, model, caller, save if stores else None)


async def likelihoods(body: LikelihoodsBody, model: ServedModel, caller: Caller) -> Prepared:
    check_kind(model)
    caller = caller.within(model, body.cache_salt)
    given, images = await read_input(body.model_input, model, caller)

    def prepare() -> Scoring:
        special = body.add_special_tokens is not False
        prompt = make_prompt(model, given, cache_salt=caller.cache_salt, images=images, add_special_tokens=special)
        return Scoring(model, prompt, body.candidates, body.scores_end_of_turn, caller)

    async def reply() -> object:
        scored = await scoring.run()
        return await caller.compute(body.reply, model.name, model.tokenizer.spellings, scored, scoring.usage)

    scoring = await caller.compute(prepare)
    return Prepared(reply, scoring)
