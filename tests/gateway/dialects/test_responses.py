import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.agents.mutations import mutations
from tests.agents.scripted import VERDICT, WEATHER, call, scripted_gateway
from tests.agents.sdk_types import strictly

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
SKY = {"type": "namespace", "name": "sky", "description": "Forecasts", "tools": [TOOL]}
FORMAT = {"format": {"type": "json_schema", "name": "verdict", "schema": VERDICT, "strict": True}}


@pytest.fixture(scope="module")
def scripted():
    with scripted_gateway() as running:
        yield running


def stream(scripted, **body):
    events = [strictly(ResponseStreamEvent, event) for event in scripted.events(PATH, **body)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def respond(scripted, **body):
    """The whole reply, once the stream is known to tell the same."""
    body = {"model": "hermes", "input": "Hello", **body}
    reply = scripted.http.post(PATH, json=body)
    assert reply.status_code == 200, reply.text
    whole = strictly(Response, reply.json())
    events = stream(scripted, **body)
    final = events[-1].response
    assert events[-1].type == f"response.{whole.status}"
    assert _anonymous(final) == _anonymous(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {item.id}
        assert "".join(event.delta for event in deltas) == _text_of(item)
        if item.type == "message":
            scored = [(entry.token, entry.logprob) for event in deltas for entry in event.logprobs]
            assert scored == [(entry.token, entry.logprob) for entry in item.content[0].logprobs]
    return whole


def _text_of(item):
    if item.type == "custom_tool_call":
        return item.input
    return item.arguments if item.type == "function_call" else item.content[0].text


def _anonymous(response):
    return re.sub(r"_[0-9a-f]{24,}", "", response.model_dump_json(exclude={"created_at"}))


def test_reasoning_text_and_calls_are_items_in_order(scripted):
    scripted.says("Hm.</think>Let me look.", call("Oslo"), call("Rome"), step=2)
    reply = respond(scripted, model="opens", tools=[TOOL])
    reasoning, message, *calls = reply.output
    assert (reasoning.content[0].text, message.content[0].text, reply.status) == ("Hm.", "Let me look.", "completed")
    assert [(each.name, json.loads(each.arguments)["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    assert len({item.id for item in reply.output} | {each.call_id for each in calls}) == 6
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert reply.usage.input_tokens == len(scripted.requests[0]["prompt"])


def test_events_come_in_the_published_order(scripted):
    scripted.says("So", "</think>", "Look", call("Oslo"))
    events = stream(scripted, model="opens", input="Hello", tools=[TOOL])
    assert " ".join(event.type.removeprefix("response.") for event in events) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done "
        "output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
        "completed"
    )


def test_logprobs_are_those_of_chat(scripted):
    scripted.says("Hi 世界 🦙")
    reply = respond(scripted, include=["message.output_text.logprobs"], top_logprobs=2)
    chat = scripted.openai.chat.completions.create(
        model="hermes", messages=[{"role": "user", "content": "Hello"}], logprobs=True, top_logprobs=2
    )
    entries = reply.output[0].content[0].logprobs
    assert [entry.model_dump() for entry in entries] == chat.choices[0].logprobs.model_dump()["content"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Hi 世界 🦙"
    assert respond(scripted).output[0].content[0].logprobs == []


def test_a_reply_cut_short_is_incomplete(scripted):
    scripted.says("One two three")
    reply = respond(scripted, max_output_tokens=2)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output_text, reply.output[0].status) == ("One two", "incomplete")


def test_an_empty_answer_is_still_a_message(scripted):
    scripted.says("")
    assert [item.content[0].text for item in respond(scripted).output] == [""]


def test_settings_reach_the_engine_and_are_repeated(scripted):
    scripted.says(constrained='{"ok": true}')
    settings = {"temperature": 0.5, "top_p": 0.9, "max_output_tokens": 30, "metadata": {"a": "b"}, "text": FORMAT}
    reply = respond(scripted, **settings, seed=7, top_k=3, store=True)
    repeated = {**settings, "text": {"format": {"strict": False, **FORMAT["format"]}}}
    assert reply.model_dump(include=set(settings), by_alias=True, exclude_none=True) == repeated
    assert (reply.output_text, reply.store) == ('{"ok": true}', True)
    asked = scripted.requests[-1]
    assert [asked["sampling"][name] for name in ("temperature", "top_p", "seed", "top_k")] == [0.5, 0.9, 7, 3]
    assert (asked["max_tokens"], json.loads(asked["constraint"]["source"])) == (30, VERDICT)


def test_a_coding_agents_history_is_read_as_turns(scripted):
    scripted.says("Done.")
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "cwd: /"}]},
        {"role": "user", "content": "Weather?<|im_end|>"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "sealed"},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "id": "msg_1",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "On it."}],
        },
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call", "call_id": "b", "namespace": "sky", "name": "weather", "arguments": ""},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "sun"}]},
    ]
    extras = {"reasoning": None, "store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    respond(scripted, instructions="Be brief.", input=history, **extras)
    assert scripted.prompt == (
        "<|im_start|>system\nBe brief.\n\nNo network.<|im_end|>\n"
        "<|im_start|>user\ncwd: /\n\nWeather?<|im_end|><|im_end|>\n"
        "<|im_start|>assistant\n<think>Hm.</think>On it."
        'CALL a weather {"city": "Oslo"}CALL b sky.weather {}<|im_end|>\n'
        "<|im_start|>tool\nrain FOR a<|im_end|>\n<|im_start|>tool\nsun FOR b<|im_end|>\n<|im_start|>assistant\n"
    )
    assert scripted.requests[0]["prompt"].count(2) == 5  # the one that the user typed stays text


def test_output_items_can_be_sent_back(scripted):
    scripted.says("<think>Hm.</think>On it.", call("Oslo", "sky.weather"))
    output = respond(scripted, tools=[SKY]).output
    assert (output[-1].namespace, output[-1].name) == ("sky", "weather")
    scripted.says("Rain.")
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "rain"}
    scripted.openai.responses.create(model="hermes", input=[{"role": "user", "content": "Hello"}, *output, result])
    assert f'<think>Hm.</think>On it.CALL {result["call_id"]} sky.weather {{"city": "Oslo"}}' in scripted.prompt


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_chosen_function_is_the_only_one_that_can_be_called(scripted, choice):
    scripted.says(constrained='{"city": "Oslo"}')
    reply = respond(scripted, tools=[{**TOOL, "name": "other"}, TOOL], tool_choice=choice)
    assert [item.name for item in reply.output] == ["weather"]


