"""A query and its documents, as the pairs that a cross-encoder reads."""

from functools import cache

from msgspec import Struct

from tokenway.backends import Pair
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.errors import bad_field
from tokenway.gateway.text.tokens.tokenizer import Tokenizer

UNKNOWN_CONTEXT = 2**20  # while no engine has been reached; one that comes up refuses what is too long for it


class _Part(Struct, frozen=True):
    """A query or a document. Its text always gives its ids, since an engine may take either."""

    text: str
    ids: list[int]
    is_whole: bool


class PairWriter:
    def __init__(
        self,
        model: ServedModel,
        query: str,
        *,
        pair_tokens: int | None,
        query_tokens: int | None,
        document_tokens: int | None,
    ) -> None:
        """The three limits are the client's. A cut that only the model's context calls for is an adjustment."""
        self._tokenizer = tokenizer = model.tokenizer
        self._context = model.fleet.context_length or UNKNOWN_CONTEXT
        self._may_cut, self._document_tokens = pair_tokens is not None, document_tokens
        limit = min(pair_tokens, self._context) if pair_tokens and pair_tokens > 0 else self._context
        self._room = limit - tokenizer.pair_frame.size
        if self._room < 2:
            raise bad_field(
                "truncate_prompt_tokens", f"must be at least {tokenizer.pair_frame.size + 2} for this model"
            )
        self._query = whole = self._read(query, query_tokens)
        self._cut_query = cache(lambda tokens: _cut(tokenizer, whole, tokens))

    def pair(self, text: str, param: str) -> Pair:
        document = self._read(text, self._document_tokens)
        query_tokens, document_tokens = _shares(len(self._query.ids), len(document.ids), self._room)
        query, document = self._cut_query(query_tokens), _cut(self._tokenizer, document, document_tokens)
        for part, name in (query, "query"), (document, param):
            if not (part.is_whole or self._may_cut):
                adjust(
                    name, "context", f"a query and a document do not fit this model's {self._context} tokens together"
                )
        ids, second_segment = self._tokenizer.pair_frame.around(query.ids, document.ids)
        return Pair(ids=ids, second_segment=second_segment, query=query.text, document=document.text)

    def _read(self, text: str, most: int | None) -> _Part:
        """Tokenizing megabytes takes seconds, so no more is read than the longest tokens could cover."""
        start = text[: self._room * self._tokenizer.longest_token]
        part = _Part(start, self._tokenizer.encode(start), len(start) == len(text))
        if most and len(part.ids) > most:
            part = _cut(self._tokenizer, part, most)
            return _Part(part.text, part.ids, True)  # all that the client wants read
        return part


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each may keep. The longer gives way first, as in transformers' `longest_first`."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _cut(tokenizer: Tokenizer, part: _Part, tokens: int) -> _Part:
    return part if len(part.ids) <= tokens else _Part(*tokenizer.cut(part.text, tokens), False)
