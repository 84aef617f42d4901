"""Between text and ids, with no engine."""

from tokenway.gateway.core import Context, check_ids, make_prompt, resolve_attachments
from tokenway.gateway.dialects.anthropic import CountTokensBody, TokenCountReply
from tokenway.gateway.dialects.responses import InputTokensReply, ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody
from tokenway.gateway.errors import bad_field, renaming
from tokenway.gateway.limits import MAX_SPELLED_BYTES
from tokenway.gateway.operations.prepared import Prepared, check_task
from tokenway.gateway.schema import Chat
from tokenway.gateway.storage import ResponseStore

_IDS_AT_ONCE = 16_384  # spelling keeps other threads waiting for the GIL


async def tokenize(body: TokenizeBody, context: Context) -> Prepared:
    model = context.model
    given = await context.caller.compute(body.model_input, context.adjustments)
    if isinstance(given, Chat):
        given = await resolve_attachments(given, context)

    def reply() -> object:
        prompt = make_prompt(context, given, add_special_tokens=body.add_special_tokens is not False, counting=True)
        return body.reply(prompt.ids, model.tokenizer.labels, model.tokenizer.control_ids, model.fleet.context_length)

    return Prepared(lambda: context.caller.compute(reply))


async def count_tokens(body: CountTokensBody, context: Context) -> Prepared:
    check_task(context.model, "generate")
    with renaming(body.FIELD_NAMES):
        chat = await context.caller.compute(body.chat, context.adjustments)
        chat = await resolve_attachments(chat, context)

    def reply() -> object:
        with renaming(body.FIELD_NAMES):
            return TokenCountReply(len(make_prompt(context, chat, counting=True).ids))

    return Prepared(lambda: context.caller.compute(reply), field_names=body.FIELD_NAMES)


async def count_input_tokens(body: ResponsesBody, context: Context, store: ResponseStore) -> Prepared:
    """Counts the prompt that a request in the Responses API would have."""
    check_task(context.model, "generate")
    conversation = await store.recall(body.previous_response_id, body.items)
    context.caller.request_bytes += conversation.recalled_bytes
    resolved = ResolvedBody(body, conversation.earlier, conversation.items, stores=False)
    request = await context.caller.compute(resolved.request, context.adjustments)
    assert isinstance(request.input, Chat)
    chat = await resolve_attachments(request.input, context)

    def reply() -> object:
        with renaming(request.field_names):
            return InputTokensReply(len(make_prompt(context, chat, counting=True).ids))

    return Prepared(lambda: context.caller.compute(reply), field_names=request.field_names)


async def detokenize(body: DetokenizeBody, context: Context) -> Prepared:
    def reply() -> object:
        check_ids(context.model, body.tokens, "tokens")
        text = bytearray()
        for start in range(0, len(body.tokens), _IDS_AT_ONCE):
            text += context.model.tokenizer.spell(body.tokens[start : start + _IDS_AT_ONCE])
            if len(text) > MAX_SPELLED_BYTES:
                raise bad_field("tokens", f"they spell more than {MAX_SPELLED_BYTES} bytes")
        return DetokenizeReply(text.decode(errors="replace"))

    return Prepared(lambda: context.caller.compute(reply))
