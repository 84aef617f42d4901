"""The CPU time and memory of a process and all its descendants, on Linux."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.pid, self._root = pid, psutil.Process(pid)

    def cpu_seconds(self) -> float:
        """User and system time of every thread, from the scheduler's own nanosecond count."""
        total = 0.0
        for process in self._members():
            with suppress(psutil.NoSuchProcess, OSError):
                ended = process.cpu_times()
                total += own_cpu_seconds(process.pid) + ended.children_user + ended.children_system
        return total

    @asynccontextmanager
    async def memory_samples(self, interval: float) -> AsyncIterator[list[float]]:
        """Resident megabytes, in a list that grows until the block ends."""
        members = self._members()  # finding them reads all of /proc, which would hold up the client
        samples = [_megabytes(members)]

        async def sample() -> None:
            while True:
                await asyncio.sleep(interval)
                samples.append(_megabytes(members))

        sampling = asyncio.create_task(sample())
        try:
            yield samples
        finally:
            sampling.cancel()
        samples.append(_megabytes(self._members()))

    def _members(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]


def _megabytes(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def own_cpu_seconds(pid: int) -> float:
    """Without its children's."""
    return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives, which Python lacks
