"""Stored responses, which let a client of the Responses API refer to a conversation without sending it."""

from tokenway.gateway.storage.base import Store, store_unavailable
from tokenway.gateway.storage.memory import MemoryStore
from tokenway.gateway.storage.responses import ResponseStore
from tokenway.gateway.storage.settings import StorageSettings
from tokenway.gateway.storage.stores import open_store

__all__ = ["MemoryStore", "ResponseStore", "StorageSettings", "Store", "open_store", "store_unavailable"]
