"""llama-server has one cache for all salts, and must not show it."""

import pytest
from msgspec.structs import replace

from tests.support.vision import image_at
from tokenway.backends import TokenRequest
from tokenway.backends.remote.llama_server import privacy
from tokenway.backends.remote.llama_server.privacy import OwnPrefixes
from tokenway.backends.remote.llama_server.wire import Timings

MINE = TokenRequest(prompt=[1], max_tokens=1, cache_salt="a1")


def test_a_salt_is_credited_with_the_longest_prefix_that_it_has_sent_itself():
    prefixes = OwnPrefixes()
    prefixes.remember([1, 2, 3, 4, 5], replace(MINE, cache_salt="b2"))
    for ids in [1, 2, 9], [1, 7]:
        prefixes.remember(ids, MINE)
    asked = [1, 2, 3, 4, 5], [1, 2, 9, 9], [1, 2, 9], [1, 7, 7], [8, 2], [1]
    assert [prefixes.length(ids, MINE) for ids in asked] == [2, 3, 2, 2, 0, 0]


def test_another_image_ends_the_prefix():
    prefixes, (red, blue) = OwnPrefixes(), (replace(MINE, images=[image_at(1, data)]) for data in (b"red", b"blue"))
    prefixes.remember([1, 2, 3, 4], red)
    assert [prefixes.length([1, 2, 3, 4], request) for request in (red, blue)] == [3, 1]


async def test_the_time_that_others_prompts_saved_is_waited_out(monkeypatch):
    async def sleep(seconds):
        waits.append(seconds)

    prefixes, waits = OwnPrefixes(), []
    monkeypatch.setattr(privacy.asyncio, "sleep", sleep)
    await prefixes.even_out(Timings(cache_n=100, prompt_n=50, prompt_ms=500), own_tokens=100)
    await prefixes.even_out(Timings(cache_n=130, prompt_n=20, prompt_ms=200), own_tokens=100)
    assert waits == [pytest.approx(0.3)]
