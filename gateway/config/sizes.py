"""An amount of memory, as people and Kubernetes write it."""

import re

Size = int | str
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_LEAST = 1 << 20


def bytes_of(size: Size | None, setting: str) -> int | None:
    """Reads 8589934592, 8GiB, 8Gi or 8.6 GB. Raises ValueError."""
    if size is None:
        return None
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        amount = int(float(number) * (1024 if is_binary else 1000) ** power)
        if amount >= _LEAST:
            return amount
    raise ValueError(f"`{setting}` must be an amount of memory with its unit, such as 12GiB or 500MB")
