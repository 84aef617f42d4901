"""Each cost of a request is bounded, and falls on its own key."""

import asyncio
import json
import threading
import tracemalloc
from functools import partial

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.core.lab import Engine, catalog_of, chat, replica
from tests.gateway.edge.test_serving import COMPLETIONS, raw_request
from tests.support.gateway import gateway, model_on, wait_for
from tokenway.gateway import limits
from tokenway.gateway.access.memory import BYTES_PER_BODY_BYTE, structure_bytes
from tokenway.gateway.access.threads import THREADS_PER_ACCOUNT, on_thread
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.shared import decoding, pieces
from tokenway.gateway.errors import InvalidRequestError

SCORES = {"echo": True, "logprobs": 20, "max_tokens": 1}
TEXT = st.text('"\\[]{},a', max_size=12)
JSON = st.recursive(TEXT | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@pytest.fixture(scope="module")
def roomy(fake_engine):
    config = {"models": [model_on(fake_engine.url)], "clients": {"max_memory_per_key": 50 * 2**20}}
    with gateway(config=config) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "make", "words"),
    [
        (COMPLETIONS, lambda: {"prompt": [[]] * limits.MAX_CONTAINERS}, "arrays and objects"),
        (COMPLETIONS, lambda: {"prompt": "a", "unknown": [""] * limits.MAX_STRINGS}, "strings"),
        (COMPLETIONS, lambda: {"prompt": [1] * (limits.MAX_VALUES + 2)}, "values"),
        (COMPLETIONS, lambda: {"prompt": [5] * 8000, "n": 128, **SCORES}, "echo: the reply would hold more than"),
        (COMPLETIONS, lambda: {"prompt": "a", "guided_json": {"enum": [[i] for i in range(25_000)]}}, "enum and const"),
        ("/tokenize", lambda: {"prompt": "1" * 4_000_000}, "needs at least"),
        ("/tokenize", lambda: {"prompt": "1" * 16_000_000}, "needs at least"),
        ("/detokenize", lambda: {"tokens": [1] * (limits.MAX_COUNTED_TOKENS + 1)}, "tokens: "),
    ],
)
def test_a_request_past_a_limit_is_refused(roomy, path, make, words):
    reply = roomy.http.post(path, content=msgspec.json.encode(make()))
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_brackets_in_a_text_count_for_nothing(roomy):
    reply = roomy.http.post(COMPLETIONS, json={"prompt": "a", "user": '\\"[],' * 2**20})
    assert reply.status_code == 200


def containers_in(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if members is None else 1 + sum(map(containers_in, members))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON, st.integers(1, 9))
def test_containers_are_counted_exactly_wherever_a_body_is_cut(value, piece_bytes):
    raw = json.dumps([value]).encode() + b" " * 999
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_PIECE_BYTES", piece_bytes)
        patch.setattr(decoding, "MAX_CONTAINERS", containers_in([value]))
        assert decoding.decode(raw, list, Adjustments()) == [value]
        patch.setattr(decoding, "MAX_CONTAINERS", containers_in([value]) - 1)
        with pytest.raises(InvalidRequestError, match="arrays and objects"):
            decoding.decode(raw, list, Adjustments())


async def test_a_reply_in_pieces_is_the_same_reply(monkeypatch):
    async with catalog_of(monkeypatch, {"a": Engine(" so" * 200)}, {"replicas": [replica("a")]}) as catalog:
        reply = await chat(catalog, n=2, logprobs=True, return_token_ids=True)
    for size in 1, 40, 1000:
        monkeypatch.setattr(pieces, "PIECE_VALUES", size)
        parts = list(pieces.encode_in_pieces(reply))
        assert len(parts) > 4 and b"".join(parts) == msgspec.json.encode(reply)


