"""Tells a hung engine from a busy one, with one timer for all the streams of a replica."""

import asyncio
from types import TracebackType
from typing import Any, Self

from tokenway.backends import EngineError, TokenRequest
from tokenway.gateway.fleet.settings import TimeoutSettings

_BUSY_PATIENCE = 4  # times as long for a first token while other streams advance: the engine has its own queue
_SLOWEST_TOKEN_SECONDS = 4
_SLOWDOWN = 20  # how many times slower than lately a replica may become before a long step seems a stall
_PACE_MEMORY = 0.98  # what is left of a slow answer's pace after each later answer
_IMAGE_TOKENS = 2048  # what an image is taken to cost, since only the engine knows
_MOST_STEP_TOKENS = 16  # more saves little, and a failover computes an unsent step again


def longest_step(settings: TimeoutSettings, pace: float = 0.0) -> int:
    """How many tokens even a very slow engine makes before its silence counts as a stall. A `pace` of 0 is unknown."""
    slowest = min(_SLOWEST_TOKEN_SECONDS, _SLOWDOWN * pace or _SLOWEST_TOKEN_SECONDS)
    return min(max(1, int(settings.between_tokens / slowest)), _MOST_STEP_TOKENS)


class StallError(EngineError):
    def __init__(self, *, whole_replica: bool) -> None:
        super().__init__("the engine went silent" if whole_replica else "one stream went silent")
        self.whole_replica = whole_replica


class Watch:
    """Guards the reads of one stream. As with `asyncio.timeout`, a stall cancels the reader and leaves as an error."""

    def __init__(self, watchdog: "Watchdog", prefill: int, grace: float) -> None:
        self._watchdog = watchdog
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Task[Any] | None = None
        self._stall: StallError | None = None
        self._cancellations = 0
        self.prefill = prefill  # tokens that the engine has to read before it can answer; 0 once it has
        self.grace = grace  # seconds of silence that the request itself explains
        self.silence = 0.0
        self.allowance = 0.0  # seconds of this silence that prompts on the replica explain

    def __enter__(self) -> Self:
        self._watchdog.add(self)
        self.listen()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._watchdog.remove(self)
        ours = self._stall and self._reader and self._reader.uncancel() <= self._cancellations
        self._reader = None  # a cancelled task holds its frames, and through them this
        if ours and self._stall and isinstance(error, asyncio.CancelledError):
            raise self._stall from None

    def listen(self) -> None:
        self._reader = asyncio.current_task(self._loop)

    def heard(self) -> None:
        """A step has come. The clock stops until `listen`, since a slow client is no fault of the engine."""
        self._reader = None
        self.silence = self.allowance = self.prefill = 0
        self._watchdog.steps += 1

    @property
    def listening(self) -> bool:
        return self._reader is not None and self._stall is None

    def trip(self, stall: StallError) -> None:
        assert self._reader is not None
        self._stall = stall
        self._cancellations = self._reader.cancelling()
        self._reader.cancel()


class Watchdog:
    """Counts silence in ticks, not by the clock, so that a pause of the gateway is not blamed on the engine."""

    def __init__(self, settings: TimeoutSettings) -> None:
        self.settings = settings
        self.steps = 0  # of all streams
        self.pace = 0.0  # seconds for each token, in the slowest of recent answers
        self.suspicious = False  # the replica is down, so being busy is no excuse
        self._watches: set[Watch] = set()
        self._ticking = False
        self._steps_seen = 0
        self._idle = 0.0  # seconds since any stream had a step
        self._longest_prefill = 0.0  # seconds, of any prompt in that time

    @property
    def silent(self) -> bool:
        """Streams are waiting, and none has had a step of late."""
        return bool(self._watches) and self._idle > 0

    def watch_generation(self, request: TokenRequest) -> Watch:
        prefill = len(request.prompt) + len(request.generated) + _IMAGE_TOKENS * len(request.images)
        grace = 0.0
        if request.constraint:
            grace = self.settings.first_token  # to compile the grammar
            if request.top_logprobs is not None:  # raw ones may take a second pass over the whole text
                grace += (prefill + request.max_tokens) / self.settings.prefill_rate
        if request.score_prompt_from is not None:
            prefill *= 2  # logits at every position, and no help from the cache
        return Watch(self, prefill, grace)

    def note_pace(self, seconds: float, tokens: int) -> None:
        if tokens:
            self.pace = max(seconds / tokens, self.pace * _PACE_MEMORY)

    def watch_embedding(self, tokens: int) -> Watch:
        return Watch(self, tokens, 0.0)

    def add(self, watch: Watch) -> None:
        if not self._watches:
            self._idle = self._longest_prefill = 0.0
        self._watches.add(watch)
        if not self._ticking:
            self._ticking = True
            self._schedule()

    def remove(self, watch: Watch) -> None:
        self._watches.remove(watch)

    def _schedule(self) -> None:
        interval = min(1.0, self.settings.first_token / 8, self.settings.between_tokens / 8)
        asyncio.get_running_loop().call_later(interval, self._tick, interval)

    def _tick(self, interval: float) -> None:
        if self.steps == self._steps_seen:
            self._idle += interval
        else:
            self._steps_seen, self._idle, self._longest_prefill = self.steps, 0.0, 0.0
        # Prompts hold up every stream on their replica. But a replica that works has something to show after any one
        # of them, so requests that pile up on a hung one do not put off its ejection.
        prefills = [watch.prefill / self.settings.prefill_rate for watch in self._watches]
        self._longest_prefill = max([self._longest_prefill, *prefills])
        backlog = sum(prefills)
        for watch in self._watches:
            if watch.listening:
                watch.allowance = max(watch.allowance, backlog)
                self._judge(watch)
                watch.silence += interval
        self._ticking = bool(self._watches)
        if self._ticking:
            self._schedule()

    def _judge(self, watch: Watch) -> None:
        timeout = self.settings.first_token if watch.prefill else self.settings.between_tokens
        if self.suspicious:
            hung = min(self._idle, watch.silence) >= min(timeout, self.settings.between_tokens)
        else:
            hung = min(self._idle, watch.silence) >= timeout + self._longest_prefill + watch.grace
        others_advance = self._idle < timeout / 2
        patience = _BUSY_PATIENCE if watch.prefill and self._idle < watch.silence - timeout / 4 else 1
        if hung or watch.silence >= timeout * patience + watch.allowance + watch.grace:
            watch.trip(StallError(whole_replica=hung or not others_advance))
