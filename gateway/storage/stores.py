"""Chooses where responses are stored."""

from tokenway.gateway.storage.base import Store
from tokenway.gateway.storage.memory import MemoryStore
from tokenway.gateway.storage.settings import StorageSettings


def open_store(settings: StorageSettings, redis_url: str | None) -> Store | None:
    if not settings.enabled:
        return None
    if not redis_url:
        return MemoryStore(settings)
    from tokenway.gateway.storage.valkey import ValkeyStore  # importing its client takes time and memory

    return ValkeyStore(settings, redis_url)
