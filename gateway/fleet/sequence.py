"""One choice's tokens, which outlive any replica."""

import copy
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing
from typing import Literal

from msgspec.structs import replace

from tokenway.backends import Capabilities, EngineError, Sampling, Step, TokenRequest
from tokenway.gateway.adjustments import adjust
from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.fleet.fleet import Fleet
from tokenway.gateway.fleet.lease import Lease
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica
from tokenway.gateway.fleet.watchdog import longest_step

_MOST_FORCED = 4  # more tokens than this are scored as a prompt, in one request


class StartOverError(Exception):
    """No replica that is up can continue a restartable sequence, so it has to be reset."""


class TokenSequence:
    """Holds the ids so far, the checkpoint that made them, and one slot from its first token until `close`."""

    def __init__(
        self,
        fleet: Fleet,
        request: TokenRequest,
        tenant: str = "anonymous",
        affinity: int | None = None,  # how many leading tokens identify the conversation, where that is known
        first_image: bytes = b"",  # the digest of an image that identifies it too
        *,
        open_ended: bool = False,  # `max_tokens` is only a ceiling, to be clipped to the replica's context
        restartable: bool = False,  # nobody sees its tokens before the last
    ) -> None:
        self.request = request
        self.ids: list[int] = []
        self.cached_tokens = 0
        self.image_tokens = 0  # what an engine added to the prompt for its images
        self.checkpoint_label = ""
        self.weight_versions: list[str] = []
        self.engine_tokens = 0  # all that engines made for it, whether or not they were kept
        self.has_run = False  # an engine has given it a step, or was at work on it when it was abandoned
        self.first_step_at: float | None = None
        prefix_hash = None
        if fleet.routes_by_prefix:
            prefix_hash = fleet.prefixes.hash_of(request.prompt, affinity, request.cache_salt)
        if first_image and fleet.routes_by_prefix:
            prefix_hash = hash((prefix_hash or 0, int.from_bytes(first_image[:7])))
        self.lease = Lease(fleet, tenant, prefix_hash)
        self._fleet = fleet
        self._open_ended = open_ended
        self._restartable = restartable
        self._checkpoint: str | None = None
        self._prompt_scored = False
        self._broken_off_by: list[Capabilities] = []  # those of each replica that failed in mid-answer

    async def extend(self, request: TokenRequest, *, hidden: bool = False) -> AsyncGenerator[Step, None]:
        """Go on under a variant of the sequence's request, whose `max_tokens` counts the ids so far.

        The steps are those of one unbroken answer, unless they are `hidden`: then only `ids` counts, and a constraint
        begins again if its replica is lost. Raises only ApiError and StartOverError.
        """
        finish: Literal["stop", "length"] | None = "length" if 0 < request.max_tokens <= len(self.ids) else None
        while not finish:
            replica = await self._acquire(request)
            asked, before, advanced = self._remainder(request, replica), len(self.ids), False
            self._name_approximations(asked, replica)
            began = time.monotonic()
            self.has_run = True
            try:
                async with aclosing(replica.backend.generate(asked)) as steps:
                    with replica.watchdog.watch_generation(asked) as watch:
                        async for step in steps:
                            watch.heard()
                            if step.cached_tokens or step.prompt_tokens or step.weight_version:
                                self._note(step, replica, is_first_try=not before)
                            if step.ids or step.finish or step.prompt_scores is not None:  # else just a sign of life
                                if not advanced:
                                    advanced = True
                                    self._began_on(replica, request)
                                self.ids += step.ids
                                self.engine_tokens += len(step.ids)
                                if step.finish:
                                    replica.watchdog.note_pace(time.monotonic() - began, len(self.ids) - before)
                                yield step
                                if step.finish:
                                    return
                            watch.listen()
                raise EngineError("the stream ended without a finish")
            except Exception as error:
                self.has_run = self.first_step_at is not None
                produced = len(self.ids) - before if advanced else None
                if not (finish := self._lost_finish(asked, produced)):
                    if self.ids and self._checkpoint is not None:
                        self._broken_off_by.append(_capabilities(replica))
                    if hidden and request.constraint:
                        self.truncate(request.constraint.start)
                    await self.lease.recover(error, self._needs_to_retry(request), produced=produced)
        yield Step(finish=finish)

    async def write(self, ids: Sequence[int]) -> AsyncGenerator[Step, None]:
        """Add tokens of the gateway's own. If logprobs were asked for, an engine gives these theirs like any others."""
        request = self.request
        fitting = list(ids[: request.max_tokens - len(self.ids)])
        if request.top_logprobs is None:
            self.ids += fitting
            yield Step(fitting)
        elif len(fitting) > _MOST_FORCED and await self._can_score():
            yield await self._score(fitting)
        else:
            for token in fitting:
                forcing, length = Sampling(temperature=0, logit_bias={token: 100.0}), len(self.ids) + 1
                async with aclosing(
                    self.extend(replace(request, max_tokens=length, sampling=forcing, constraint=None))
                ) as steps:
                    async for step in steps:
                        yield replace(step, finish=None) if len(self.ids) == length else step
        if len(fitting) < len(ids):
            async with aclosing(
                self.extend(replace(request, constraint=None))
            ) as steps:  # it may owe the prompt's scores
                async for step in steps:
                    yield step

    def truncate(self, length: int) -> None:
        del self.ids[length:]
        if not self.ids and not self._prompt_scored:
            self._checkpoint = None

    def reset(self) -> None:
        self.ids, self._checkpoint, self._prompt_scored = [], None, False
        self.weight_versions.clear()
        self._broken_off_by.clear()

    def close(self) -> None:
        self.lease.release()

    async def _acquire(self, request: TokenRequest) -> Replica:
        if not (self._restartable and self._checkpoint is not None):
            return await self.lease.acquire(self._needs(request))
        # Starting again is quicker than waiting out an outage, and exact where a replica would resume only roughly.
        needs = replace(self._needs(request), mid_sampling=not self.lease.replica and _has_memory(request.sampling))
        try:
            return await self.lease.acquire(needs, through_outage=False)
        except UnavailableError as error:
            if error.code != "no_healthy_replica":
                raise
        raise StartOverError

    def _name_approximations(self, asked: TokenRequest, replica: Replica) -> None:
        """Each sampling setting that this replica will not apply exactly is an adjustment."""
        causes = dict(replica.backend.approximations(asked))
        if asked.generated:
            causes |= _lost_in_resuming(asked.sampling, _capabilities(replica), self._broken_off_by)
        for field, cause in causes.items():
            adjust(field, "sampling", cause)

    def _note(self, step: Step, replica: Replica, *, is_first_try: bool) -> None:
        if step.prompt_tokens:
            self.image_tokens = step.prompt_tokens - len(self.request.prompt)
        is_own_count = not self.request.cache_salt or _capabilities(replica).separates_caches
        if step.cached_tokens and is_first_try and is_own_count:
            self.cached_tokens = min(step.cached_tokens, len(self.request.prompt) + self.image_tokens)
        if step.weight_version and [step.weight_version] != self.weight_versions[-1:]:
            self.weight_versions.append(step.weight_version)

    def _began_on(self, replica: Replica, request: TokenRequest) -> None:
        self._checkpoint, self.checkpoint_label = replica.checkpoint, replica.checkpoint_label
        self._prompt_scored |= request.score_prompt_from is not None  # the scores come with the first step
        self.first_step_at = self.first_step_at or time.monotonic()

    async def _can_score(self) -> bool:
        replica = await self._acquire(replace(self.request, constraint=None))
        return _capabilities(replica).prompt_logprobs

    async def _score(self, ids: list[int]) -> Step:
        """Add `ids`, and have them scored as the end of a prompt."""
        request, whole = self.request, [*self.request.prompt, *self.ids, *ids]
        owed = None if self._prompt_scored else request.score_prompt_from
        twin = copy.copy(self)  # on the same slot and checkpoint
        twin.ids, twin._prompt_scored = [], False
        twin.request = replace(
            request, prompt=whole, max_tokens=0, score_prompt_from=owed or len(whole) - len(ids), constraint=None
        )
        scores = [score async for step in twin.extend(twin.request) for score in step.prompt_scores or ()]
        self.ids += ids
        self._checkpoint, self.first_step_at, self.has_run = twin._checkpoint, twin.first_step_at, True
        self.checkpoint_label, self.image_tokens = twin.checkpoint_label, twin.image_tokens
        self._prompt_scored |= owed is not None
        return Step(ids, scores[-len(ids) :], prompt_scores=scores[: len(request.prompt) - owed] if owed else None)

    def _lost_finish(self, asked: TokenRequest, produced: int | None) -> Literal["stop", "length"] | None:
        """A replica may fail after the last token of an answer."""
        if produced and self.ids[-1] in asked.stop_ids:
            return "stop"
        return "length" if produced is not None and produced >= asked.max_tokens else None

    def _needs_to_retry(self, request: TokenRequest) -> Needs:
        return Needs.of(self.request, open_ended=self._open_ended) if self._restartable else self._needs(request)

    def _needs(self, request: TokenRequest) -> Needs:
        """Those of the whole sequence, so that a replica which takes one part can take the next."""
        constraint = request.constraint or self.request.constraint
        return replace(
            Needs.of(self.request, len(self.ids), open_ended=self._open_ended),
            prompt_logprobs=self.request.score_prompt_from is not None and not self._prompt_scored,
            constraint=constraint.kind if constraint else None,
            mid_constraint=request.constraint is not None and len(self.ids) > request.constraint.start,
            checkpoint=None if self._fleet.settings.failover.across_checkpoints else self._checkpoint,
        )

    def _remainder(self, request: TokenRequest, replica: Replica) -> TokenRequest:
        most = min(request.max_tokens, _capabilities(replica).context_length - len(request.prompt))
        score_from = None if self._prompt_scored else request.score_prompt_from
        step_tokens = request.step_tokens
        if step_tokens > 1:
            step_tokens = longest_step(replica.watchdog.settings, replica.watchdog.pace)
        return replace(
            request,
            generated=self.ids[:] or (),
            max_tokens=most - len(self.ids),
            score_prompt_from=score_from,
            step_tokens=step_tokens,
        )


