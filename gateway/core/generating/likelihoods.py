"""Scores candidate answers exactly, token by token."""

from collections.abc import Sequence

from msgspec.structs import replace

from tokenway.backends import TokenRequest
from tokenway.gateway.core.context import Context
from tokenway.gateway.core.merging import call_for_each
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.core.prompting.sizes import check_entries, check_room, check_text_length
from tokenway.gateway.core.work import Work
from tokenway.gateway.errors import bad_field, renaming
from tokenway.gateway.fleet import TokenSequence, generate
from tokenway.gateway.schema import Prompt, ScoredCandidate, Usage


class Scoring(Work):
    """The candidates of one request. Each is sent to an engine as the end of a prompt, which the engine scores."""

    def __init__(self, context: Context, prompt: Prompt, texts: Sequence[str], *, end_of_turn: bool) -> None:
        """With `end_of_turn`, each candidate's score includes the token that ends the turn after it."""
        self._prompt = prompt
        self._candidates = _tokenize_candidates(context.model, prompt, texts, end_of_turn=end_of_turn)
        self._sequences: list[TokenSequence] = []
        candidate_tokens = sum(map(len, self._candidates))
        super().__init__(context, len(prompt.ids) + candidate_tokens, entries=candidate_tokens)

    @property
    def usage(self) -> Usage:
        """The prompt counts once, and the candidates count as the completion."""
        prompt_tokens = len(self._prompt.ids)
        scored = [sequence for sequence in self._sequences if sequence.provenance.has_run]
        if not scored:
            return Usage()
        image_tokens = max(sequence.provenance.image_tokens for sequence in scored)
        candidate_tokens = sum(len(sequence.request.prompt) - prompt_tokens for sequence in scored)
        return Usage(prompt_tokens=prompt_tokens + image_tokens, completion_tokens=candidate_tokens)

    async def run(self) -> list[ScoredCandidate]:
        with renaming({"prompt_logprobs": "model"}):  # if no engine can score a prompt, the error blames the model
            return await call_for_each(self._score, len(self._candidates))

    async def _score(self, index: int) -> ScoredCandidate:
        context = self._context
        prompt = self._prompt
        ids = self._candidates[index]
        request = TokenRequest(
            prompt=[*prompt.ids, *ids],
            max_tokens=0,
            top_logprobs=0,
            score_prompt_from=len(prompt.ids),
            images=prompt.images,
            cache_salt=context.cache_salt,
            headers=context.engine_headers,
        )
        # The outline is of the prompt alone, so the candidates keep to one replica, which computes the prompt once.
        of_prompt = replace(request, prompt=prompt.ids)
        outline = context.model.fleet.router.outline(of_prompt, len(prompt.ids), prompt.first_image)
        sequence = TokenSequence(self._new_lease(outline), request, context.adjustments)
        self._sequences.append(sequence)
        scores = [score async for step in generate(sequence) for score in step.prompt_scores or ()]
        return ScoredCandidate(ids, scores)


def _tokenize_candidates(
    model: ServedModel, prompt: Prompt, texts: Sequence[str], *, end_of_turn: bool
) -> list[list[int]]:
    """Tokenizes each apart from the prompt, so that all are scored after the very same ids."""
    ending = []
    if end_of_turn:
        if model.format.end_of_turn is None:
            raise bad_field("end_of_turn", "this model has no end-of-turn token: set it to false")
        ending = [model.format.end_of_turn]
    candidates = []
    tokens = 0
    for i, text in enumerate(texts):
        param = f"candidates[{i}]"
        check_text_length(model, text, param)
        ids = model.tokenizer.encode_plain(text) + ending
        if not ids:
            raise bad_field(param, "is empty, so it has no tokens to score")
        check_room(model, len(prompt.ids), len(ids), param)
        tokens += len(ids)
        check_entries(tokens, "candidates", "give fewer or shorter ones")
        candidates.append(ids)
    return candidates
