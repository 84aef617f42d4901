"""Between text and ids, with no engine."""

from tokenway.gateway.core import Caller, ServedModel, check_ids, make_prompt
from tokenway.gateway.dialects.anthropic import CountTokensBody, TokenCountReply
from tokenway.gateway.dialects.tokens import DetokenizeBody, DetokenizeReply, TokenizeBody
from tokenway.gateway.errors import bad_field, renaming
from tokenway.gateway.limits import MAX_SPELLED_BYTES
from tokenway.gateway.operations.prepared import Prepared, check_kind
from tokenway.gateway.operations.reading import read_input

_IDS_AT_ONCE = 16_384  # spelling holds the GIL


async def tokenize(body: TokenizeBody, model: ServedModel, caller: Caller) -> Prepared:
    caller = caller.within(model, body.cache_salt)
    given, images = await read_input(body.model_input, model, caller)

    def reply() -> object:
        special = body.add_special_tokens is not False
        ids = make_prompt(
            model, given, cache_salt=caller.cache_salt, images=images, add_special_tokens=special, counting=True
        ).ids
        return body.reply(ids, model.tokenizer.spellings, model.tokenizer.control_ids, model.fleet.context_length)

    return Prepared(lambda: caller.compute(reply))


async def count_tokens(body: CountTokensBody, model: ServedModel, caller: Caller) -> Prepared:
    def reply() -> object:
        with renaming(body.FIELD_NAMES):
            return TokenCountReply(
                len(make_prompt(model, chat, cache_salt=caller.cache_salt, images=images, counting=True).ids)
            )

    check_kind(model)
    caller = caller.within(model, body.cache_salt)
    with renaming(body.FIELD_NAMES):
        chat, images = await read_input(body.chat, model, caller)
    return Prepared(lambda: caller.compute(reply), field_names=body.FIELD_NAMES)


async def detokenize(body: DetokenizeBody, model: ServedModel, caller: Caller) -> Prepared:
    def reply() -> object:
        check_ids(model, body.tokens, "tokens")
        text = bytearray()
        for start in range(0, len(body.tokens), _IDS_AT_ONCE):
            text += model.tokenizer.spell(body.tokens[start : start + _IDS_AT_ONCE])
            if len(text) > MAX_SPELLED_BYTES:
                raise bad_field("tokens", f"they spell more than {MAX_SPELLED_BYTES} bytes")
        return DetokenizeReply(text.decode(errors="replace"))

    return Prepared(lambda: caller.compute(reply))
