"""The one translator from raw logprobs to every shape that clients read."""

from collections.abc import Sequence

from msgspec import Struct

from tokenway.backends import Score
from tokenway.gateway.events import Entry
from tokenway.gateway.schema import Prompt, Spellings

FLOOR = -9999.0  # stands for minus infinity, which JSON lacks


class Alternative(Struct, omit_defaults=True, gc=False):
    token: str
    logprob: float
    bytes: Sequence[int]
    id: int | None = None  # with `return_token_ids`


class TokenLogprob(Struct, omit_defaults=True, gc=False):
    token: str
    logprob: float
    bytes: Sequence[int]
    top_logprobs: list[Alternative]
    id: int | None = None


class ChatLogprobs(Struct, gc=False):
    content: list[TokenLogprob]
    refusal: None = None


class TogetherLogprobs(Struct, omit_defaults=True, gc=False):
    token_ids: list[int]
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


class CompletionLogprobs(Struct, omit_defaults=True, gc=False):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    top_token_ids: list[dict[str, int] | None] | None = None  # with `return_token_ids`; keyed as `top_logprobs`


def finite(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR


class Translator:
    def __init__(self, spellings: Spellings, *, with_ids: bool = False) -> None:
        self._spellings = spellings
        self._with_ids = with_ids

    def names(self, ids: Sequence[int]) -> list[str]:
        return [self._spellings[token_id][0] for token_id in ids]

    def tokens(self, entries: Sequence[Entry]) -> list[TokenLogprob]:
        spellings, with_ids = self._spellings, self._with_ids
        tokens = []
        for entry in entries:
            top = []
            for token_id, logprob in entry.score.top:
                name, data = spellings[token_id]
                top.append(Alternative(name, finite(logprob), data, token_id if with_ids else None))
            name, data = spellings[entry.id]
            tokens.append(TokenLogprob(name, finite(entry.score.logprob), data, top, entry.id if with_ids else None))
        return tokens

    def together(self, ids: Sequence[int], scores: Sequence[Score | None]) -> TogetherLogprobs:
        logprobs = TogetherLogprobs(list(ids), self.names(ids), _logprobs(scores))
        if any(score and score.top for score in scores):
            logprobs.top_logprobs = self._alternatives(scores)
        return logprobs

    def completion(
        self, entries: Sequence[Entry], start: int, prompt: Prompt | None = None, prompt_scores: Sequence[Score] = ()
    ) -> CompletionLogprobs:
        """`start` is where the generated text begins. An echoed `prompt` comes first."""
        ids = [entry.id for entry in entries]
        scores: list[Score | None] = [entry.score for entry in entries]
        offsets = [start + entry.offset for entry in entries]
        if prompt:
            ids, scores, offsets = [*prompt.ids, *ids], [None, *prompt_scores, *scores], [*prompt.offsets, *offsets]
        logprobs = CompletionLogprobs(self.names(ids), _logprobs(scores), self._alternatives(scores), offsets)
        if self._with_ids:
            logprobs.top_token_ids = list(map(_ids_by_name, logprobs.top_logprobs, scores))
        return logprobs

    def _alternatives(self, scores: Sequence[Score | None]) -> list[dict[str, float] | None]:
        return [None if score is None else self._by_name(score) for score in scores]

    def _by_name(self, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in score.top:
            name = self._spellings[token_id][0]
            # Two tokens can be spelled alike: SentencePiece has both "A" and <0x41>.
            top[f"token_id:{token_id}" if name in top else name] = finite(logprob)
        return top


def _ids_by_name(top: dict[str, float] | None, score: Score | None) -> dict[str, int] | None:
    if top is None or score is None:
        return None
    return {name: token_id for name, (token_id, _) in zip(top, score.top, strict=True)}


def _logprobs(scores: Sequence[Score | None]) -> list[float | None]:
    return [None if score is None else finite(score.logprob) for score in scores]
