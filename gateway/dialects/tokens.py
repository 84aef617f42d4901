"""/tokenize and /detokenize, in vLLM's shapes."""

from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType

from tokenway.gateway.dialects.shared.conversation import MessagesOrPrompt
from tokenway.gateway.dialects.shared.logprobs import Translator
from tokenway.gateway.schema import Spellings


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
        self, ids: Sequence[int], spellings: Spellings, controls: frozenset[int], context_length: int | None
    ) -> TokenizeReply:
        reply = TokenizeReply(len(ids), context_length, ids)
        if self.return_token_strs:
            reply.token_strs = Translator(spellings).names(ids)
            reply.control_token_ids = sorted(controls.intersection(ids))
        return reply


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class DetokenizeReply(Struct):
    prompt: str
