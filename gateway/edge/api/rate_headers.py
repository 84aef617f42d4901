"""A key's rate limits, in OpenAI's headers."""

from collections.abc import Iterable
from math import ceil, floor

from tokenway.gateway.access import Allowance


def rate_headers(allowances: Iterable[Allowance]) -> dict[str, str]:
    """Where a key and its team have the same kind of limit, the one with less left is shown."""
    headers = {}
    for each in sorted(allowances, key=lambda each: each.used - each.per_minute):
        remaining = max(0, floor(each.per_minute - each.used))
        seconds_until_all_is_back = 60 * each.used / each.per_minute
        headers[f"x-ratelimit-limit-{each.unit}"] = str(each.per_minute)
        headers[f"x-ratelimit-remaining-{each.unit}"] = str(remaining)
        headers[f"x-ratelimit-reset-{each.unit}"] = _duration(seconds_until_all_is_back)
    return headers


def _duration(seconds: float) -> str:
    """Writes a time as OpenAI does: 120ms, 1.5s, 6m0s."""
    milliseconds = ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
