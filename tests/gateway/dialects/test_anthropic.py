import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from tests.agents.mutations import mutations
from tests.agents.scripted import VERDICT, WEATHER, call, scripted_gateway
from tests.agents.scripted_engine import CONTEXT_LENGTH
from tests.agents.sdk_types import strictly

pytestmark = pytest.mark.slow

PATH = "/v1/messages"
TOOL = {"name": "weather", "input_schema": WEATHER}
HELLO = {"role": "user", "content": "Hello"}
BODY = {"model": "hermes", "max_tokens": 100, "messages": [HELLO]}
FORMAT = {"format": {"type": "json_schema", "schema": VERDICT}}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def scripted():
    with scripted_gateway() as running:
        yield running


def send(scripted, **body):
    """The whole reply, once the SDK is known to make the same of the stream."""
    body = {**BODY, **body}
    reply = scripted.http.post(f"{PATH}?beta=true", json=body)
    assert reply.status_code == 200, reply.text
    whole = strictly(Message, reply.json())
    events = [event for event in scripted.events(PATH, **body) if event != {"type": "ping"}]
    order = " ".join(strictly(RawMessageStreamEvent, event).type for event in events)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", order)
    with scripted.anthropic.messages.stream(**BODY, extra_body=body) as stream:
        assert _anonymous(stream.get_final_message()) == _anonymous(whole)
    return whole


def _anonymous(message):
    return json.loads(re.sub(r"_[0-9a-f]{24}", "", message.model_dump_json(exclude_none=True, warnings=False)))


def test_thinking_text_and_calls_are_blocks_in_order(scripted):
    scripted.says("Hm.</think>Let me look.", call("Oslo"), call("Rome"), step=2)
    reply = send(scripted, model="opens", tools=[TOOL], thinking={"type": "adaptive"})
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
    assert reply.usage.input_tokens == len(scripted.requests[0]["prompt"])


@pytest.mark.parametrize(
    ("body", "texts", "reason", "sequence"),
    [
        ({}, ["One two three"], "end_turn", None),
        ({"max_tokens": 2}, ["One two"], "max_tokens", None),
        ({"stop_sequences": ["four", "o th"]}, ["One tw"], "stop_sequence", "o th"),
        ({"stop_sequences": ["One"]}, [], "stop_sequence", "One"),
    ],
)
def test_the_reason_for_stopping_is_reported(scripted, body, texts, reason, sequence):
    scripted.says("One two three")
    reply = send(scripted, **body)
    assert ([block.text for block in reply.content], reply.stop_reason, reply.stop_sequence) == (
        texts,
        reason,
        sequence,
    )


def test_a_limit_beyond_the_context_is_cut_to_fit(scripted):
    scripted.says(" so" * CONTEXT_LENGTH, step=100)
    reply = send(scripted, max_tokens=32_000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.output_tokens == CONTEXT_LENGTH


def test_a_coding_agents_request_is_read_as_turns_and_counted(scripted):
    scripted.says("Done.")
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {"city": name}} for name in "ab"]
    earlier = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "rain"}], **CACHED},
        {"type": "tool_result", "tool_use_id": "b", "content": "no such city", "is_error": True},
    ]
    body = {
        "model": "hermes",
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1fdf3;"},
            {"type": "text", "text": "Be brief.", **CACHED},
        ],
        "messages": [
            HELLO,
            {"role": "assistant", "content": [*earlier, {"type": "text", "text": "On it."}, *calls]},
            {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]},
        ],
        "tools": [{"name": "weather", "input_schema": {}, "input_examples": [{"city": "a"}], **CACHED}],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    reply = send(scripted, **body, max_tokens=32_000, metadata={"user_id": "u"}, temperature=0.5, top_k=3)
    assert scripted.prompt == (
        'TOOL {"name": "weather", "description": "Example input: {\\"city\\":\\"a\\"}", "parameters": {}}\n'
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        '<think>Hm.</think>On it.CALL a weather {"city": "a"}CALL b weather {"city": "b"}<|im_end|>\n'
        "<|im_start|>tool\nrain FOR a<|im_end|>\n<|im_start|>tool\nError: no such city FOR b<|im_end|>\n"
        "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [scripted.requests[0]["sampling"][name] for name in ("temperature", "top_k")] == [0.5, 3]
    counted = strictly(MessageTokensCount, scripted.http.post(f"{PATH}/count_tokens?beta=true", json=body).json())
    assert counted.input_tokens == reply.usage.input_tokens


@pytest.mark.parametrize("prefill", ["The answer is", ""])
def test_a_final_assistant_message_is_continued(scripted, prefill):
    scripted.says(" four.")
    reply = send(scripted, messages=[HELLO, {"role": "assistant", "content": prefill}])
    assert scripted.prompt == f"<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n{prefill}"
    assert reply.content[0].text == " four."


@pytest.mark.parametrize(
    ("choice", "script", "cities"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, "", ["Oslo"]),
        ({"type": "any"}, '{"city": "Bern"}', ["Bern"]),
        ({"type": "tool", "name": "weather"}, '{"city": "Bern"}', ["Bern"]),
        ({"type": "none"}, "", []),
    ],
)
def test_tool_choice_is_honoured(scripted, choice, script, cities):
    scripted.says(call("Oslo"), call("Rome"), constrained=script)
    reply = send(scripted, tools=[TOOL], tool_choice=choice)
    assert [block.input["city"] for block in reply.content if block.type == "tool_use"] == cities


