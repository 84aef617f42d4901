"""What each key has used, in Valkey or Redis, for all gateways together."""

import asyncio
import logging
from contextlib import suppress

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from tokenway.gateway.config import KeySettings
from tokenway.gateway.edge.access.ledger import Balance, Charge, SharedLedger
from tokenway.gateway.errors import ConfigError

log = logging.getLogger("tokenway.access")

TIMEOUT = 0.5  # seconds that a request waits for the server
LEASE = 30.0  # seconds that a concurrency slot outlives its gateway
RECHECK = 1.0  # seconds between tries at a server that is down

# Time is the server's, so the gateways' clocks need not agree. A limit of 0 is no limit.
_NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
"""
_CHARGE = f"""{_NOW}
local account, slots = KEYS[1], KEYS[2]
local holder, slot = ARGV[1], ARGV[2]
local amount, max_requests, max_tokens, max_slots, lease =
    tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])

local saved = redis.call('HMGET', account, 'updated', 'requests', 'tokens')
local minutes = math.max(0, now - (saved[1] or now)) / 60
local requests = math.max(0, (saved[2] or 0) - minutes * max_requests)
local tokens = math.max(0, (saved[3] or 0) - minutes * max_tokens)

local shortage = ''
if slot == 'take' then
    redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
    if max_requests > 0 and requests + 1 > max_requests then shortage = 'requests'
    elseif max_slots > 0 and redis.call('ZCARD', slots) >= max_slots then shortage = 'concurrency' end
end
if shortage == '' and slot ~= 'free' and max_tokens > 0 and tokens + math.max(1, amount) > max_tokens then
    shortage = 'tokens'
end

if shortage == '' then
    if max_tokens > 0 then tokens = math.max(0, tokens + amount) end
    if slot == 'take' and max_requests > 0 then requests = requests + 1 end
    if slot == 'take' and max_slots > 0 then
        redis.call('ZADD', slots, now + lease, holder)
        redis.call('EXPIRE', slots, math.ceil(lease))
    elseif slot == 'free' then
        redis.call('ZREM', slots, holder)
    end
    redis.call('HSET', account, 'updated', now, 'requests', requests, 'tokens', tokens)
    redis.call('EXPIRE', account, 60 + math.ceil(60 * tokens / math.max(1, max_tokens)))
end
return {{tostring(requests), tostring(tokens), shortage}}
"""
_RENEW = f"""{_NOW}
local lease = tonumber(ARGV[1])
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], now + lease, ARGV[i]) end
redis.call('EXPIRE', KEYS[1], math.ceil(lease))
"""
_FAILURES = (RedisError, OSError, TimeoutError)


class ValkeyLedger(SharedLedger):
    def __init__(self, url: str) -> None:
        try:
            # One retry replaces a connection that the server closed while it was idle.
            pool = BlockingConnectionPool.from_url(
                url, max_connections=32, decode_responses=True, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise ConfigError("the Redis URL must look like redis://HOST:PORT, rediss://... or unix://...") from None
        self._redis = Redis.from_pool(pool)
        self._charge = self._redis.register_script(_CHARGE)
        self._renew = self._redis.register_script(_RENEW)
        self._up = True
        self._lost = asyncio.Event()
        self._held: dict[str, str] = {}  # holder -> key name, for the slots of this process
        self._unfreed: dict[str, str] = {}  # the same, for slots that the server may wrongly think are held
        self._keeping: asyncio.Task[None] | None = None

    async def charge(self, key: KeySettings, charge: Charge) -> Balance | None:
        self._keeping = self._keeping or asyncio.create_task(self._keep())
        if not self._up:
            return None
        limits = (key.requests_per_minute or 0, key.tokens_per_minute or 0, key.max_concurrency or 0)
        try:
            async with asyncio.timeout(TIMEOUT):
                requests, tokens, shortage = await self._charge(
                    keys=[_path(key.name, "used"), _path(key.name, "slots")],
                    args=[charge.holder, charge.slot, charge.tokens, *limits, LEASE],
                )
        except _FAILURES as error:
            self._lose(error)
            return None
        return Balance(float(requests), float(tokens), shortage or None)

    def hold(self, key: KeySettings, holder: str) -> None:
        if key.max_concurrency:
            self._held[holder] = key.name

    def drop(self, holder: str) -> None:
        self._held.pop(holder, None)

    def free_later(self, key: KeySettings, holder: str) -> None:
        if key.max_concurrency:
            self._unfreed[holder] = key.name
            asyncio.get_running_loop().call_later(LEASE, self._unfreed.pop, holder, None)

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])
        with suppress(*_FAILURES):
            async with asyncio.timeout(TIMEOUT):
                await self._redis.aclose()

    def _lose(self, error: Exception) -> None:
        log.debug("the limits store failed", exc_info=error)
        if self._up:
            log.warning("the limits store failed (%s): limits count in this process alone", type(error).__name__)
        self._up = False
        self._lost.set()

    async def _keep(self) -> None:
        """Renew leases, and find out when the server is back, so that no request has to."""
        while True:
            if self._up:
                self._lost.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LEASE / 3):
                        await self._lost.wait()
            if not self._up:
                await asyncio.sleep(RECHECK)
            try:
                async with asyncio.timeout(LEASE / 6):
                    await self._sync_slots()
            except _FAILURES as error:
                self._lose(error)
            else:
                if not self._up:
                    log.info("the limits store is back")
                self._up = True

    async def _sync_slots(self) -> None:
        await self._renew(keys=[_path("", "probe")], args=[1, "probe"])  # a write, which a read-only server refuses
        held = dict(self._held)
        by_name: dict[str, list[str]] = {}
        for holder, name in held.items():
            by_name.setdefault(name, []).append(holder)
        for name, holders in by_name.items():
            await self._renew(keys=[_path(name, "slots")], args=[LEASE, *holders])
        # A request that ended meanwhile may have been renewed after it was freed.
        ended = {holder: name for holder, name in held.items() if holder not in self._held} | self._unfreed
        async with self._redis.pipeline(transaction=False) as pipeline:
            for holder, name in ended.items():
                pipeline.zrem(_path(name, "slots"), holder)
            await pipeline.execute()
        for holder in ended:
            self._unfreed.pop(holder, None)


def _path(name: str, part: str) -> str:
    return f"tokenway:{{{name}}}:{part}"
