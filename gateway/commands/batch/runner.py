"""Keeps a gateway full of lines, and sends again those that failed for a passing cause."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from tokenway.gateway.commands.batch.lines import BadLine, Line
from tokenway.gateway.commands.batch.output import Output
from tokenway.gateway.commands.batch.progress import Progress
from tokenway.gateway.commands.batch.replies import Fingerprints, Reply, Target, Verdict
from tokenway.gateway.commands.batch.results import rejected, replied

MOST_DROPS = 3  # of one line, by engines that failed on it
MOST_BYTES = 256 * 2**20  # of the bodies under way
LONGEST_PAUSE = 8  # seconds, unless Retry-After asks for more


class _Job(Struct):
    line: Line
    refusals: int = 0
    drops: int = 0


class Runner:
    """A line that is turned away goes first in the queue, and the slot that it had rests.

    So a gateway with less room than was thought sees few requests that it must refuse, and yet its room is taken
    again as soon as an answer frees it.
    """

    def __init__(
        self,
        target: Target,
        fingerprints: Fingerprints,
        output: Output,
        progress: Progress,
        *,
        concurrency: int | None,
        patience: float,
    ) -> None:
        self.stopping = False
        self.outage: str | None = None  # what the run gave up on
        self.models: set[str | None] = set()  # that have answered
        self._target, self._output, self._progress = target, output, progress
        self._fingerprints = fingerprints
        self._concurrency, self._patience = concurrency, patience
        self._again: deque[_Job] = deque()
        self._sending: set[asyncio.Task[None]] = set()
        self._slots = self._bytes = 0  # that are taken
        self._down_since: float | None = None
        self._changed = asyncio.Event()

    async def run(self, lines: Iterable[Line | BadLine]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                await self._dispatch(lines, group)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def stop(self) -> None:
        """Send no more. The lines that are under way may finish."""
        self.stopping = True
        self._changed.set()

    def abandon(self) -> None:
        self.stop()
        for task in self._sending:
            task.cancel()

    async def _dispatch(self, lines: Iterable[Line | BadLine], group: asyncio.TaskGroup) -> None:
        unread = iter(lines)
        while not self.stopping:
            if self._again and self._has_room():
                self._start(self._again.popleft(), group)
            elif self._has_room() and (line := next(unread, None)):
                await self._take(line, group)
            elif self._again or self._sending or not self._has_room():
                self._changed.clear()
                await self._changed.wait()
            else:
                return

    async def _take(self, line: Line | BadLine, group: asyncio.TaskGroup) -> None:
        if isinstance(line, BadLine):
            self._output.append(rejected(line))
            self._progress.failure(line.number, line.cause)
        elif line.custom_id not in self._output.answered:
            return self._start(_Job(line), group)
        return await asyncio.sleep(0)  # a long stretch of such lines must not hold up the replies

    def _has_room(self) -> bool:
        return self._slots < (self._concurrency or self._target.slots) and self._bytes < MOST_BYTES

    def _start(self, job: _Job, group: asyncio.TaskGroup) -> None:
        self._slots += 1
        self._bytes += len(job.line.body)
        task = group.create_task(self._send(job))
        self._sending.add(task)
        task.add_done_callback(self._sent)

    def _sent(self, task: asyncio.Task[None]) -> None:
        self._sending.remove(task)
        self._changed.set()

    def _free(self, line: Line) -> None:
        self._slots -= 1
        self._bytes -= len(line.body)
        self._changed.set()

    async def _send(self, job: _Job) -> None:
        reply = await self._target.post(job.line.path, job.line.body)
        job.drops += reply.verdict is Verdict.DROPPED
        if reply.verdict is Verdict.FINAL or job.drops == MOST_DROPS:
            self._finish(job.line, reply)
        elif reply.verdict is Verdict.DOWN and self._seconds_down() >= self._patience:
            self.outage = reply.cause
            self._finish(job.line, reply)
            self.stop()
        else:
            self._put_back(job, reply)

    def _seconds_down(self) -> float:
        now = time.monotonic()
        self._down_since = self._down_since or now
        return now - self._down_since

    def _finish(self, line: Line, reply: Reply) -> None:
        self._output.append(replied(line, reply, self._fingerprints.get(line.model)))
        if reply.succeeded:
            self._down_since = None
            self.models.add(line.model)
            self._progress.succeeded(reply.usage)
        else:
            self._progress.failure(line.number, reply.cause)
        self._free(line)

    def _put_back(self, job: _Job, reply: Reply) -> None:
        pause = max(reply.retry_after, min(2**job.refusals / 2, LONGEST_PAUSE))
        job.refusals += pause < LONGEST_PAUSE
        self._again.append(job)
        self._progress.waiting(reply.cause)
        asyncio.get_running_loop().call_later(pause * random.uniform(1, 1.25), self._free, job.line)
