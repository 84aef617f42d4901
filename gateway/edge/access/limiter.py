"""Limits on each key's requests, tokens and concurrency, with OpenAI's headers."""

import asyncio
import secrets
from math import ceil, floor

from tokenway.gateway.config import KeySettings
from tokenway.gateway.dialects.shared.errors import HttpError
from tokenway.gateway.edge.access.ledger import Balance, Charge, LocalLedger, SharedLedger


def valkey_ledger(url: str) -> SharedLedger:
    from tokenway.gateway.edge.access.shared import ValkeyLedger  # importing its client takes time and memory

    return ValkeyLedger(url)


class Limiter:
    def __init__(self, shared: SharedLedger | None = None) -> None:
        self._local = LocalLedger()
        self._shared = shared
        self._settling: set[asyncio.Task[None]] = set()

    async def admit(self, key: KeySettings) -> "Grant":
        """Count one request and take a concurrency slot, or raise a 429."""
        if not (key.requests_per_minute or key.tokens_per_minute or key.max_concurrency):
            return Grant(None, key, "")
        grant = Grant(self, key, secrets.token_hex(12))
        try:
            await grant.pay(Charge(holder=grant.holder, slot="take"))
        except asyncio.CancelledError:
            await grant.release(0)  # the store may have given the slot already
            raise
        if self._shared:
            self._shared.hold(key, grant.holder)
        return grant

    async def close(self) -> None:
        await asyncio.gather(*self._settling)
        if self._shared:
            await self._shared.close()

    async def charge(self, key: KeySettings, charge: Charge) -> Balance:
        """The local ledger follows the shared one, so that it can take over at any moment."""
        if self._shared and (balance := await self._shared.charge(key, charge)):
            if balance.shortage is None:
                self._local.charge(key, charge, force=True)
            return balance
        balance = self._local.charge(key, charge)
        if self._shared and balance.shortage and charge.slot == "take":
            self._shared.free_later(key, charge.holder)  # a hung store may yet act on what it was sent
        return balance

    async def settle(self, key: KeySettings, charge: Charge) -> None:
        self._local.charge(key, charge)
        if self._shared and (key.max_concurrency or (key.tokens_per_minute and charge.tokens)):
            self._shared.drop(charge.holder)
            # In a task of its own, since the request's may be cancelled.
            task = asyncio.create_task(self._settle_shared(self._shared, key, charge))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)
            await asyncio.shield(task)

    @staticmethod
    async def _settle_shared(shared: SharedLedger, key: KeySettings, charge: Charge) -> None:
        if await shared.charge(key, charge) is None:
            shared.free_later(key, charge.holder)


class Grant:
    """One admitted request. It must be released, once."""

    def __init__(self, limiter: Limiter | None, key: KeySettings, holder: str) -> None:
        self.headers: dict[str, str] = {}
        self.holder = holder
        self._limiter = limiter
        self._key = key
        self._reserved = 0

    async def reserve(self, tokens: int) -> None:
        """Charge the prompt, or raise a 429."""
        limit = self._key.tokens_per_minute
        if not limit:
            return
        if tokens > limit:
            raise HttpError(
                f"the request needs {tokens} tokens, and this key may use only {limit} tokens per minute",
                429,
                code="rate_limit_exceeded",
                retry_after=60,
                headers={**self.headers, "x-should-retry": "false"},
            )
        await self.pay(Charge(holder=self.holder, slot="keep", tokens=tokens))
        self._reserved += tokens

    async def release(self, tokens_used: int) -> None:
        """Free the slot, and charge or refund the difference from what was reserved."""
        if self._limiter:
            charge = Charge(holder=self.holder, slot="free", tokens=tokens_used - self._reserved)
            await self._limiter.settle(self._key, charge)

    async def pay(self, charge: Charge) -> None:
        assert self._limiter is not None
        key = self._key
        balance = await self._limiter.charge(key, charge)
        self.headers |= _headers("requests", key.requests_per_minute, balance.requests)
        self.headers |= _headers("tokens", key.tokens_per_minute, balance.tokens)
        if balance.shortage is None:
            return
        if balance.shortage == "concurrency":
            limit, wait = f"{key.max_concurrency} requests at once", 1.0
        elif balance.shortage == "requests":
            limit = f"{key.requests_per_minute} requests per minute"
            wait = _seconds_until_room(key.requests_per_minute, balance.requests + 1)
        else:
            limit = f"{key.tokens_per_minute} tokens per minute"
            wait = _seconds_until_room(key.tokens_per_minute, balance.tokens + max(1, charge.tokens))
        message = f"this key has reached its limit of {limit}"
        raise HttpError(message, 429, code="rate_limit_exceeded", retry_after=wait, headers=self.headers)


def _seconds_until_room(limit: int | None, wanted: float) -> float:
    return 60 * (wanted - limit) / limit if limit else 0.0


def _headers(unit: str, limit: int | None, used: float) -> dict[str, str]:
    if not limit:
        return {}
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(max(0, floor(limit - used))),
        f"x-ratelimit-reset-{unit}": _duration(60 * used / limit),
    }


def _duration(seconds: float) -> str:
    """As OpenAI writes them: 120ms, 1.5s, 6m0s."""
    milliseconds = ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
