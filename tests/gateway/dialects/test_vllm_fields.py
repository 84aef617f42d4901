"""vLLM's own fields, in the shapes of its server."""

import json

import pytest

from tests.support.strict_stream import events
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.completions import CompletionBody
from tokenway.gateway.dialects.shared.decoding import decode

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "One, two, three"}}


def post(relay, path, **fields):
    reply = relay.http.post(path, json={**BODIES[path], "max_tokens": 3, "return_token_ids": True, **fields})
    assert reply.status_code == 200, reply.text
    return json.loads(events(reply.text)[0]) if fields.get("stream") else reply.json()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_prompt_logprobs_has_each_token_and_its_alternatives_by_id(relay, path, stream):
    reply = post(relay, path, prompt_logprobs=2, stream=stream)
    holder = reply if path == CHAT else reply["choices"][0]
    first, *positions = holder["prompt_logprobs"]
    assert first is None
    for token, position in zip(holder["prompt_token_ids"][1:], positions, strict=True):
        assert set(position[str(token)]) == {"logprob", "rank", "decoded_token"}
        assert {each["rank"] for each in position.values()} - {None} == {1, 2}


@pytest.mark.parametrize(("in_answer", "in_prompt"), [(1, 3), (3, 0)])
def test_each_list_of_alternatives_has_its_own_length(relay, in_answer, in_prompt):
    (choice,) = post(relay, COMPLETIONS, logprobs=in_answer, prompt_logprobs=in_prompt, echo=True)["choices"]
    for token, top in list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"], strict=True))[1:]:
        assert list(top)[in_answer:] == ([] if token in list(top)[:in_answer] else [token])
    assert {len(position) for position in choice["prompt_logprobs"][1:]} <= {in_prompt, in_prompt + 1}
    (choice,) = post(relay, CHAT, logprobs=True, top_logprobs=in_answer, prompt_logprobs=in_prompt)["choices"]
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {in_answer}


def test_tokens_can_be_named_by_their_ids(relay):
    (choice,) = post(relay, CHAT, logprobs=True, top_logprobs=1, return_tokens_as_token_ids=True)["choices"]
    entries = [each for entry in choice["logprobs"]["content"] for each in (entry, *entry["top_logprobs"])]
    assert [entry["token"] for entry in entries] == [f"token_id:{entry['id']}" for entry in entries] != []
    (choice,) = post(relay, COMPLETIONS, logprobs=1, return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_the_other_fields_reach_the_request():
    fields = {"min_tokens": 2, "include_stop_str_in_output": True, "skip_special_tokens": True, "suffix": "end"}
    asked = decode(
        json.dumps({"prompt": "a", "truncate_prompt_tokens": -1, **fields}).encode(), CompletionBody, Adjustments()
    ).request(Adjustments())
    assert (asked.min_tokens, asked.keeps_stop_string, asked.hides_control_tokens) == (2, True, True)
    assert (asked.prompt_limit, asked.suffix) == (-1, "end")


def test_tokenizer_info_has_what_a_remote_tokenizer_needs(relay):
    info = relay.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["model_max_length"]) == ("<|im_end|>", "<|im_start|>", 8192)
    assert "add_generation_prompt" in info["chat_template"]
    assert relay.http.get("/tokenizer_info", params={"model": "absent"}).status_code == 404
