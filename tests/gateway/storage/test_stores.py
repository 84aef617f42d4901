"""Both stores, and the conversations kept in them."""

import asyncio
import random
import time
from pathlib import Path

import pytest
from redis import Redis

from tests.gateway.access.valkey_server import valkey_server
from tests.gateway.core.lab import caller_of
from tokenway.backends import Sampling
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.core import with_notes
from tokenway.gateway.dialects.responses import ResponsesBody
from tokenway.gateway.dialects.responses.items import InputItem, read_items
from tokenway.gateway.errors import InvalidRequestError, NotFoundError, UnavailableError
from tokenway.gateway.schema import Chat, Message, ToolCall
from tokenway.gateway.storage import ResponseStore, StorageSettings, open_store, responses, valkey
from tokenway.gateway.storage.base import ENTRY_BYTES
from tokenway.gateway.storage.memory import MemoryStore

SAMPLE = Path(__file__).with_name("version_1.json").read_bytes()
SETTINGS = StorageSettings(max_bytes=2**20)
THIRD = bytes(2**20 // 3 - ENTRY_BYTES)
TENTH = bytes(2**20 // 10 - ENTRY_BYTES)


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
        assert await store.put("me", name, THIRD)
    await store.get("me", ["a"], renew=True)
    await store.put("me", "d", THIRD)
    assert await store.get("me", "abcd", renew=False) == [THIRD, None, THIRD, THIRD]


async def test_deleting_frees_room_and_one_that_cannot_fit_takes_none(store):
    for name in "abc":
        await store.put("me", name, THIRD)
    assert [await store.delete("me", "c"), await store.delete("me", "c"), await store.put("me", "e", THIRD * 4)] == [
        True,
        False,
        False,
    ]
    await store.put("me", "d", THIRD)
    assert await store.get("me", "abcde", renew=False) == [THIRD, THIRD, None, THIRD, None]


async def fill(store, owner, count):
    for number in range(count):
        assert await store.put(owner, str(number), TENTH)


async def kept(store, owner):
    """The numbers that are left of those that `fill` gave."""
    values = await store.get(owner, [*map(str, range(30))], renew=False)
    return [number for number, value in enumerate(values) if value]


async def test_an_owner_pushes_out_only_its_own_while_others_hold_less(store):
    await fill(store, "me", 2)
    await fill(store, "hog", 30)
    assert (await kept(store, "me"), await kept(store, "hog")) == ([0, 1], [*range(22, 30)])


async def test_an_owner_who_holds_more_gives_way_down_to_an_equal_share(store):
    await fill(store, "hog", 10)
    await fill(store, "me", 30)
    assert (await kept(store, "hog"), await kept(store, "me")) == ([*range(5, 10)], [*range(25, 30)])


async def test_an_entry_beyond_a_fair_share_takes_nothing_from_anyone(store):
    await fill(store, "me", 4)
    await fill(store, "hog", 1)
    assert not await store.put("hog", "large", TENTH * 7)
    assert (await kept(store, "me"), await kept(store, "hog")) == ([0, 1, 2, 3], [0])


async def test_a_turn_is_stored_only_if_its_whole_conversation_stays(store):
    stored = [await store.put("me", name, THIRD, needs="abcd"[:position]) for position, name in enumerate("abcd")]
    assert (stored, await store.get("me", "abcd", renew=False)) == ([True] * 3 + [False], [THIRD] * 3 + [None])
    assert not await store.put("me", "e", b"x", needs=["gone"])


async def test_whatever_was_stored_can_be_gone_on_from(store):
    rng, chains, outcomes = random.Random(0), {owner: [] for owner in "abc"}, set()
    for name in map(str, range(300)):
        owner = rng.choice("abc")
        is_stored = await store.put(owner, name, bytes(rng.randrange(1, 200_000)), chains[owner])
        chains[owner] = [*chains[owner], name] if is_stored else []
        assert None not in await store.get(owner, chains[owner], renew=False)
        outcomes.add(is_stored)
    assert outcomes == {True, False}


@pytest.mark.slow
async def test_both_stores_keep_the_same_entries(server):
    stores, rng, names = [open_store(SETTINGS, url) for url in (None, server.url)], random.Random(0), []
    for number in range(300):
        owner, value = rng.choice(["a", "b:c", "d"]), bytes(rng.randrange(1, 200_000))
        assert len({await store.put(owner, str(number), value) for store in stores}) == 1
        names.append((owner, str(number)))
    left = [[(await store.get(owner, [name], renew=False))[0] is not None for owner, name in names] for store in stores]
    assert left[0] == left[1] and 5 < sum(left[0]) < 50
    await asyncio.gather(*(store.close() for store in stores))


@pytest.mark.slow
async def test_in_valkey_entries_of_gateways_that_kept_no_account_of_owners_are_read_and_shared_out(server):
    """The keys are those of format version 1, which must stay readable."""
    with Redis.from_url(server.url) as redis:
        for owner, count in ("me", 2), ("hog", 8):
            for number in range(count):
                name, cost = f"tokenway:responses:{owner}:{number}", len(TENTH) + 300
                redis.set(name, TENTH, ex=600)
                redis.zadd("tokenway:responses:index", {f"{cost} {name}": time.time() + 600})
                redis.incrby("tokenway:responses:total", cost)
    store = open_store(SETTINGS, server.url)
    await fill(store, "new", 3)
    assert [await kept(store, owner) for owner in ("me", "hog", "new")] == [[0, 1], [3, 4, 5, 6, 7], [0, 1, 2]]
    await store.close()


async def test_a_long_chain_comes_back_in_order_from_linear_room(store):
    mine, previous, count = ResponseStore(store, caller_of("me")), None, 200
    for number in range(count):  # copies of the history would need 20 times the store's size
        conversation = await mine.recall(previous, [InputItem(role="user", content=f"{number:1000}")])
        previous = response_id(number)
        assert await mine.save(conversation, ResponsesBody().blank_reply(previous, "m", 0, Sampling()))
    assert [int(item.content) for item in (await mine.recall(previous, [])).earlier] == list(range(count))


async def test_version_1_is_read_and_an_unknown_version_is_absent(store):
    await store.put("me", response_id(1), SAMPLE)
    await store.put("me", response_id(2), b'{"version": 2, "input": 7}')
    mine = ResponseStore(store, caller_of("me"))
    conversation = await mine.recall(response_id(1), [InputItem(id="msg_0000000000000000000000011")])
    pieces, _ = read_items(conversation.earlier, conversation.items, Adjustments())
    assert with_notes(Chat(pieces), Adjustments()).messages == [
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
    await store.put("me", response_id(1), SAMPLE)
    with pytest.raises(InvalidRequestError, match="more than 1000 bytes"):
        await ResponseStore(store, caller_of("me")).recall(None, [InputItem(id="msg_0000000000000000000000011")] * 100)


async def test_in_memory_an_entry_expires_unless_it_is_used():
    now = 0
    store = MemoryStore(SETTINGS, lambda: now)
    for name in "ab":
        await store.put("me", name, b"x")
    now = SETTINGS.ttl - 1
    await store.get("me", ["a"], renew=True)
    now = SETTINGS.ttl + 1
    assert await store.get("me", "ab", renew=False) == [b"x", None]
    await store.close()


@pytest.mark.slow
async def test_in_valkey_every_key_expires_and_use_renews_it(server):
    store = open_store(SETTINGS, server.url)
    await store.put("me", "a", b"x")
    with Redis.from_url(server.url) as redis:
        assert [0 < redis.ttl(key) <= SETTINGS.ttl for key in redis.scan_iter()] == [True] * 5
        redis.expire("tokenway:responses:me:a", 100)
        await store.get("me", ["a"], renew=True)
        assert redis.ttl("tokenway:responses:me:a") > 100
    await store.close()


@pytest.mark.slow
async def test_without_valkey_nothing_is_stored_and_reading_is_unavailable(server):
    store = open_store(SETTINGS, server.url)
    server.kill()
    assert not await store.put("me", "a", b"x")
    with pytest.raises(UnavailableError):
        await store.get("me", ["a"], renew=False)
    await store.close()
