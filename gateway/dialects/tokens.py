"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenway.gateway.dialects.shared.conversation import MessagesOrPrompt
from tokenway.gateway.dialects.shared.logprobs import Translator
from tokenway.gateway.limits import MAX_COUNTED_TOKENS
from tokenway.gateway.schema import TokenLabels


class TokenizeReply(Struct):
    count: int
    max_model_len: int | None  # null until an engine has been reached
    tokens: Sequence[int]
    token_strs: list[str] | UnsetType = UNSET
    control_token_ids: list[int] | UnsetType = UNSET  # those among `tokens`


class TokenizeBody(MessagesOrPrompt, kw_only=True):
    model: str | None = None
    return_token_strs: bool | None = None

    def reply(
        self, ids: Sequence[int], labels: TokenLabels, controls: frozenset[int], context_length: int | None
    ) -> TokenizeReply:
        reply = TokenizeReply(len(ids), context_length, ids)
        if self.return_token_strs:
            reply.token_strs = Translator(labels).names(ids)
            reply.control_token_ids = sorted(controls.intersection(ids))
        return reply


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int], Meta(max_length=MAX_COUNTED_TOKENS)]


class DetokenizeReply(Struct):
    prompt: str


class TokenizerInfo(Struct, omit_defaults=True):
    """The part of a tokenizer_config.json that clients read."""

    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    model_max_length: int | None  # null until an engine has been reached
    chat_template: str | None = None
