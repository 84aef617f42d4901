"""A store in Valkey or Redis, for all gateways together."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from tokenway.gateway.errors import UnavailableError
from tokenway.gateway.storage.base import ENTRY_BYTES
from tokenway.gateway.storage.settings import StorageSettings

log = logging.getLogger("tokenway.storage")

TIMEOUT = 2.0  # seconds that a request waits for the server
PAUSE = 5.0  # seconds after a failure in which no reply waits to be stored

_PREFIX = "tokenway:responses:"
_FAILURES = (RedisError, OSError, TimeoutError)
# The limit is kept here, since the server's own eviction would also drop the rate limits. `index` orders the entries
# by when they expire, each as "COST NAME", and `total` is the sum of their costs.
_COMMON = f"""
local index, total, ttl = KEYS[1], KEYS[2], tonumber(ARGV[1])
local function listing(name, length) return (length + {ENTRY_BYTES}) .. ' ' .. name end
local function now()
    local clock = redis.call('TIME')
    return clock[1] + clock[2] / 1e6
end
local function renew(name, length)
    redis.call('ZADD', index, now() + ttl, listing(name, length))
    for _, key in ipairs({{name, index, total}}) do redis.call('EXPIRE', key, ttl) end
end
local function drop(entry)
    local cost, name = string.match(entry, '^(%d+) (.*)$')
    if redis.call('ZREM', index, entry) == 1 then redis.call('DECRBY', total, cost) end
    return redis.call('DEL', name)
end
"""
_GET = f"""{_COMMON}
local values = {{}}
for i = 3, #KEYS do
    local value = redis.call('GET', KEYS[i])
    if value and ARGV[2] == '1' then renew(KEYS[i], #value) end
    values[i - 2] = value
end
return values
"""
_PUT = f"""{_COMMON}
local name, value, limit = KEYS[3], ARGV[2], tonumber(ARGV[3])
if redis.call('EXISTS', name) == 1 then return 1 end
local cost = #value + {ENTRY_BYTES}
if cost > limit then return 0 end
while true do
    local oldest = redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')
    if not oldest[1] then redis.call('DEL', total) break end
    if tonumber(oldest[2]) > now() and (redis.call('GET', total) or 0) + cost <= limit then break end
    drop(oldest[1])
end
redis.call('SET', name, value)
redis.call('INCRBY', total, cost)
renew(name, #value)
return 1
"""
_DELETE = f"""{_COMMON}
return drop(listing(KEYS[3], redis.call('STRLEN', KEYS[3])))
"""


class ValkeyStore:
    def __init__(self, settings: StorageSettings, url: str) -> None:
        # One retry replaces a connection that the server closed while it was idle.
        pool = BlockingConnectionPool.from_url(url, max_connections=32, retry=Retry(NoBackoff(), 1))
        self._redis = Redis.from_pool(pool)
        self._scripts = {source: self._redis.register_script(source) for source in (_GET, _PUT, _DELETE)}
        self._settings = settings
        self._paused_until = 0.0

    async def get(self, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        return list(await self._run(_GET, names, int(renew)))

    async def put(self, name: str, value: bytes) -> bool:
        """An outage costs the client the storing, and not its answer."""
        if time.monotonic() >= self._paused_until:
            with suppress(UnavailableError):
                return bool(await self._run(_PUT, [name], value, self._settings.max_bytes))
        return False

    async def delete(self, name: str) -> bool:
        return bool(await self._run(_DELETE, [name]))

    async def close(self) -> None:
        with suppress(*_FAILURES):
            async with asyncio.timeout(TIMEOUT):
                await self._redis.aclose()

    async def _run(self, script: str, names: Sequence[str], *arguments: bytes | int) -> Any:
        keys = [_PREFIX + name for name in ("index", "total", *names)]
        try:
            async with asyncio.timeout(TIMEOUT):
                return await self._scripts[script](keys=keys, args=[self._settings.ttl, *arguments])
        except _FAILURES as error:
            if time.monotonic() >= self._paused_until:
                log.warning("the store of responses failed (%s): none are stored for now", type(error).__name__)
                self._paused_until = time.monotonic() + PAUSE
            message = "the store of responses cannot be reached"
            raise UnavailableError(message, code="store_unavailable", retry_after=PAUSE) from None
