"""Scores candidate answers exactly, token by token."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from msgspec import Struct

from tokenway.backends import Score, TokenRequest
from tokenway.gateway.core.merging import merge
from tokenway.gateway.core.model import Model
from tokenway.gateway.errors import bad_field
from tokenway.gateway.fleet import Ticket
from tokenway.gateway.schema import Chat, Prompt, ScoredCandidate, Usage


class Comparison(Struct, frozen=True):
    prompt: Prompt
    candidates: Sequence[Sequence[int]]

    @property
    def usage(self) -> Usage:
        return Usage(prompt_tokens=len(self.prompt.ids), completion_tokens=sum(map(len, self.candidates)))


def shared_prompt(model: Model, given: Chat | str | Sequence[int], add_special_tokens: bool) -> Prompt:
    if isinstance(given, Chat):
        return model.prompt(model.chat.render(given).text, "messages")
    return model.prompt(given, "prompt", add_special_tokens=add_special_tokens)


def plan_comparison(model: Model, prompt: Prompt, texts: Sequence[str], end_of_turn: bool) -> Comparison:
    """A candidate is tokenized apart from the prompt, so that all are scored after the very same ids."""
    ending = []
    if end_of_turn:
        if model.chat.end_of_turn is None:
            raise bad_field("end_of_turn", "this model has no end-of-turn token: set it to false")
        ending = [model.chat.end_of_turn]
    candidates = []
    for i, text in enumerate(texts):
        model.refuse_hopeless(text, f"candidates[{i}]")
        if not (ids := model.tokenizer.encode_plain(text) + ending):
            raise bad_field(f"candidates[{i}]", "is empty, so it has no tokens to score")
        model.check_room(len(prompt.ids), len(ids), f"candidates[{i}]")
        candidates.append(ids)
    return Comparison(prompt, candidates)


async def score_candidates(
    model: Model, comparison: Comparison, ticket: Ticket, headers: Mapping[str, str]
) -> list[ScoredCandidate]:
    prompt, candidates = comparison.prompt.ids, comparison.candidates
    ticket.affinity = len(prompt)  # one replica, which computes the shared prompt once

    async def score(index: int) -> AsyncGenerator[tuple[int, Sequence[Score]], None]:
        ids = [*prompt, *candidates[index]]
        asked = TokenRequest(prompt=ids, max_tokens=0, top_logprobs=0, score_prompt_from=len(prompt), headers=headers)
        async with aclosing(model.pool.generate(asked, ticket)) as steps:
            async for step in steps:
                if step.prompt_scores is not None:
                    yield index, step.prompt_scores

    async with aclosing(merge(map(score, range(len(candidates))), len(candidates))) as arrivals:
        scores = {index: found async for index, found in arrivals}
    return [ScoredCandidate(ids, scores[index]) for index, ids in enumerate(candidates)]
