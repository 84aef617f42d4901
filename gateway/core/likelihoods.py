"""Scores candidate answers exactly, token by token."""

from collections.abc import Sequence

from tokenway.backends import TokenRequest
from tokenway.gateway.core.merging import gather
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import check_entries, check_room, check_text_length
from tokenway.gateway.core.work import Caller, Work
from tokenway.gateway.errors import bad_field, renaming
from tokenway.gateway.fleet import TokenSequence, generate
from tokenway.gateway.schema import Prompt, ScoredCandidate, Usage


class Scoring(Work):
    def __init__(
        self, model: ServedModel, prompt: Prompt, texts: Sequence[str], end_of_turn: bool, caller: Caller
    ) -> None:
        """A candidate is tokenized apart from the prompt, so that all are scored after the very same ids."""
        self._model, self._prompt, self._caller = model, prompt.ids, caller
        self._images, self._first_image = prompt.images, prompt.first_image
        ending = [model.format.end_of_turn] if end_of_turn and model.format.end_of_turn is not None else []
        if end_of_turn and not ending:
            raise bad_field("end_of_turn", "this model has no end-of-turn token: set it to false")
        self._candidates: list[list[int]] = []
        self._sequences: list[TokenSequence] = []
        tokens = 0
        for i, text in enumerate(texts):
            self._candidates.append(self._tokenize(text, ending, f"candidates[{i}]"))
            check_entries(tokens := tokens + len(self._candidates[-1]), "candidates", "give fewer or shorter ones")
        super().__init__(len(prompt.ids) + tokens, tokens)

    @property
    def usage(self) -> Usage:
        scored = [len(it.request.prompt) - len(self._prompt) for it in self._sequences if it.has_run]
        image_tokens = max((sequence.image_tokens for sequence in self._sequences), default=0)
        return Usage(len(self._prompt) + image_tokens, 0, sum(scored)) if scored else Usage()

    async def run(self) -> list[ScoredCandidate]:
        with renaming({"prompt_logprobs": "model"}):
            return await gather(self._score, len(self._candidates))

    def _tokenize(self, text: str, ending: list[int], param: str) -> list[int]:
        check_text_length(self._model, text, param)
        if not (ids := self._model.tokenizer.encode_plain(text) + ending):
            raise bad_field(param, "is empty, so it has no tokens to score")
        check_room(self._model, len(self._prompt), len(ids), param)
        return ids

    async def _score(self, index: int) -> ScoredCandidate:
        ids, start, caller = self._candidates[index], len(self._prompt), self._caller
        request = TokenRequest(
            prompt=[*self._prompt, *ids],
            max_tokens=0,
            top_logprobs=0,
            score_prompt_from=start,
            images=self._images,
            cache_salt=caller.cache_salt,
            headers=caller.headers,
        )
        # The affinity sends all candidates to one replica, which computes the shared prompt once.
        sequence = TokenSequence(self._model.fleet, request, caller.tenant, start, self._first_image)
        self._sequences.append(sequence)
        self._leases.append(sequence.lease)
        return ScoredCandidate(ids, [score async for step in generate(sequence) for score in step.prompt_scores or ()])
