"""What each key has used, in this process.

A rate limit is a bucket that holds a minute's worth and drains steadily. `shared.py` has the same rules in Lua.
"""

import time
from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct, field

from tokenway.gateway.config import KeySettings

Shortage = Literal["requests", "tokens", "concurrency"]


class Charge(Struct, frozen=True, kw_only=True):
    """One change to a key's account, made whole or not at all."""

    holder: str  # the request
    slot: Literal["take", "keep", "free"]  # "take" also counts a request; "free" is never refused
    tokens: int = 0  # negative for a refund


class Balance(Struct, frozen=True):
    """What is used, after a charge or its refusal."""

    requests: float
    tokens: float
    shortage: Shortage | None = None


class SharedLedger(ABC):
    """What each key has used, in a place that several processes count in."""

    @abstractmethod
    async def charge(self, key: KeySettings, charge: Charge) -> Balance | None:
        """None while that place cannot be asked."""

    def hold(self, key: KeySettings, holder: str) -> None:  # noqa: B027
        """Keep this concurrency slot from running out, until `drop`."""

    def drop(self, holder: str) -> None:  # noqa: B027
        """Let the slot run out."""

    def free_later(self, key: KeySettings, holder: str) -> None:  # noqa: B027
        """Free this slot once the place can be asked again."""

    async def close(self) -> None:  # noqa: B027
        """Let go of the connection."""


class _Account(Struct):
    updated: float
    requests: float = 0.0
    tokens: float = 0.0
    holders: set[str] = field(default_factory=set)


class LocalLedger:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def charge(self, key: KeySettings, charge: Charge, *, force: bool = False) -> Balance:
        account = self._account(key)
        shortage = None if force else _shortage(key, account, charge)
        if shortage is None:
            if key.tokens_per_minute:
                account.tokens = max(0.0, account.tokens + charge.tokens)
            if charge.slot == "take":
                account.requests += bool(key.requests_per_minute)
                if key.max_concurrency:
                    account.holders.add(charge.holder)
            elif charge.slot == "free":
                account.holders.discard(charge.holder)
        return Balance(account.requests, account.tokens, shortage)

    def _account(self, key: KeySettings) -> _Account:
        now = time.monotonic()
        account = self._accounts.setdefault(key.name, _Account(now))
        minutes = (now - account.updated) / 60
        account.requests = max(0.0, account.requests - minutes * (key.requests_per_minute or 0))
        account.tokens = max(0.0, account.tokens - minutes * (key.tokens_per_minute or 0))
        account.updated = now
        return account


def _shortage(key: KeySettings, account: _Account, charge: Charge) -> Shortage | None:
    if charge.slot == "take":
        if key.requests_per_minute and account.requests + 1 > key.requests_per_minute:
            return "requests"
        if key.max_concurrency and len(account.holders) >= key.max_concurrency:
            return "concurrency"
    if (
        charge.slot != "free"
        and key.tokens_per_minute
        and account.tokens + max(1, charge.tokens) > key.tokens_per_minute
    ):
        return "tokens"
    return None
