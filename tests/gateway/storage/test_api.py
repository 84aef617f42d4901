"""Stored responses as a client sees them."""

import json

import httpx
import openai
import pytest

from tests.gateway.access.valkey_server import valkey_server
from tests.support.gateway import gateway, model_on, wait_for

KEYS = [{"name": "one", "key": "first"}, {"name": "two", "key": "second"}]
ASK = {"model": "m", "max_output_tokens": 3}


@pytest.fixture(scope="module")
def keyed(fake_engine):
    with gateway(config={"models": [model_on(fake_engine.url)], "keys": KEYS}) as running:
        yield running


def client(running, key="first"):
    return openai.OpenAI(base_url=f"{running.url}/v1", api_key=key, max_retries=0, http_client=running.http).responses


def user(words):
    return {"role": "user", "content": words}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_fetched_as_it_was_sent_until_it_is_deleted(keyed, stream):
    headers = {"x-api-key": "first"}
    reply = keyed.http.post("/v1/responses", json={**ASK, "input": "Hi", "stream": stream}, headers=headers)
    sent = json.loads(reply.text.rpartition("data: ")[2])["response"] if stream else reply.json()
    path = f"/v1/responses/{sent['id']}"
    assert (sent["store"], keyed.http.get(path, headers=headers).json()) == (True, sent)
    assert keyed.http.delete(path, headers=headers).json() == {"object": "response", "id": sent["id"], "deleted": True}
    assert [keyed.http.request(method, path, headers=headers).status_code for method in ("GET", "DELETE")] == [404, 404]


def test_ids_stand_for_the_items_but_not_for_the_instructions(keyed):
    responses = client(keyed)
    first = responses.create(**ASK, input="Hi", instructions="A long instruction that is not carried over.")
    spelled = responses.create(**ASK, input=[user("Hi"), *first.output, user("More")])
    chained = responses.create(**ASK, input="More", previous_response_id=first.id)
    reference = {"type": "item_reference", "id": first.output[0].id}
    referred = responses.create(**ASK, input=[user("Hi"), reference, user("More")])
    assert spelled.usage.input_tokens == chained.usage.input_tokens == referred.usage.input_tokens
    assert chained.previous_response_id == first.id


def test_store_false_keeps_nothing(keyed):
    responses = client(keyed)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(responses.create(**ASK, input="Hi", store=False).id)


def test_another_key_cannot_read_continue_or_delete_it(keyed):
    mine, theirs = client(keyed), client(keyed, "second")
    made = mine.create(**ASK, input="Hi")
    for attempt in theirs.retrieve, theirs.delete:
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        theirs.create(**ASK, input="More", previous_response_id=made.id)
    with pytest.raises(openai.BadRequestError, match="no stored item"):
        theirs.create(**ASK, input=[{"type": "item_reference", "id": made.output[0].id}])
    assert mine.retrieve(made.id).output_text == made.output_text


def test_a_conversation_with_a_deleted_turn_cannot_go_on(keyed):
    responses = client(keyed)
    first = responses.create(**ASK, input="Hi")
    second = responses.create(**ASK, input="More", previous_response_id=first.id)
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="an earlier response is gone"):
        responses.create(**ASK, input="More", previous_response_id=second.id)


@pytest.mark.slow
def test_any_gateway_on_the_same_valkey_goes_on_and_an_outage_costs_no_answer(fake_engine):
    with valkey_server() as valkey:
        config = {"models": [model_on(fake_engine.url)], "server": {"redis_url": valkey.url}}
        with gateway(config=config) as one, gateway(config=config) as other:
            first = client(one).create(**ASK, input="Hi")
            second = client(other).create(**ASK, input="Hi", previous_response_id=first.id)
            assert second.usage.input_tokens > first.usage.total_tokens
            valkey.kill()
            assert client(one).create(**ASK, input="Hi").store is False
            with pytest.raises(openai.InternalServerError, match="cannot be reached"):
                client(one).retrieve(first.id)


def test_another_key_that_fills_the_store_leaves_a_conversation_whole(fake_engine):
    config = {"models": [model_on(fake_engine.url)], "keys": KEYS, "server": {"stored_responses": {"max_bytes": 2**22}}}
    with gateway(config=config) as running:
        first = client(running).create(**ASK, input="Hi")
        hog = client(running, "second")
        large = [hog.create(**ASK, input="Hi", metadata={"a": "b" * 2**20}) for _ in range(9)]
        assert client(running).create(**ASK, input="More", previous_response_id=first.id).store
        assert hog.retrieve(large[-1].id).id == large[-1].id
        with pytest.raises(openai.NotFoundError):
            hog.retrieve(large[0].id)


def test_fetching_and_deleting_count_against_the_keys_rate(fake_engine):
    keys = [KEYS[0] | {"requests_per_minute": 3}]
    with gateway(config={"models": [model_on(fake_engine.url)], "keys": keys}) as running:
        path = f"/v1/responses/{client(running).create(**ASK, input='Hi').id}"
        replies = [running.http.request(it, path, headers={"x-api-key": "first"}) for it in ["GET", "DELETE"] * 2]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429]


def test_a_fetched_response_that_is_not_read_counts_against_the_keys_memory(fake_engine):
    config = {"models": [model_on(fake_engine.url)], "clients": {"max_memory_per_key": 40 * 2**20}}
    with gateway(config=config) as running:
        path = f"/v1/responses/{client(running).create(**ASK, input='Hi', metadata={'a': 'b' * 12 * 2**20}).id}"
        with httpx.stream("GET", running.url + path, trust_env=False) as unread:
            assert (unread.status_code, running.http.get(path).status_code) == (200, 429)
        wait_for(lambda: running.http.get(path).status_code == 200, seconds=30)
