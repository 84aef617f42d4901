"""What a place for stored responses provides."""

from collections.abc import Sequence
from typing import Protocol

ENTRY_BYTES = 300  # what an entry costs beyond its value


class Store(Protocol):
    """Bytes by name. They expire, and when it is full, the least recently used make room."""

    async def get(self, names: Sequence[str], *, renew: bool) -> list[bytes | None]:
        """`renew` starts each one's lifetime again."""

    async def put(self, name: str, value: bytes) -> bool:
        """Whether it was stored. A name is used only once."""

    async def delete(self, name: str) -> bool:
        """Whether it was there."""

    async def close(self) -> None: ...
