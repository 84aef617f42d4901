"""Both stores, and the conversations kept in them."""

from pathlib import Path

import pytest
from redis import Redis

from tests.gateway.edge.access.valkey import valkey_server
from tokenway.gateway.dialects.responses import ResponsesBody
from tokenway.gateway.dialects.responses.items import InputItem, read_items
from tokenway.gateway.errors import InvalidRequestError, NotFoundError, UnavailableError
from tokenway.gateway.schema import Message, ToolCall
from tokenway.gateway.storage import ResponseStore, StorageSettings, open_store, responses, valkey
from tokenway.gateway.storage.base import ENTRY_BYTES
from tokenway.gateway.storage.memory import MemoryStore

SAMPLE = Path(__file__).with_name("version_1.json").read_bytes()
SETTINGS = StorageSettings(max_bytes=2**20)
THIRD = bytes(2**20 // 3 - ENTRY_BYTES)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(valkey, "TIMEOUT", 30)  # a busy machine is not an outage
    with valkey_server() as running:
        yield running


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.slow)])
async def store(request):
    url = request.getfixturevalue("server").url if request.param == "valkey" else None
    yield (opened := open_store(SETTINGS, url))
    await opened.close()


def response_id(number):
    return f"resp_{number:024x}"


async def test_the_least_recently_used_make_room(store):
    for name in "abc":
        assert await store.put(name, THIRD)
    await store.get(["a"], renew=True)
    await store.put("d", THIRD)
    assert await store.get("abcd", renew=False) == [THIRD, None, THIRD, THIRD]


async def test_deleting_frees_room_and_one_that_cannot_fit_takes_none(store):
    for name in "abc":
        await store.put(name, THIRD)
    assert [await store.delete("c"), await store.delete("c"), await store.put("e", THIRD * 4)] == [True, False, False]
    await store.put("d", THIRD)
    assert await store.get("abcde", renew=False) == [THIRD, THIRD, None, THIRD, None]


async def test_a_long_chain_comes_back_in_order_from_linear_room(store):
    mine, previous, count = ResponseStore(store, "me"), None, 200
    for number in range(count):  # copies of the history would need 20 times the store's size
        conversation = await mine.recall(previous, [InputItem(role="user", content=f"{number:1000}")])
        previous = response_id(number)
        assert await mine.save(conversation, ResponsesBody().blank_reply(previous, "m", 0))
    assert [int(item.content) for item in (await mine.recall(previous, [])).earlier] == list(range(count))


async def test_version_1_is_read_and_an_unknown_version_is_absent(store):
    await store.put(f"me:{response_id(1)}", SAMPLE)
    await store.put(f"me:{response_id(2)}", b'{"version": 2, "input": 7}')
    mine = ResponseStore(store, "me")
    conversation = await mine.recall(response_id(1), [InputItem(id="msg_0000000000000000000000011")])
    assert read_items(conversation.earlier, conversation.items)[0] == [
        Message("user", "Weather?\n[image omitted: this model reads only text]"),
        Message("assistant", reasoning="Hm."),
        Message("assistant", "On it."),
        Message("assistant", tool_calls=[ToolCall("weather", "{}", "a")]),
        Message("assistant", "On it."),
    ]
    with pytest.raises(NotFoundError):
        await mine.response(response_id(2))


async def test_references_cannot_multiply_into_unbounded_text(store, monkeypatch):
    monkeypatch.setattr(responses, "MAX_RECALLED_BYTES", 1000)
    await store.put(f"me:{response_id(1)}", SAMPLE)
    with pytest.raises(InvalidRequestError, match="more than 1000 bytes"):
        await ResponseStore(store, "me").recall(None, [InputItem(id="msg_0000000000000000000000011")] * 100)


async def test_in_memory_an_entry_expires_unless_it_is_used():
    now = 0
    store = MemoryStore(SETTINGS, lambda: now)
    for name in "ab":
        await store.put(name, b"x")
    now = SETTINGS.ttl - 1
    await store.get(["a"], renew=True)
    now = SETTINGS.ttl + 1
    assert await store.get("ab", renew=False) == [b"x", None]
    await store.close()


@pytest.mark.slow
async def test_in_valkey_every_key_expires_and_use_renews_it(server):
    store = open_store(SETTINGS, server.url)
    await store.put("a", b"x")
    with Redis.from_url(server.url) as redis:
        assert [0 < redis.ttl(key) <= SETTINGS.ttl for key in redis.scan_iter()] == [True] * 3
        redis.expire("tokenway:responses:a", 100)
        await store.get(["a"], renew=True)
        assert redis.ttl("tokenway:responses:a") > 100
    await store.close()


@pytest.mark.slow
async def test_without_valkey_nothing_is_stored_and_reading_is_unavailable(server):
    store = open_store(SETTINGS, server.url)
    server.kill()
    assert not await store.put("a", b"x")
    with pytest.raises(UnavailableError):
        await store.get(["a"], renew=False)
    await store.close()
