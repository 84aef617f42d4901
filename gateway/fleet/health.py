"""Whether one replica is up: connecting, probes, ejection, back-off and return."""

import asyncio
import random
import time
import traceback
from collections.abc import Callable
from contextlib import aclosing, suppress

from tokenway.backends import (
    Backend,
    Capabilities,
    EngineSpec,
    Pair,
    RequestError,
    SetupError,
    TokenRequest,
)
from tokenway.backends.overload import is_overload, lag_free_timeout
from tokenway.gateway.fleet.failures import STALLS, Kind, classify
from tokenway.gateway.fleet.reporting import LastFailure, log
from tokenway.gateway.fleet.settings import HealthSettings
from tokenway.gateway.fleet.watchdog import Watchdog

_CONNECT_SECONDS = 90  # an adapter's checks take several round trips, perhaps through a busy engine


class Health:
    """Keeps one replica's `up` true to the facts. It calls `changed` when that changes, and `ejected` when it falls.

    A replica is connected, then probed until it is ejected, and after a back-off connected again.
    """

    def __init__(
        self,
        label: str,
        backend: Backend,
        watchdog: Watchdog,
        settings: HealthSettings,
        changed: Callable[[], None],
        ejected: Callable[[], None],
        spec: EngineSpec,
    ) -> None:
        self.settings = settings
        self.up = False
        self.since = time.time()  # when `up` last changed
        self.last_failure: LastFailure | None = None  # of a connection, a probe or a request
        self.capabilities: Capabilities | None = None  # as last known
        self.connect_error: Exception | None = None  # why the last try at connecting failed
        self.has_tried = asyncio.Event()  # the first try at connecting is over
        self._label = label
        self._backend = backend
        self._watchdog = watchdog
        self._changed = changed
        self._count_ejection = ejected
        self._task = spec.task
        self._must_serve_first = False  # it has to answer a request before it is up again
        self._ejected_at = 0.0
        self._ejected = asyncio.Event()
        self._probing: asyncio.Task[bool] | None = None
        self._failed_requests = 0  # one after another, with no token in between
        self._failed_at = 0.0
        self._steps_at_failure = 0

    async def connect(self) -> None:
        # Loading weights takes as long as it takes.
        async with lag_free_timeout(None if self._backend.in_process else _CONNECT_SECONDS):
            capabilities = await self._backend.connect()
            await self._backend.probe()
        if self._must_serve_first:
            await self._try_request()
        self.capabilities = capabilities
        self.connect_error = None
        self._must_serve_first = False
        self._failed_requests = 0
        self._ejected.clear()
        self._set_up(True)
        self.has_tried.set()
        log.info("%s is up", self._label)

    async def maintain(self) -> None:
        """Connects, probes and reconnects, for as long as the replica exists."""
        backoff = 0.0
        try:
            while True:
                await self._connect_at_last()
                up_since = time.monotonic()
                await self._probe_until_ejected()
                if time.monotonic() - up_since > self.settings.max_backoff:
                    backoff = 0.0
                backoff = min(max(2 * backoff, self.settings.backoff), self.settings.max_backoff)
                await asyncio.sleep(backoff)
        finally:
            if self._probing:
                self._probing.cancel()

    async def confirm(self) -> bool:
        """Probes now, because there is cause for doubt, and says whether the replica is up."""
        if self.up and not await self._probe():
            self._eject("it does not answer a probe")
        return self.up

    async def request_failed(self, error: Exception, *, sent_at: float, again: bool, last_standing: bool) -> bool:
        """Ejects the replica if that is due, and says whether it has been down since the request was sent.

        A request that fails on it `again` counts once. Only a probe ejects the `last_standing` replica of a model,
        since the next request may fare better there than nowhere.
        """
        kind = classify(error).kind
        cause = self._note_failure(error)
        if kind is Kind.BUG:
            # Its text may have an address or a prompt, so only its place is logged at this level.
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("a request met a %s in the adapter of %s\n%s", type(error).__name__, self._label, place)
        else:
            log.info("%s failed a request: %s", self._label, cause)
        log.debug("%s failed a request", self._label, exc_info=error)
        if self._ejected_at >= sent_at:
            return True
        counts = kind not in STALLS and kind is not Kind.BUG and not again
        has_failed_too_many = counts and self._count_failure(sent_at)
        if kind is Kind.ENGINE_SILENT and not last_standing:
            self._eject("it has gone silent", until_it_serves=True)
        elif has_failed_too_many and not last_standing:
            self._eject("its requests fail", until_it_serves=True)
        return not await self.confirm()

    def _note_failure(self, error: Exception) -> str:
        self.last_failure = LastFailure(classify(error).cause, int(time.time()))
        return self.last_failure.cause

    def _count_failure(self, sent_at: float) -> bool:
        """Counts a failed request, and says whether too many have failed in a row, with no token in between."""
        if sent_at < self._failed_at:
            return False  # requests that fail together are one mishap, perhaps the gateway's own
        self._failed_at = time.monotonic()
        if self._watchdog.steps != self._steps_at_failure:
            self._steps_at_failure = self._watchdog.steps
            self._failed_requests = 0
        self._failed_requests += 1
        return self._failed_requests >= self.settings.failures

    def _eject(self, reason: str, *, until_it_serves: bool = False) -> None:
        """Takes the replica out. A wedged engine may pass its probes, so it can be kept out `until_it_serves`."""
        if not self.up:
            return
        cause = f" ({self.last_failure.cause})" if self.last_failure else ""
        log.warning("%s is ejected: %s%s", self._label, reason, cause)
        self._must_serve_first = until_it_serves
        self._ejected_at = time.monotonic()
        self._count_ejection()
        self._ejected.set()
        if self._probing:
            self._probing.cancel()  # those who wait for its verdict have it now
        self._set_up(False)

    def _set_up(self, up: bool) -> None:
        self.up = up
        self.since = time.time()
        self._watchdog.replica_is_down = not up
        self._changed()

    async def _try_request(self) -> None:
        """Sends the smallest request that there is, and raises if the engine fails it."""
        request = TokenRequest(prompt=[0], max_tokens=1)
        with suppress(RequestError), self._watchdog.watch_generation(request):  # a refusal is an answer too
            if self._task == "embed":
                await self._backend.embed([request.prompt], {})
            elif self._task == "rerank":
                await self._backend.rerank([Pair(ids=[0], second_segment=1, query="a", document="a")], {})
            else:
                async with aclosing(self._backend.generate(request)) as steps:
                    async for _ in steps:
                        pass

    async def _connect_at_last(self) -> None:
        while not self.up:
            try:
                await self.connect()
            except Exception as error:
                self._report_unreachable(error)
                self.has_tried.set()
                await asyncio.sleep(self.settings.interval * random.uniform(0.5, 1))

    def _report_unreachable(self, error: Exception) -> None:
        """Notes a failure to connect. It is tried every few seconds, so only a new cause is logged."""
        log.debug("%s did not connect", self._label, exc_info=error)
        before = self.connect_error
        self.connect_error = error
        cause = self._note_failure(error)
        if isinstance(error, SetupError):
            if before is None or error.args != before.args:
                log.error("%s cannot be used: %s", self._label, error)
        elif before is None or cause != classify(before).cause:
            log.warning("%s is down: %s", self._label, cause)

    async def _probe_until_ejected(self) -> None:
        failures = 0
        while self.up:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.settings.interval):
                    await self._ejected.wait()
                    return
            failures = 0 if await self._probe() else failures + 1
            if failures >= self.settings.failures:
                self._eject("its probes fail")

    async def _probe(self) -> bool:
        """Says whether the replica passes a probe. Hundreds of streams may ask at the same moment, and share one."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._run_probe())
        probing = self._probing
        await asyncio.wait([probing])
        return not probing.cancelled() and probing.result()

    async def _run_probe(self) -> bool:
        steps = self._watchdog.steps
        try:
            async with lag_free_timeout(self.settings.timeout):
                await self._backend.probe()
        except Exception as error:
            log.debug("%s failed a probe", self._label, exc_info=error)
            is_busy = isinstance(error, TimeoutError) and self._watchdog.steps != steps  # its streams advance
            if not (is_busy or is_overload(error)):  # neither says anything against the replica
                self._note_failure(error)
                return False
        return True