async def generate(sequence: TokenSequence) -> AsyncGenerator[Step, None]:
    """All of a sequence that needs no steering."""
    with closing(sequence):
        async with aclosing(sequence.extend(sequence.request)) as steps:
            async for step in steps:
                yield step


def _capabilities(replica: Replica) -> Capabilities:
    """Those of a replica that has been acquired, and so has connected."""
    assert replica.health.capabilities is not None
    return replica.health.capabilities


def _lost_in_resuming(sampling: Sampling, taker: Capabilities, earlier: Sequence[Capabilities]) -> dict[str, str]:
    """The settings that do not carry on exactly where `taker` goes on from what `earlier` replicas broke off."""
    causes = {}
    if not taker.resumes_sampling:
        cause = "this model's engine does not carry it exactly over a break in the answer"
        causes = {field: cause for field in ("frequency_penalty", "presence_penalty") if getattr(sampling, field)}
    keeps_seed = not earlier or all(able.resumes_sampling for able in (*earlier, taker))
    if _is_seeded(sampling) and not keeps_seed:
        causes["seed"] = "the answer lost its engine, and the rest is not what the seed would have given"
    return causes


def _is_seeded(sampling: Sampling) -> bool:
    return sampling.seed is not None and sampling.temperature > 0


def _has_memory(sampling: Sampling) -> bool:
    """Whether the next token depends on where the answer began, and not just on the tokens before it."""
    return bool(_is_seeded(sampling) or sampling.frequency_penalty or sampling.presence_penalty)
