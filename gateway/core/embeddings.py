"""Texts to vectors."""

from collections.abc import Sequence

from tokenway.gateway.core.batch_work import BatchWork
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import make_batch, make_prompt
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Prompt

_ENTRIES_PER_VECTOR = 200  # the memory of about a thousand dimensions


class Embedding(BatchWork):
    def __init__(
        self, model: ServedModel, inputs: Sequence[str | Sequence[int]], caller: Caller, keep: int | None = None
    ) -> None:
        """Each input is cut to `keep` tokens, or with -1 to as many as fit. Otherwise none is cut."""
        prompts = (_cut(model, given, keep) if keep else make_prompt(model, given, "input") for given in inputs)
        self._inputs = [prompt.ids for prompt in make_batch(prompts, "input")]
        super().__init__(model, sum(map(len, self._inputs)), caller)
        self.entries = len(inputs) * _ENTRIES_PER_VECTOR

    async def run(self) -> list[list[float]]:
        return await self._lease.embed(self._inputs, self._headers)


def _cut(model: ServedModel, given: str | Sequence[int], keep: int) -> Prompt:
    """Its start. A text keeps the tokens that close it, which some models pool by."""
    tokenizer = model.tokenizer
    limits = [limit for limit in (keep, model.fleet.context_length) if limit and limit > 0]
    if not limits:  # no engine has been reached yet
        return make_prompt(model, given, "input")
    keep = min(limits)
    if isinstance(given, str):
        if keep <= (frame := len(tokenizer.opening) + len(tokenizer.closing)):
            raise bad_field("truncate_prompt_tokens", f"must be at least {frame + 1} for this model")
        ids = tokenizer.encode(given[: keep * tokenizer.longest_token], add_special_tokens=True)
        given = ids if len(ids) <= keep else ids[: keep - len(tokenizer.closing)] + tokenizer.closing
    return make_prompt(model, given[:keep], "input")