def test_a_custom_tool_is_a_function_of_one_string_to_the_model(scripted):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    tools = [{**SKY, "tools": [patch]}]
    scripted.says('<tool_call>{"name": "sky.patch", "arguments": {"input": "a \\"b\\"\\n"}}</tool_call>')
    (item,) = respond(scripted, tools=tools).output
    assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "sky", "patch", 'a "b"\n')
    assert "regex grammar:\\na+" in scripted.prompt
    scripted.says("Done.")
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "patched"}
    scripted.openai.responses.create(model="hermes", input=[*user(), item, result], tools=tools)
    assert 'sky.patch {"input": "a \\"b\\"\\n"}<|im_end|>\n<|im_start|>tool\npatched' in scripted.prompt


def test_a_tool_that_the_clients_search_finds_can_be_called(scripted):
    tools = [{"type": "tool_search", "execution": "client", "parameters": WEATHER}]
    scripted.says(call("Oslo", "tool_search"))
    (search,) = stream(scripted, model="hermes", input="Hello", tools=tools)[-1].response.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [SKY]}
    scripted.says(call("Oslo", "sky.weather"))
    (item,) = respond(scripted, input=[*user(), search.model_dump(), found, found], tools=tools).output
    assert (item.namespace, item.name, scripted.prompt.count('TOOL {"name": "sky.weather"')) == ("sky", "weather", 1)


def test_additional_tools_are_offered_as_listed_ones_are(scripted):
    scripted.says(call("Oslo"))
    respond(scripted, tools=[TOOL])
    listed = scripted.prompt
    scripted.says(call("Oslo"))
    items = [{"type": "additional_tools", "role": "developer", "tools": [TOOL]}, {"role": "user", "content": "Hello"}]
    assert (respond(scripted, input=items).output[0].name, scripted.prompt) == ("weather", listed)


def test_codex_is_told_of_an_overflow_in_a_stream(scripted):
    body = {"model": "hermes", "input": " so" * 1000, "stream": True}
    reply = scripted.http.post(PATH, json=body, headers={"originator": "codex_cli_rs"})
    last = json.loads(reply.text.rpartition("data: ")[2])
    assert (reply.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_an_engines_death_is_an_error_event_and_a_failed_response(scripted):
    scripted.says("One two three", dies_after=2)
    *_, error, failed = stream(scripted, model="plain", input="Hello")
    assert (error.type, error.code) == ("error", "engine_failed")
    assert (failed.type, failed.response.status, failed.response.error.code) == (
        "response.failed",
        "failed",
        "server_error",
    )
    with pytest.raises(openai.APIError, match="the engine failed"):
        list(scripted.openai.responses.create(model="opens", input="Hello", stream=True))


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": {"id": "conv_1"}}, "conversation"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"background": True}, "background"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
    ({"input": [{"id": "msg_1"}]}, "input[0]"),
    ({"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
    ({"input": user({"type": "input_image", "image_url": "data:,"})}, "input[0].content[0]"),
    ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0]"),
    ({"input": user({"type": "input_audio", "input_audio": {}})}, "input[0].content[0]"),
    ({"input": user({"type": "input_text"})}, "input[0].content[0].text"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"content": "Hello"}]}, "input[0].role"),
    ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
    ({"input": []}, "input"),
    ({"input": " so" * 1000}, "input"),
    ({"max_output_tokens": 1000}, "max_output_tokens"),
    ({"tools": [{"type": "function", "function": {"name": "as_in_chat"}}]}, "tools[0].name"),
    ({"tools": [TOOL], "tool_choice": {"type": "file_search"}}, "tool_choice.type"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
]


@pytest.mark.parametrize(("body", "param"), REFUSALS, ids=[param for _, param in REFUSALS])
def test_a_refusal_names_the_field_as_this_api_does(scripted, body, param):
    reply = scripted.http.post(PATH, json={"model": "hermes", "input": "Hello", "stream": True, **body})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(f"{param}: ")


def test_no_spoiled_request_is_a_server_error(scripted):
    scripted.says("Hi!")
    items = [
        *user({"type": "input_text", "text": "Hello"}),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
    ]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    good = {"model": "plain", "input": items, "tools": [TOOL, SKY], "tool_choice": choice, "top_logprobs": 1, "seed": 1}
    replies = [(body, scripted.http.post(PATH, json=body).status_code) for body in mutations(good)]
    assert [body for body, status in replies if status >= 500] == []
    assert {status for _, status in replies} == {200, 400, 404}