def test_a_large_reply_arrives_whole(roomy):
    (choice,) = roomy.http.post(COMPLETIONS, json={"prompt": [300] * 4000, **SCORES}).json()["choices"]
    # Each map also has its own token, where that is not among the 20.
    assert [min(20, len(top or ())) for top in choice["logprobs"]["top_logprobs"]] == [0] + [20] * 4000


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_scored_in_the_shape_of_a_short_one(roomy, stream):
    def lists(tokens):
        fields = {**SCORES, "prompt_logprobs": 3, "return_token_ids": True, "stream": stream}
        text = roomy.http.post(COMPLETIONS, json={"prompt": list(range(300, 300 + tokens)), **fields}).text
        (choice,) = json.loads(text.removeprefix("data: ").partition("\n")[0])["choices"]
        return [choice["prompt_logprobs"], choice["logprobs"]["top_logprobs"], choice["logprobs"]["top_token_ids"]]

    for short, long in zip(lists(100), lists(3000), strict=True):
        assert long[:99] == short[:99] and len(long) - len(short) == 2900


@pytest.mark.parametrize("length", [0, 1, 256, 257, 1000])
def test_an_encoded_list_is_the_same_list(monkeypatch, length):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 8)
    items = [{"é": -position / 7} for position in range(length)]
    reply = [pieces.encoded_list(items)]
    assert b"".join(pieces.encode_in_pieces(reply)) == msgspec.json.encode(reply) == msgspec.json.encode([items])


def test_an_unread_reply_counts_against_its_key_until_the_client_leaves(roomy):
    def status():
        return roomy.http.post(COMPLETIONS, json={"prompt": "a", "user": "a" * 2**22}).status_code

    with raw_request(roomy, {"prompt": [300] * 8000, "n": 3, **SCORES}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert status() == 429
    wait_for(lambda: status() == 200, seconds=30)


@pytest.mark.parametrize("value", ["[]", "[1000]", "{}", "1000", "0.5", '"ab"'])
def test_a_body_of_short_values_is_charged_about_what_it_holds(value):
    raw = f"[{','.join([value] * 20_000)}]".encode()
    tracemalloc.start()
    try:
        decoded = decoding.decode(raw, list, Adjustments())
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(decoded) == 20_000
    assert 0.4 < held / (len(raw) * BYTES_PER_BODY_BYTE + structure_bytes(raw)) < 1.3


def test_a_small_body_of_many_values_counts_against_its_key(roomy):
    def status():
        return roomy.http.post(COMPLETIONS, json={"prompt": "a", "user": "a" * 2**22}).status_code

    endless = {"prompt": "a", "n": 32, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with raw_request(roomy, {**endless, "unknown": [1] * 1_000_000}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert status() == 429
    wait_for(lambda: status() == 200, seconds=30)


async def test_an_accounts_oldest_request_gets_its_next_thread():
    done, gates = [], [threading.Event() for _ in range(THREADS_PER_ACCOUNT)]
    busy = [asyncio.create_task(on_thread("key", gate.wait)) for gate in gates]
    waiting = {at: asyncio.create_task(on_thread("key", partial(done.append, at), at)) for at in (4, 2, 1, 3)}
    try:
        await asyncio.sleep(0)
        waiting[2].cancel()
        gates[0].set()
        await asyncio.wait(waiting.values())
    finally:
        for gate in gates:
            gate.set()
    await asyncio.wait(busy)
    assert done == [1, 3, 4]


async def test_an_account_keeps_its_threads_until_they_end_and_leaves_others_theirs():
    release, started = threading.Event(), []

    def work():
        started.append(None)
        release.wait(60)

    hogs = [asyncio.create_task(on_thread("hog", work)) for _ in range(100)]
    try:
        await asyncio.to_thread(wait_for, lambda: len(started) == THREADS_PER_ACCOUNT)
        for hog in hogs:
            hog.cancel()
        assert await on_thread("other", lambda: 7) == 7
        assert sum(not hog.done() for hog in hogs) == THREADS_PER_ACCOUNT
    finally:
        release.set()
    await asyncio.wait(hogs)
    assert len(started) == THREADS_PER_ACCOUNT
