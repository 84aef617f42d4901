"""Texts to vectors."""

from collections.abc import Sequence

from tokenway.gateway.core.context import Context
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.core.prompting.prompts import make_raw_prompt
from tokenway.gateway.core.prompting.sizes import make_batch
from tokenway.gateway.core.retrieval.batch_work import BatchWork
from tokenway.gateway.errors import bad_field
from tokenway.gateway.fleet.batches import embed

_ENTRIES_PER_VECTOR = 200  # the memory of about a thousand dimensions


class Embedding(BatchWork):
    """The inputs of one request to embed, as token ids."""

    def __init__(self, context: Context, inputs: Sequence[str | Sequence[int]], keep: int | None = None) -> None:
        """Each input is cut to its first `keep` tokens, or with -1 to as many as fit. Otherwise none is cut."""
        model = context.model
        limit = _limit(keep, model.fleet.context_length)
        fitted = (_start_of(given, limit, model) if limit else given for given in inputs)
        prompts = (make_raw_prompt(model, given, "input") for given in fitted)
        self._inputs = [prompt.ids for prompt in make_batch(prompts, "input")]
        super().__init__(context, sum(map(len, self._inputs)), entries=len(inputs) * _ENTRIES_PER_VECTOR)

    async def run(self) -> list[list[float]]:
        return await embed(self._lease, self._inputs, self._context.engine_headers)


def _limit(keep: int | None, context_length: int | None) -> int | None:
    """How many tokens to cut an input to. The context's length is not known until an engine has been reached."""
    if keep == -1:
        return context_length
    return min(keep, context_length) if keep and context_length else keep


def _start_of(given: str | Sequence[int], tokens: int, model: ServedModel) -> Sequence[int]:
    """Cuts an input to this many tokens. A text keeps the tokens that close it, which some models pool by."""
    if not isinstance(given, str):
        return given[:tokens]
    tokenizer = model.tokenizer
    frame = len(tokenizer.opening) + len(tokenizer.closing)
    if tokens <= frame:
        raise bad_field("truncate_prompt_tokens", f"must be at least {frame + 1} for this model")
    ids = tokenizer.encode(given[: tokens * tokenizer.longest_token], add_special_tokens=True)
    if len(ids) <= tokens:
        return ids
    return ids[: tokens - len(tokenizer.closing)] + tokenizer.closing
