"""The memory that each key's requests hold in this process, by estimate."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenway.gateway.core import MemoryAccount, Work
from tokenway.gateway.dialects.shared.errors import HttpError
from tokenway.gateway.limits import MAX_CONTAINERS, MAX_VALUES

BYTES_PER_BODY_BYTE = 2  # as it came, and decoded
BYTES_PER_VALUE, BYTES_PER_CONTAINER = 40, 100  # once decoded, however briefly it was written
BYTES_PER_TOKEN = 40
BYTES_PER_ENTRY = 250  # as the engine gave it, in the reply's shape, and as JSON
_SHARE_FOR_WAITERS = 0.75  # the rest is for bodies, and for replies that grow


def structure_bytes(body: bytes) -> int:
    """What decoding adds to a body's size. Signs inside its strings count too, up to the most that a body may hold."""
    values, containers = body.count(b","), body.count(b"[") + body.count(b"{")
    return min(values, MAX_VALUES) * BYTES_PER_VALUE + min(containers, MAX_CONTAINERS) * BYTES_PER_CONTAINER


class MemoryAccounts:
    def __init__(self) -> None:
        self.held: Counter[str] = Counter()  # by key
        self.borrowers: Counter[str] = Counter()  # by key
        self.freed: dict[str, asyncio.Event] = {}  # by key, while a request waits


class Holding(MemoryAccount):
    """One request's part of its key's account. A key's only request always fits, since other limits bound it."""

    def __init__(self, accounts: MemoryAccounts, key: str, limit: int) -> None:
        self.size = 0
        self._accounts, self._key, self.limit = accounts, key, limit

    def add(self, size: int) -> None:
        """Raises a 429 if there is no room."""
        if not self._has_room(size, self.limit):
            raise self._refusal()
        self._accounts.held[self._key] += size
        self.size += size

    async def cover(self, work: Work, patience: float) -> None:
        """Hold its prompts and its reply. A reply that is sure to be large waits its turn, before any engine works."""
        self.add(work.known_tokens * BYTES_PER_TOKEN)
        work.on_growth = lambda entries: self.add(entries * BYTES_PER_ENTRY)
        if size := work.entries * BYTES_PER_ENTRY:
            await self._wait_until(lambda: self._has_room(size, self.limit * _SHARE_FOR_WAITERS), patience)
            self.resize(self.size + size)

    @asynccontextmanager
    async def borrowing(self, size: int, patience: float) -> AsyncIterator[None]:
        """A key's only borrower always fits, or two requests could each wait for the other's body to be freed."""
        borrowers = self._accounts.borrowers

        def may_borrow() -> bool:
            return not borrowers[self._key] or self._has_room(size, self.limit * _SHARE_FOR_WAITERS)

        await self._wait_until(may_borrow, patience)
        borrowers[self._key] += 1
        self.resize(self.size + size)
        try:
            yield
        finally:
            borrowers[self._key] -= 1
            self.resize(self.size - size)

    def resize(self, size: int) -> None:
        """Never refused. The request must end with a size of 0."""
        self._accounts.held[self._key] += size - self.size
        if size < self.size and (freed := self._accounts.freed.pop(self._key, None)):
            freed.set()
        self.size = size

    async def _wait_until(self, has_room: Callable[[], bool], patience: float) -> None:
        try:
            async with asyncio.timeout(patience):
                while not has_room():
                    await self._accounts.freed.setdefault(self._key, asyncio.Event()).wait()
        except TimeoutError:
            raise self._refusal() from None

    def _has_room(self, more: int, limit: float) -> bool:
        held = self._accounts.held[self._key]
        return held == self.size or held + more <= limit

    def _refusal(self) -> HttpError:
        message = f"this key's requests and unread replies have reached its limit of {self.limit} bytes of memory"
        return HttpError(message, 429, code="rate_limit_exceeded", retry_after=1)
