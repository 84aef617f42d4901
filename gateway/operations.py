"""What the API can do, from a dialect's body to its reply. HTTP and the Python API both call these."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenway.gateway import core
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.core import Caller, Embedding, Generation, Scoring, ServedModel, Work, check_ids, make_prompt
from tokenway.gateway.dialects.anthropic import CountTokensBody, TokenCountReply
from tokenway.gateway.dialects.embeddings import EmbeddingsBody
from tokenway.gateway.dialects.likelihoods import LikelihoodsBody
from tokenway.gateway.dialects.responses import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.shared.writer import Envelope, GenerationBody, Writer
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody
from tokenway.gateway.errors import bad_field, renaming
from tokenway.gateway.schema import Request, Usage
from tokenway.gateway.storage import ResponseStore

INLINE_TOKENS = 1000  # a longer reply is built on a worker thread, so that other streams keep flowing

OnFinish = Callable[[Usage], Awaitable[None]]  # runs once the writer has had every event


class Stream(Struct, frozen=True):
    generation: Generation
    writer: Writer
    on_finish: OnFinish | None = None

    async def closing(self) -> bytes:
        if self.on_finish:
            await self.on_finish(self.generation.usage)
        return self.writer.closing(self.generation.usage)


class Prepared(Struct, frozen=True):
    """A request that has passed its checks. No engine has been asked, so a door may still turn it away."""

    reply: Callable[[], Awaitable[object]]
    work: Work | None = None
    stream: Stream | None = None  # to be read in place of `reply`
    field_names: Mapping[str, str] = {}  # what the client calls the fields that adjustments name


Operation = Callable[[Any, ServedModel, Caller], Awaitable[Prepared]]


async def generate(
    body: GenerationBody, model: ServedModel, caller: Caller, on_finish: OnFinish | None = None
) -> Prepared:
    """Every dialect of generation."""
    _check_kind(model, embeddings=False)
    request = await caller.compute(body.request)
    generation = await core.generate(model, request, caller)
    envelope = Envelope(
        secrets.token_hex(12), model.name, int(time.time()), generation.prompts, model.tokenizer.spellings
    )
    writer = body.writer(envelope)

    async def reply() -> object:
        choices = await generation.whole()
        usage = generation.usage
        if _scored_tokens(request, usage) > INLINE_TOKENS:
            whole = await asyncio.to_thread(writer.whole, choices, usage)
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
    _check_kind(model, embeddings=False)

    def prepare() -> Scoring:
        prompt = make_prompt(model, body.model_input(), add_special_tokens=body.add_special_tokens is not False)
        return Scoring(model, prompt, body.candidates, body.scores_end_of_turn, caller)

    async def reply() -> object:
        return body.reply(model.name, model.tokenizer.spellings, await scoring.run(), scoring.usage)

    scoring = await caller.compute(prepare)
    return Prepared(reply, scoring)


async def embeddings(body: EmbeddingsBody, model: ServedModel, caller: Caller) -> Prepared:
    _check_kind(model, embeddings=True)
    embedding = await caller.compute(lambda: Embedding(model, body.inputs(), caller))

    async def reply() -> object:
        return body.reply(model.name, await embedding.run(), embedding.known_tokens)

    return Prepared(reply, embedding)


async def tokenize(body: TokenizeBody, model: ServedModel, caller: Caller) -> Prepared:
    def reply() -> object:
        special = body.add_special_tokens is not False
        ids = make_prompt(model, body.model_input(), add_special_tokens=special, counting=True).ids
        return body.reply(ids, model.tokenizer.spellings, model.tokenizer.control_ids, model.fleet.context_length)

    return Prepared(lambda: caller.compute(reply))


async def count_tokens(body: CountTokensBody, model: ServedModel, caller: Caller) -> Prepared:
    def reply() -> object:
        with renaming(body.FIELD_NAMES):
            return TokenCountReply(len(make_prompt(model, body.chat(), counting=True).ids))

    _check_kind(model, embeddings=False)
    return Prepared(lambda: caller.compute(reply), field_names=body.FIELD_NAMES)


async def detokenize(body: DetokenizeBody, model: ServedModel, caller: Caller) -> Prepared:
    def reply() -> object:
        check_ids(model, body.tokens, "tokens")
        return DetokenizeReply(model.tokenizer.spell(body.tokens).decode(errors="replace"))

    return Prepared(lambda: caller.compute(reply))


def _scored_tokens(request: Request, usage: Usage) -> int:
    in_answer = request.top_logprobs is not None
    in_prompt = (in_answer and request.echo) or request.prompt_logprobs is not None
    return usage.completion_tokens * in_answer + usage.prompt_tokens * request.n * in_prompt


def _check_kind(model: ServedModel, *, embeddings: bool) -> None:
    if model.settings.embeddings != embeddings:
        cause = "is not an embedding model" if embeddings else "only makes embeddings: use /v1/embeddings"
        raise bad_field("model", f"{model.name} {cause}")
