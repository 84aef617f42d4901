"""A key's part of the config file. docs/config.md gives the meaning of each field."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from tokenway.gateway.schema import Priority

Limit = Annotated[int, Meta(ge=1, le=10**12)]


class KeySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One key: its name, its secret, and what it allows."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")] | None = None
    key: str | None = None
    models: tuple[str, ...] | None = None
    admin: bool = False
    priority: Priority = "normal"
    cache_group: Annotated[str, Meta(min_length=1, max_length=128)] | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrency: Limit | None = None

    def __post_init__(self) -> None:
        if (self.sha256 is None) == (self.key is None):
            raise ValueError("give either `sha256` or `key`")
        if self.key is not None and not self.key.strip():
            raise ValueError("`key` is empty")

    def __repr__(self) -> str:
        return f"KeySettings(name={self.name!r})"

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrency)

    @property
    def digest(self) -> bytes:
        """The SHA-256 of its secret, however the config gives that."""
        return bytes.fromhex(self.sha256) if self.sha256 else digest_of((self.key or "").strip())


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()
