"""Generating and scoring."""

import os
import time

from msgspec.structs import replace

from tokenway.gateway import core
from tokenway.gateway.core import Context, Scoring, make_prompt, resolve_attachments
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody
from tokenway.gateway.dialects.responses import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.shared.pieces import encoded_list
from tokenway.gateway.dialects.shared.writer import Envelope, GenerationBody
from tokenway.gateway.operations.prepared import OnFinish, Prepared, Stream, check_task
from tokenway.gateway.schema import Chat, Usage
from tokenway.gateway.storage import ResponseStore


async def generate(body: GenerationBody, context: Context, on_finish: OnFinish | None = None) -> Prepared:
    """Prepares a request in any dialect of generation."""
    model = context.model
    caller = context.caller
    check_task(model, "generate")
    request = await caller.compute(body.request, context.adjustments)
    if isinstance(request.input, Chat):
        request = replace(request, input=await resolve_attachments(request.input, context))
    generation = await core.generate(request, context)
    envelope = Envelope(
        id=os.urandom(12).hex(),
        model=model.name,
        created=int(time.time()),
        prompts=generation.prompts,
        labels=model.tokenizer.labels,
        sampling=generation.sampling,
        collect=encoded_list if context.replies_in_json and generation.has_large_reply else list,
    )
    writer = body.writer(envelope)

    async def reply() -> object:
        choices = await generation.whole()
        usage = generation.usage
        if generation.has_large_reply:
            whole = await caller.offload(writer.whole, choices, usage)
        else:
            whole = writer.whole(choices, usage)
        if on_finish:
            await on_finish(usage)
        return whole

    stream = Stream(generation, writer, on_finish) if request.stream else None
    return Prepared(reply, generation, stream, request.field_names, writer.reply_id)


async def respond(body: ResponsesBody, context: Context, store: ResponseStore) -> Prepared:
    """Prepares a request in the Responses API, which may go on from stored responses and be stored in its turn."""
    if body.store and not store.enabled:
        context.adjustments.add("store", "store", "this server stores nothing")
    stores = store.enabled and body.store is not False
    conversation = await store.recall(body.previous_response_id, body.items)
    context.caller.request_bytes += conversation.recalled_bytes
    resolved = ResolvedBody(body, conversation.earlier, conversation.items, stores=stores)

    async def save(usage: Usage) -> None:
        """Stores the reply before it ends, so that the client's next request finds it."""
        reply = resolved.finished_reply(usage)
        reply.store = await store.save(conversation, reply)

    return await generate(resolved, context, save if stores else None)


async def likelihoods(body: LikelihoodsBody, context: Context) -> Prepared:
    model = context.model
    caller = context.caller
    check_task(model, "generate")
    given = await caller.compute(body.model_input, context.adjustments)
    if isinstance(given, Chat):
        given = await resolve_attachments(given, context)

    def prepare() -> Scoring:
        prompt = make_prompt(context, given, add_special_tokens=body.add_special_tokens is not False)
        return Scoring(context, prompt, body.candidates, end_of_turn=body.scores_end_of_turn)

    async def reply() -> object:
        scored = await scoring.run()
        return await caller.compute(body.reply, model.name, model.tokenizer.labels, scored, scoring.usage)

    scoring = await caller.compute(prepare)
    return Prepared(reply, scoring)
