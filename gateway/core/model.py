"""A model as the gateway serves it, and the prompts that it accepts."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.gateway.errors import ApiError, bad_field
from tokenway.gateway.fleet import Pool
from tokenway.gateway.schema import Chat, Prompt, SamplingChoices
from tokenway.gateway.text.formats.chat_format import ChatFormat
from tokenway.gateway.text.tokens.detokenizer import Detokenizer
from tokenway.gateway.text.tokens.tokenizer import Tokenizer


class Model(Struct, frozen=True, kw_only=True):
    name: str
    tokenizer: Tokenizer
    chat: ChatFormat
    pool: Pool
    defaults: SamplingChoices = SamplingChoices()
    default_max_tokens: int | None = None
    splits_reasoning: bool = True
    embeddings: bool = False

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.tokenizer.size:
            raise bad_field(param, f"this model's token ids go from 0 to {self.tokenizer.size - 1}")

    def check_room(self, prompt_tokens: int, answer_tokens: int, param: str) -> None:
        limit = self.pool.context_length
        if limit is not None and prompt_tokens + answer_tokens > limit:
            needed = f"{prompt_tokens + answer_tokens} ({prompt_tokens} in the prompt, {answer_tokens} for the answer)"
            raise _overflow(param, limit, needed)

    def encode(self, given: Chat | str | Sequence[int], *, add_special_tokens: bool) -> Sequence[int]:
        """The ids that an engine would be sent, however many or few."""
        if isinstance(given, Chat):
            return self.tokenizer.encode(self.chat.render(given).text)
        if isinstance(given, str):
            return self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        self.check_ids(given, "prompt")
        return given

    def prompt(
        self, given: str | Sequence[int], param: str, *, add_special_tokens: bool = False, echo: bool = False
    ) -> Prompt:
        """Text or ids, checked. Control tokens in text are parsed unless they have been masked."""
        if isinstance(given, str):
            self.refuse_hopeless(given, param)
            ids: Sequence[int] = self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        else:
            self.check_ids(ids := given, param)
        if not ids:
            raise bad_field(param, "is empty, and the model needs at least one token to start from")
        if (limit := self.pool.context_length) and len(ids) > limit:
            raise _overflow(param, limit, str(len(ids)))
        return self._echoed(ids, given) if echo else Prompt(ids)

    def refuse_hopeless(self, text: str, param: str) -> None:
        """Tokenizing megabytes takes seconds, which is wasted if even the longest tokens would not fit."""
        limit = self.pool.context_length
        if limit and len(text) > 8 * limit and (fewest := len(text) // self.tokenizer.longest_token) > limit:
            raise _overflow(param, limit, f"at least {fewest}")

    def _echoed(self, ids: Sequence[int], given: str | Sequence[int]) -> Prompt:
        detokenizer = Detokenizer(self.tokenizer.bytes_of)
        pieces, offsets = zip(*map(detokenizer.add, ids), strict=True)
        spelled = "".join(pieces) + detokenizer.flush()
        text = self.tokenizer.controls.unmask(given) if isinstance(given, str) else spelled
        if not spelled.endswith(text):  # the tokenizer normalised it: offsets can only point into what it made
            text = spelled
        added = len(spelled) - len(text)  # a BOS, or SentencePiece's leading space
        return Prompt(ids, text, [max(0, offset - added) for offset in offsets])


def _overflow(param: str, limit: int, needed: str) -> ApiError:
    cause = f"this model's maximum context length is {limit} tokens, and the request needs {needed}"
    return bad_field(param, cause, code="context_length_exceeded")
