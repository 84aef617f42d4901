"""A request to its events. Streams and whole replies, in every dialect and through every door, come this way."""

from collections.abc import AsyncGenerator

from tokenway.backends import TokenRequest
from tokenway.gateway.core.answer import Answer
from tokenway.gateway.core.merging import gather, merge
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.prompts import check_entries
from tokenway.gateway.core.rollouts.answer import RolloutAnswer
from tokenway.gateway.core.sampling import seeded
from tokenway.gateway.core.validation import ValidRequest, compiles_grammar, validate
from tokenway.gateway.core.work import Caller, Work
from tokenway.gateway.errors import renaming
from tokenway.gateway.events import Event, FinishReason
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.fleet.watchdog import longest_step
from tokenway.gateway.schema import Request, Usage

_ENTRIES_PER_REPORT = 4096
UNBOUNDED = 2**31  # an open-ended answer is clipped to its replica's context


async def generate(model: ServedModel, request: Request, caller: Caller) -> "Generation":
    """Check the request. No engine is asked until the events are read."""
    with renaming(request.field_names):
        valid = await (caller.offload if compiles_grammar(request) else caller.compute)(
            validate, request, model, caller
        )
    return Generation(model, request, valid, caller)


class Generation(Work):
    def __init__(self, model: ServedModel, request: Request, valid: ValidRequest, caller: Caller) -> None:
        super().__init__(sum(len(prompt.ids) for prompt in valid.prompts), valid.prompt_entries)
        self.request, self.prompts = request, valid.prompts
        self._model, self._valid, self._caller = model, valid, caller
        self._count = len(valid.prompts) * request.n
        self._answers: list[Answer] = []
        self._entries_told = self.entries

    def events(self) -> AsyncGenerator[Event, None]:
        """Those of all the choices, as they come."""
        streams = (self._answer(index, whole=False).events() for index in range(self._count))
        return merge(streams, self._count) if self._count > 1 else next(streams)

    async def whole(self) -> list[list[Event]]:
        """Each choice's events. Since none is seen before the last, a choice may be started again."""
        return await gather(lambda index: self._answer(index, whole=True).whole(self._grow), self._count)

    @property
    def usage(self) -> Usage:
        usage, has_run = Usage(self.known_tokens), False
        for answer in self._answers:
            reader, sequence = answer.draft.reader, answer.sequence
            has_run |= sequence.has_run or reader.finish is not None
            # An answer that was broken off also costs the tokens that were not sent.
            usage.completion_tokens += reader.tokens if reader.finish else max(reader.tokens, len(sequence.ids))
            usage.reasoning_tokens += reader.reasoning_tokens
            if answer.index % self.request.n == 0:  # a prompt counts once, however many choices it has
                usage.cached_tokens += sequence.cached_tokens
                usage.prompt_tokens += sequence.image_tokens
        return usage if has_run else Usage()

    @property
    def charged_tokens(self) -> int:
        """With those that were taken back."""
        usage, made = self.usage, sum(answer.sequence.engine_tokens for answer in self._answers)
        return usage.prompt_tokens + (
            max(made, usage.completion_tokens) if self._valid.is_steered else usage.completion_tokens
        )

    @property
    def first_token_at(self) -> float | None:
        return min(filter(None, [answer.sequence.first_step_at for answer in self._answers]), default=None)

    @property
    def finishes(self) -> list[FinishReason]:
        return [finish for answer in self._answers if (finish := answer.draft.reader.finish)]

    def _grow(self, tokens: int) -> None:
        self.entries += tokens * (1 + (self.request.top_logprobs or 0))
        if (untold := self.entries - self._entries_told) > _ENTRIES_PER_REPORT:
            self._entries_told = self.entries
            param = self.request.field_names.get("max_tokens", "max_tokens")
            check_entries(self.entries, param, "ask for a stream, or for fewer tokens, choices or alternatives")
            if self.on_growth:
                self.on_growth(untold)

    def _answer(self, index: int, *, whole: bool) -> Answer:
        request, valid, fleet = self.request, self._valid, self._model.fleet
        prompt = valid.prompts[index // request.n]
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens = self._model.defaults.max_tokens or UNBOUNDED
        if valid.open_ended and (limit := fleet.context_length):
            max_tokens = min(max_tokens, max(1, limit - len(prompt.ids)))
        counts = [count for count in (request.top_logprobs, request.prompt_logprobs) if count is not None]
        asked = TokenRequest(
            prompt=prompt.ids,
            max_tokens=max_tokens,
            sampling=seeded(valid.sampling, request.seed, index % request.n),
            stop_ids=valid.stop_ids,
            top_logprobs=max(counts, default=None),
            score_prompt_from=1 if request.prompt_logprobs is not None or (request.echo and counts) else None,
            constraint=valid.constraint,
            images=prompt.images,
            step_tokens=longest_step(fleet.settings.timeouts) if whole and not valid.may_interrupt else 1,
            cache_salt=self._caller.cache_salt,
            headers=self._caller.headers,
        )
        sequence = TokenSequence(
            fleet,
            asked,
            self._caller.tenant,
            prompt.affinity,
            prompt.first_image,
            open_ended=valid.open_ended,
            restartable=whole,
        )
        self._leases.append(sequence.lease)
        kind = RolloutAnswer if self._model.settings.rollouts else Answer
        self._answers.append(kind(index, valid, self._model, sequence, self._caller))
        return self._answers[-1]
