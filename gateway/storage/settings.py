"""The storage's part of the config file. docs/config.md gives the meaning of each key."""

from typing import Annotated

from msgspec import Meta, Struct


class StorageSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    enabled: bool = True
    ttl: Annotated[int, Meta(ge=1, le=365 * 86_400)] = 3600
    max_bytes: Annotated[int, Meta(ge=1024, le=2**50)] = 128 * 2**20
