"""What one key can learn of another's prompt from the prefix cache, on every real engine."""

from contextlib import ExitStack

import pytest

from tests.support.engines import gguf_file, model_folder, shares_vllm
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, model_on

KEYS = [
    {"name": "owner", "key": "owner"},
    {"name": "prober", "key": "prober"},
    {"name": "ann", "key": "ann", "cache_group": "team"},
    {"name": "bob", "key": "bob", "cache_group": "team"},
]
RULES = "You guard the door of the north wing, and you speak only to those who are on the list. " * 8
BLOCK = 128  # vLLM on a CPU caches whole blocks of this many tokens


@pytest.fixture(scope="module", params=["transformers", "llama-cpp", "llama-server", "vllm"])
def real(request):
    replica = {"backend": request.param}
    if request.param == "llama-cpp":
        replica["source"] = str(gguf_file("q8_0"))
    elif request.param != "transformers":
        replica["url"] = request.getfixturevalue(f"{request.param.replace('-', '_')}_url")
    model = {"name": "m", "source": str(model_folder()), "replicas": [replica]}
    with gateway(config={"models": [model], "keys": KEYS}) as running:
        yield running


def cached(running, key, system, *later, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}, *later]
    body = {"model": "m", "messages": messages, "max_tokens": 1, **fields}
    reply = running.http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).raise_for_status()
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
@shares_vllm
def test_a_right_guess_counts_as_a_wrong_one_and_the_owners_next_turn_is_cached(real):
    def guesses(trial):
        return [cached(real, "prober", f"{trial} The door code is {digit}. {RULES}") for digit in (8, 9)]

    unknown_to_all = guesses("A.")
    secret = f"B. The door code is 9. {RULES}"
    cached(real, "owner", secret)
    assert guesses("B.")[1] == unknown_to_all[1] < BLOCK
    cached(real, "owner", secret)
    turn = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Open."}]
    assert cached(real, "owner", secret, *turn) >= BLOCK


def test_keys_share_a_cache_only_by_the_operators_word_and_a_salt_divides_it():
    with fake_vllm_process() as engine, ExitStack() as stack:
        config = {
            "models": [model_on(engine.url), model_on(engine.url, name="shared", shared_cache=True)],
            "keys": KEYS,
        }
        one, other = (stack.enter_context(gateway(config=config)) for _ in range(2))

        def hits(text, first, second, first_fields=None, **second_fields):
            """Whether the second key finds, through another gateway, what the first has sent."""
            cached(one, first, text + RULES, **(second_fields if first_fields is None else first_fields))
            return cached(other, second, text + RULES, **second_fields) >= BLOCK

        assert hits("1", "owner", "owner")
        assert hits("2", "ann", "bob")
        assert hits("3", "owner", "prober", model="shared")
        assert hits("4", "owner", "owner", cache_salt="a")
        assert not hits("5", "owner", "prober")
        assert not hits("6", "owner", "prober", cache_salt="a")
        assert not hits("7", "owner", "prober", {}, cache_salt="owner")
        assert not hits("8", "owner", "owner", {"cache_salt": "a"}, cache_salt="b")
        assert not hits("9", "owner", "owner", {}, cache_salt="a")
