"""Remembers requests that failed with their replicas, so that a client's retries cannot carry one to all the others."""

import time
from collections import OrderedDict
from hashlib import blake2b

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenway.backends import TokenRequest

REMEMBERED_SECONDS = 300.0
_MAX_RECORDS = 16_384


class _Record(Struct, frozen=True):
    crashes: int
    last_at: float


def fingerprint(tenant: str, work: object) -> bytes:
    """The same for a request and its retry. It holds the tenant, so that no key can get another's request refused."""
    if isinstance(work, TokenRequest):
        constraint, images = work.constraint and work.constraint.source, [image.digest for image in work.images]
        work = (work.prompt, images, replace(work.sampling, seed=None), constraint)
    return blake2b(msgspec.msgpack.encode((tenant, work), enc_hook=repr), digest_size=16).digest()


class Quarantine:
    def __init__(self) -> None:
        self._records: OrderedDict[bytes, _Record] = OrderedDict()  # oldest first

    def __bool__(self) -> bool:
        """False nearly always, and then no request needs a fingerprint."""
        oldest = time.monotonic() - REMEMBERED_SECONDS
        while self._records and next(iter(self._records.values())).last_at < oldest:
            self._records.popitem(last=False)
        return bool(self._records)

    def crashes(self, request: bytes) -> int:
        return self._records[request].crashes if self and request in self._records else 0

    def record(self, request: bytes, crashes: int, sent_at: float) -> None:
        """A retry adds to the count. A copy that was running at the same time saw the same crashes, and does not."""
        known = self.crashes(request)
        is_retry = known and self._records[request].last_at <= sent_at
        self._records[request] = _Record(known + crashes if is_retry else max(known, crashes), time.monotonic())
        self._records.move_to_end(request)
        if len(self._records) > _MAX_RECORDS:
            self._records.popitem(last=False)

    def clear(self, request: bytes) -> None:
        self._records.pop(request, None)


class CrashHistory:
    """The crashes that one lease has seen. The quarantine learns of them only if its work fails."""

    def __init__(self, quarantine: Quarantine, tenant: str) -> None:
        self._quarantine = quarantine
        self._tenant = tenant
        self._sent_at: list[float] = []  # of each try that ended in a crash

    def add(self, sent_at: float) -> None:
        self._sent_at.append(sent_at)

    def count(self, work: object) -> int:
        """With those of the client's earlier tries."""
        earlier = self._quarantine.crashes(fingerprint(self._tenant, work)) if self._quarantine else 0
        return earlier + len(self._sent_at)

    def failed(self, work: object) -> None:
        if self._sent_at:
            self._quarantine.record(fingerprint(self._tenant, work), len(self._sent_at), self._sent_at[0])
            self._sent_at = []

    def ran_safely(self, work: object) -> None:
        if self._quarantine:
            self._quarantine.clear(fingerprint(self._tenant, work))
