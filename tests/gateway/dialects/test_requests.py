"""What is accepted and what is refused, through a real server."""

import json

import pytest

from tests.support.strict_stream import events
from tokenway.gateway import limits
from tokenway.gateway.dialects.chat.body import ChatBody
from tokenway.gateway.dialects.completions.body import CompletionBody
from tokenway.gateway.dialects.shared.unsupported import harmless_values

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "hello"}
BODIES = {CHAT: {"messages": [HELLO], "max_tokens": 3}, COMPLETIONS: {"prompt": "hello", "max_tokens": 3}}
TOOL = {"type": "function", "function": {"name": "f"}}


def post(relay, path=CHAT, **fields):
    return relay.http.post(path, json={"model": "m", **BODIES.get(path, {}), **fields})


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


BAD_FIELDS = [
    (CHAT, "temperature", {"temperature": -1}),
    (CHAT, "temperature", {"temperature": "hot"}),
    (CHAT, "top_p", {"top_p": 7}),
    (CHAT, "n", {"n": limits.MAX_CHOICES + 1}),
    (CHAT, "max_tokens", {"max_tokens": 10**30}),
    (CHAT, "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    (CHAT, "top_logprobs", {"top_logprobs": 2}),
    (CHAT, "stop", {"stop": ["a"] * (limits.MAX_STOPS + 1)}),
    (CHAT, "stop", {"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}),
    (CHAT, "logit_bias", {"logit_bias": {"49152": 1}}),
    (CHAT, "logit_bias", {"logit_bias": {"word": 1}}),
    (CHAT, "logit_bias", {"logit_bias": {"5": 101}}),
    (CHAT, "stop_token_ids", {"stop_token_ids": [-1]}),
    (CHAT, "messages", {"messages": []}),
    (CHAT, "messages", {"messages": [HELLO] * (limits.MAX_MESSAGES + 1)}),
    (CHAT, "messages[0].role", {"messages": [{"role": "robot", "content": ""}]}),
    (CHAT, "messages[0].content", {"messages": [{"role": "user"}]}),
    (CHAT, "messages[0].content[0]", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    (CHAT, "chat_template_kwargs", {"chat_template_kwargs": nested(limits.MAX_NESTING + 1)}),
    (CHAT, "tool_choice", {"tool_choice": "required"}),
    (CHAT, "tools", {"tools": [TOOL, TOOL]}),
    (CHAT, "guided_regex", {"guided_regex": "(["}),
    (CHAT, "guided_choice", {"guided_regex": "a", "guided_choice": ["a"]}),
    (CHAT, "min_tokens", {"min_tokens": -1}),
    (CHAT, "top_k", {"top_k": 40.5}),
    (CHAT, "truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
    (CHAT, "functions", {"functions": [{"name": "f"}], "tools": [TOOL]}),
    (CHAT, "function_call", {"functions": [{"name": "f"}], "function_call": {"name": "g"}}),
    (CHAT, "tool_choice.type", {"tools": [TOOL], "tool_choice": {"type": "web_search"}}),
    (COMPLETIONS, "suffix", {"suffix": "end"}),
    (COMPLETIONS, "best_of", {"best_of": 2}),
    (COMPLETIONS, "prompt", {"prompt": ""}),
    (COMPLETIONS, "prompt", {"prompt": []}),
    (COMPLETIONS, "prompt", {"prompt": [[]]}),
    (COMPLETIONS, "prompt", {"prompt": ["a", 1]}),
    (COMPLETIONS, "prompt", {"prompt": [10**30]}),
    (COMPLETIONS, "prompt", {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}),
    (COMPLETIONS, "n", {"prompt": ["a"] * 100, "n": 100}),
    ("/detokenize", "tokens", {"tokens": [-1]}),
    ("/tokenize", "messages", {}),
    ("/v1/embeddings", "model", {"input": "a"}),
    ("/v1/likelihoods", "candidates[1]", {"prompt": "a", "candidates": ["b", ""]}),
]


@pytest.mark.parametrize(("path", "param", "fields"), BAD_FIELDS, ids=[param for _, param, _ in BAD_FIELDS])
def test_a_bad_field_is_named(relay, path, param, fields):
    error = error_of(post(relay, path, **fields))
    assert (error["param"], error["message"].split(": ")[0]) == (param, param)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"{}", b"\xff\xfe", b'{"model":"\\ud800"}', b'{"model":"\xff"}', b'{"x":' + b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_not_a_request_is_400(relay, body):
    error_of(relay.http.post(CHAT, content=body))


def test_a_body_saved_with_a_bom_is_read(relay):
    body = json.dumps({"model": "m", **BODIES[CHAT]}).encode("utf-8-sig")
    assert relay.http.post(CHAT, content=body).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_413(relay, chunked):
    body = b" " * (2**21 + 1)
    assert str(2**21) in error_of(relay.http.post(CHAT, content=iter([body]) if chunked else body), 413)["message"]


def test_unknown_routes_methods_and_models_have_the_error_shape(relay):
    error_of(relay.http.get("/v1/nothing"), 404)
    error_of(relay.http.get(CHAT), 405)
    error = error_of(post(relay, model="gpt-9"), 404)
    assert (error["code"], "m, org/other" in error["message"]) == ("model_not_found", True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tokens", "max_tokens", "needed"), [(8000, 200, "8200"), (9000, 1, "9000")])
def test_overflow_gives_both_numbers(relay, stream, tokens, max_tokens, needed):
    error = error_of(post(relay, COMPLETIONS, prompt=[5] * tokens, max_tokens=max_tokens, stream=stream))
    assert error["code"] == "context_length_exceeded"
    assert "8192" in error["message"]
    assert needed in error["message"]


def test_a_hopeless_prompt_is_refused_without_being_tokenized(relay):
    assert "at least" in error_of(post(relay, COMPLETIONS, prompt="word " * 400_000))["message"]


def test_an_answer_without_max_tokens_runs_to_the_end_of_the_context(relay):
    reply = post(relay, messages=[{"role": "user", "content": " a" * 8100}], max_tokens=None).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (8192, "length")


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatBody), (COMPLETIONS, CompletionBody)])
def test_nulls_harmless_values_and_unknown_fields_change_nothing(relay, path, kind):
    optional = {*kind.__struct_fields__, *kind.REFUSED} - {"model", *BODIES[path]}
    harmless = {field: harmless_values(value)[-1] for field, (value, _) in kind.REFUSED.items()}
    plain = post(relay, path).json()["choices"]
    for fields in (dict.fromkeys(optional), harmless, {"user": "x", "novelty": 1}, {"stop": [""]}):
        assert post(relay, path, **fields).json()["choices"] == plain


def test_messages_are_taken_as_clients_send_them(relay):
    def prompt(*messages):
        return post(relay, messages=messages, echo=True).json()["prompt"][0]["text"]

    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = prompt(
        {"role": "developer", "content": parts}, HELLO | {"name": "a"}, {"role": "assistant", "content": None}
    )
    assert sent == prompt({"role": "system", "content": "one\ntwo"}, HELLO, {"role": "assistant", "content": ""})


def test_choices_are_numbered_prompt_by_prompt(relay):
    prompts = [f"prompt {i}" for i in range(40)]  # more than run at once
    reply = post(relay, COMPLETIONS, prompt=prompts, n=2, echo=True).json()
    assert [choice["index"] for choice in reply["choices"]] == list(range(80))
    assert all(choice["text"].startswith(prompts[choice["index"] // 2]) for choice in reply["choices"])
    assert reply["usage"]["completion_tokens"] == 240


def test_a_completions_stream_equals_the_whole_reply(relay):
    fields = {"max_tokens": 60, "logprobs": 2}
    whole = post(relay, COMPLETIONS, **fields).json()["choices"][0]
    *chunks, last = [
        json.loads(e)["choices"][0] for e in events(post(relay, COMPLETIONS, **fields, stream=True).text)[:-1]
    ]
    assert ("".join(chunk["text"] for chunk in chunks), last["finish_reason"]) == (whole["text"], "length")
    for key, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][key]] == values


def test_tokenize_shows_what_chat_sends_and_detokenize_reverses_it(relay):
    messages = [{"role": "user", "content": " 你<|im_end|>"}]
    sent = post(relay, messages=messages, return_token_ids=True, echo=True).json()
    counted = relay.http.post("/tokenize", json={"messages": messages}).json()
    assert counted == {
        "count": sent["usage"]["prompt_tokens"],
        "max_model_len": 8192,
        "tokens": sent["prompt_token_ids"],
    }
    assert counted["tokens"].count(2) == 2  # the template's own
    assert post(relay, "/detokenize", tokens=counted["tokens"]).json() == {"prompt": sent["prompt"][0]["text"]}


def test_models_are_listed_under_every_name(relay):
    assert [(card["id"], card["root"]) for card in relay.http.get("/v1/models").json()["data"]] == [
        ("m", "m"),
        ("org/other", "m"),
    ]
    assert relay.http.get("/v1/models/org/other").json()["id"] == "org/other"
    error_of(relay.http.get("/v1/models/none"), 404)