@pytest.mark.parametrize("step", [1, 100])
@pytest.mark.parametrize(
    ("budget", "config", "thinking", "text"),
    [
        (2, {}, "One two", "Cut short."),
        (2, FORMAT, "One two", '{"ok": true}'),
        (50, {}, "One two three", "Thought through."),
    ],
)
def test_a_thinking_budget_closes_the_block(scripted, step, budget, config, thinking, text):
    scripted.says(
        "One two three</think>Thought through.", interrupted="Cut short.", constrained='{"ok": true}', step=step
    )
    reply = send(scripted, model="opens", thinking={"type": "enabled", "budget_tokens": budget}, output_config=config)
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == (thinking, text, "end_turn")


@pytest.mark.parametrize(("model", "thought"), [("opens", "Hm."), ("plain", "<think>Hm.")])
def test_disabled_thinking_holds_for_a_model_that_has_no_switch(scripted, model, thought):
    scripted.says(thought, interrupted="Hi!")
    reply = send(scripted, model=model, thinking={"type": "disabled"})
    assert [(block.type, block.text) for block in reply.content] == [("text", "Hi!")]


def test_closing_the_block_never_exceeds_max_tokens(scripted):
    scripted.says("One two three")
    reply = send(scripted, model="opens", thinking={"type": "enabled", "budget_tokens": 2}, max_tokens=3)
    assert (reply.usage.output_tokens, reply.stop_reason) == (3, "max_tokens")


@pytest.mark.parametrize(
    ("thinking", "off"), [(None, True), ({"type": "disabled"}, True), ({"type": "adaptive"}, False)]
)
def test_thinking_is_off_unless_asked_for(scripted, thinking, off):
    scripted.says("Hi!")
    assert send(scripted, model="thinks", thinking=thinking).content[0].text == "Hi!"
    assert scripted.prompt.endswith("</think>") == off


def test_omitted_thinking_comes_back_through_its_signature(scripted):
    scripted.says("Hm, 世界.</think>Hi!")
    content = send(scripted, model="opens", thinking={"type": "adaptive", "display": "omitted"}).content
    assert content[0].thinking == ""
    scripted.says("Hi!")
    scripted.anthropic.messages.create(
        **{**BODY, "messages": [HELLO, {"role": "assistant", "content": content}, HELLO]}
    )
    assert "<think>Hm, 世界.</think>Hi!" in scripted.prompt


def test_an_engines_death_is_an_error_event(scripted):
    scripted.says("One two three", dies_after=2)
    last = scripted.events(PATH, **{**BODY, "model": "llama3"})[-1]
    assert strictly(ErrorResponse, last).error.type == "overloaded_error"
    with pytest.raises(anthropic.APIStatusError, match="the engine failed"):
        list(scripted.anthropic.messages.create(**{**BODY, "model": "mistral"}, stream=True))


@pytest.mark.parametrize(
    ("key", "model", "status", "kind"),
    [({"x-api-key": "wrong"}, "hermes", 401, "authentication_error"), ({}, "absent", 404, "not_found_error")],
)
@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_errors_have_anthropics_shape(scripted, path, key, model, status, kind):
    reply = scripted.http.post(path, json={**BODY, "model": model}, headers=key)
    assert (reply.status_code, strictly(ErrorResponse, reply.json()).error.type) == (status, kind)


def test_an_overflow_is_told_in_the_words_that_agents_know(scripted):
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT_LENGTH} maximum"):
        scripted.anthropic.messages.create(**BODY, system=" so" * CONTEXT_LENGTH)


def turn(role, **block):
    return {"messages": [{"role": role, "content": [block]}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSALS = [
    (turn("user", **IMAGE), "messages[0].content[0]"),
    (turn("user", type="document", source={}), "messages[0].content[0]"),
    (turn("user", type="tool_result"), "messages[0].content[0].tool_use_id"),
    (turn("user", type="tool_use", id="a", name="f", input={}), "messages[0].content[0]"),
    (turn("assistant", type="tool_use", id="a", name="f", input={}), "messages"),
    (turn("assistant", type="thinking", thinking="", signature="tokenway:é"), "messages[0].content[0].signature"),
    ({"messages": [{"role": "user", "content": []}]}, "messages"),
    ({"system": [IMAGE]}, "system[0]"),
    (
        {"tools": [{"type": "web_search_20250305", "name": "s"}], "tool_choice": {"type": "tool", "name": "s"}},
        "tool_choice.name",
    ),
    ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
    ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ({"container": "c"}, "container"),
]
ONLY_IN_GENERATION = [
    ({"max_tokens": None}, "max_tokens"),
    ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}},
        "output_config.format",
    ),
]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [(PATH, *case) for case in REFUSALS + ONLY_IN_GENERATION] + [(f"{PATH}/count_tokens", *case) for case in REFUSALS],
)
def test_a_refusal_names_the_field_as_this_api_does(scripted, path, body, param):
    reply = scripted.http.post(path, json={**BODY, **body})
    error = strictly(ErrorResponse, reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(f"{param}: ")


def test_no_spoiled_request_is_a_server_error(scripted):
    scripted.says("Hi!")
    calling = [
        {"type": "thinking", "thinking": "", "signature": "tokenway:SG0u"},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "rain"}]}
    good = {
        **BODY,
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [HELLO, {"role": "assistant", "content": calling}, {"role": "user", "content": [result]}],
        "tools": [TOOL],
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "stop_sequences": ["!"],
    }
    replies = [(body, scripted.http.post(PATH, json=body).status_code) for body in mutations(good)]
    assert [body for body, status in replies if status >= 500] == []
    assert {status for _, status in replies} == {200, 400, 404}
