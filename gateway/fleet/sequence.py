"""One choice's tokens, which outlive any replica."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Literal

from msgspec.structs import replace

from tokenway.backends import EngineError, Sampling, Step, TokenRequest
from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.fleet.fleet import Fleet
from tokenway.gateway.fleet.lease import Lease
from tokenway.gateway.fleet.needs import Needs
from tokenway.gateway.fleet.replica import Replica


class StartOverError(Exception):
    """No replica that is up can continue a restartable sequence, so it is empty again."""


class TokenSequence:
    """Holds the ids so far, the checkpoint that made them, and one slot from its first token until `close`."""

    def __init__(
        self,
        fleet: Fleet,
        request: TokenRequest,
        tenant: str = "anonymous",
        affinity: int | None = None,  # how many leading tokens identify the conversation, where that is known
        *,
        open_ended: bool = False,  # `max_tokens` is only a ceiling, to be clipped to the replica's context
        restartable: bool = False,  # nobody sees its tokens before the last
    ) -> None:
        self.request = request
        self.ids: list[int] = []
        self.cached_tokens = 0
        self.first_step_at: float | None = None
        prefix_hash = fleet.prefixes.hash_of(request.prompt, affinity) if fleet.routes_by_prefix else None
        self.lease = Lease(fleet, tenant, prefix_hash)
        self._fleet = fleet
        self._open_ended = open_ended
        self._restartable = restartable
        self._checkpoint: str | None = None
        self._prompt_scored = False

    async def extend(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        """Go on under a variant of the sequence's request, whose `max_tokens` counts the ids so far.

        The steps are those of one unbroken answer. Raises only ApiError and StartOverError.
        """
        finish: Literal["stop", "length"] | None = "length" if 0 < request.max_tokens <= len(self.ids) else None
        while not finish:
            replica = await self._acquire(request)
            asked, before, advanced = self._remainder(request, replica), len(self.ids), False
            try:
                async with aclosing(replica.backend.generate(asked)) as steps:
                    with replica.watchdog.watch_generation(asked) as watch:
                        async for step in steps:
                            watch.heard()
                            if step.cached_tokens and not before:
                                self.cached_tokens = min(step.cached_tokens, len(request.prompt))
                            if step.ids or step.finish or step.prompt_scores is not None:  # else just a sign of life
                                if not advanced:
                                    advanced = True
                                    self._began_on(replica)
                                self.ids += step.ids
                                yield step
                                if step.finish:
                                    return
                            watch.listen()
                raise EngineError("the stream ended without a finish")
            except Exception as error:
                finish = await self._recover(error, request, asked, len(self.ids) - before if advanced else None)
        yield Step(finish=finish)

    async def write(self, token: int) -> AsyncGenerator[Step, None]:
        """Add a token of the gateway's own. If logprobs were asked for, an engine is made to choose it."""
        request, length = self.request, len(self.ids) + 1
        if request.top_logprobs is None and length <= request.max_tokens:
            self.ids.append(token)
            yield Step([token])
            return
        forcing = Sampling(temperature=0, logit_bias={token: 100.0})
        forced = replace(request, max_tokens=min(length, request.max_tokens), sampling=forcing, constraint=None)
        async with aclosing(self.extend(forced)) as steps:
            async for step in steps:
                yield replace(step, finish=None) if len(self.ids) == length else step

    def truncate(self, length: int) -> None:
        del self.ids[length:]
        if not self.ids and not self._prompt_scored:
            self._checkpoint = None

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
        self._prompt_scored = False
        self.truncate(0)
        raise StartOverError

    def _began_on(self, replica: Replica) -> None:
        self._checkpoint = replica.checkpoint
        self._prompt_scored = self.request.score_prompt_from is not None  # the scores come with the first step
        self.first_step_at = self.first_step_at or time.monotonic()

    async def _recover(
        self, error: Exception, request: TokenRequest, asked: TokenRequest, produced: int | None
    ) -> Literal["stop", "length"] | None:
        """The finish, if that is all that was lost."""
        if produced and self.ids[-1] in request.stop_ids:
            return "stop"
        if produced is not None and produced >= asked.max_tokens:
            return "length"
        needs = Needs.of(self.request, open_ended=self._open_ended) if self._restartable else self._needs(request)
        await self.lease.recover(error, needs, produced=produced)
        return None

    def _needs(self, request: TokenRequest) -> Needs:
        """Those of the whole sequence, so that a replica which takes one part can take the next."""
        return replace(
            Needs.of(self.request, len(self.ids), open_ended=self._open_ended),
            prompt_logprobs=request.score_prompt_from is not None and not self._prompt_scored,
            mid_constraint=request.constraint is not None and len(self.ids) > request.constraint.start,
            checkpoint=None if self._fleet.settings.failover.across_checkpoints else self._checkpoint,
        )

    def _remainder(self, request: TokenRequest, replica: Replica) -> TokenRequest:
        assert replica.health.capabilities is not None
        most = min(request.max_tokens, replica.health.capabilities.context_length - len(request.prompt))
        score_from = None if self._prompt_scored else request.score_prompt_from
        return replace(
            request, generated=self.ids[:] or (), max_tokens=most - len(self.ids), score_prompt_from=score_from
        )


async def generate(sequence: TokenSequence) -> AsyncGenerator[Step, None]:
    """All of a sequence that needs no steering."""
    with closing(sequence):
        async with aclosing(sequence.extend(sequence.request)) as steps:
            async for step in steps:
                yield step


def _has_memory(sampling: Sampling) -> bool:
    """Whether the next token depends on where the answer began, and not just on the tokens before it."""
    seeded = sampling.seed is not None and sampling.temperature > 0
    return bool(seeded or sampling.frequency_penalty or sampling.presence_penalty)
