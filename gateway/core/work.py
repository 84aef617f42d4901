"""What all work on a model's engines has in common: who asks for it, and what it has cost."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from hashlib import blake2b
from math import inf
from typing import ParamSpec, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.threads import on_thread
from tokenway.gateway.fleet import Lease, Placement
from tokenway.gateway.schema import Usage

P = ParamSpec("P")
T = TypeVar("T")
INLINE_BYTES = 8 * 1024  # a larger request is prepared on a worker thread, so that other streams keep flowing
INLINE_ENTRIES = 4096  # likewise a reply with more tokens and alternatives


class MemoryAccount:
    """Where a request declares the memory that it takes. This one has no limit."""

    limit: float = inf  # bytes

    def add(self, size: int) -> None:
        """For the rest of the request. Raises an ApiError if there is no room."""

    @asynccontextmanager
    async def borrowing(self, size: int, patience: float) -> AsyncIterator[None]:
        """For one block. It waits for room, and raises an ApiError after `patience` seconds."""
        yield


class Caller(Struct, frozen=True):
    tenant: str = "anonymous"  # queues are fair between tenants
    headers: Mapping[str, str] = {}  # passed on to engines, for their logs
    request_bytes: int = 0
    reads_json: bool = False  # so parts of its reply may be encoded as they are made
    cache_salt: str = ""  # only callers with the same salt share anything that is cached
    memory: MemoryAccount = field(default_factory=MemoryAccount)
    arrived: float = field(default_factory=time.monotonic)

    def within(self, model: ServedModel, given_salt: str | None = None) -> "Caller":
        """With the salt that it has on this model. The one that a client gives divides its own cache further."""
        salt = "" if model.settings.shared_cache else self.cache_salt
        if given_salt:
            salt = blake2b(f"{salt} {given_salt}".encode(), digest_size=16).hexdigest()
        return self if salt == self.cache_salt else replace(self, cache_salt=salt)

    async def compute(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function whose cost grows with the request."""
        if self.request_bytes > INLINE_BYTES:
            return await self.offload(function, *args, **kwargs)
        return function(*args, **kwargs)

    async def offload(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call it on one of the tenant's worker threads."""
        return await on_thread(self.tenant, partial(function, *args, **kwargs), self.arrived)


class Work(ABC):
    """A checked request for a model's engines. However it ends, it then tells what it has cost."""

    def __init__(self, known_tokens: int, entries: int = 0) -> None:
        self.known_tokens = known_tokens  # what it is sure to cost if it runs
        self.entries = entries  # tokens and alternatives that its reply is sure to hold, so far
        self.on_growth: Callable[[int], None] | None = None  # is told of further entries, and may refuse them
        self._leases: list[Lease] = []

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """Nothing, unless an engine has worked on it."""

    @property
    def charged_tokens(self) -> int:
        usage = self.usage
        return usage.prompt_tokens + usage.completion_tokens

    @property
    def placement(self) -> Placement:
        return Placement.merged([lease.placement for lease in self._leases])
