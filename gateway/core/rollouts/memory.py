"""The ids of the answers that each tenant has been given."""

import json
from array import array
from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from threading import Lock

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from tokenway.gateway.schema import Message, Prompt

BYTES_PER_TENANT = 64 * 2**20  # for each model
_ENTRY_BYTES = 500  # beyond its ids and text


class Remembered(Struct, frozen=True):
    ids: "array[int]"
    reasoning: str | None  # many clients do not send it back
    trajectory: str | None  # the digest of its prompt's ids and its own. None if other ids have spelled it too


class AnswerMemory:
    """An answer is known by the text of its prompt and by what it says. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._by_tenant: dict[str, LRUCache[bytes, Remembered]] = defaultdict(lambda: LRUCache(BYTES_PER_TENANT, _size))

    def remember(self, tenant: str, prompt: Prompt, answer: Message, ids: Sequence[int], trajectory: str) -> None:
        keys, packed = _keys(prompt.text, answer), array("I", ids)
        with self._lock:
            answers = self._by_tenant[tenant]
            for key in keys:
                is_unique = key not in answers or answers[key].trajectory == trajectory
                answers[key] = Remembered(packed, answer.reasoning, trajectory if is_unique else None)

    def recall(self, tenant: str, prompt_text: str, answer: Message) -> Remembered | None:
        keys = _keys(prompt_text, answer)
        with self._lock:
            return next(filter(None, map(self._by_tenant[tenant].get, keys)), None)


def digest(ids: Sequence[int]) -> str:
    return blake2b(array("I", ids), digest_size=16).hexdigest()


def _keys(prompt_text: str, answer: Message) -> list[bytes]:
    """The ids of its calls tell an answer from others like it, where the client has kept them."""
    # Clients parse and write arguments again, and the APIs of blocks join texts in their own way.
    calls = [(call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in answer.tool_calls]
    content = "".join(answer.content.split()) if calls else answer.content
    key = blake2b(msgspec.msgpack.encode((prompt_text, content, calls)), digest_size=16).digest()
    return [key + "".join(call.id for call in answer.tool_calls).encode(), key] if calls else [key]


def _size(answer: Remembered) -> int:
    return min(BYTES_PER_TENANT, _ENTRY_BYTES + 4 * len(answer.ids) + len(answer.reasoning or ""))
