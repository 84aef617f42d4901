"""The replies to chat's other kinds of tool."""

import pytest

from tests.agents.scripted import WEATHER, call, scripted_gateway

pytestmark = pytest.mark.slow

ASK = {"model": "hermes", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def scripted():
    with scripted_gateway() as running:
        yield running


def test_functions_get_one_function_call_back(scripted):
    scripted.says(call("Oslo"), call("Rome"))
    asked = {**ASK, "functions": [{"name": "weather", "parameters": WEATHER}]}
    (choice,) = scripted.openai.chat.completions.create(**asked).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (choice.message.function_call.name, "Oslo" in choice.message.function_call.arguments) == ("weather", True)
    chunks = [chunk.choices[0] for chunk in scripted.openai.chat.completions.create(**asked, stream=True)]
    calls = [chunk.delta.function_call.model_dump() for chunk in chunks if chunk.delta.function_call]
    assert (calls, chunks[-1].finish_reason) == ([choice.message.function_call.model_dump()], "function_call")


def test_a_custom_tool_gets_its_text_whatever_the_model_calls_the_argument(scripted):
    scripted.says(call("Oslo", "note"))
    tools = [{"type": "custom", "custom": {"name": "note"}}]
    message = scripted.openai.chat.completions.create(**ASK, tools=tools).choices[0].message
    assert [(each.type, each.custom.name, each.custom.input) for each in message.tool_calls] == [
        ("custom", "note", "Oslo")
    ]
    scripted.says("Done.")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noted"}
    scripted.openai.chat.completions.create(model="hermes", messages=[*ASK["messages"], message, result], tools=tools)
    assert 'note {"input": "Oslo"}' in scripted.prompt


def test_a_seed_of_minus_one_is_none(scripted):
    scripted.says("Hi!")
    scripted.openai.chat.completions.create(**ASK, seed=-1)
    scripted.openai.responses.create(model="hermes", input="Hello", extra_body={"seed": -1})
    assert [request["sampling"]["seed"] for request in scripted.requests] == [None, None]


@pytest.mark.parametrize("thinking", [False, True])
def test_enable_thinking_reaches_the_template_from_the_top_level(scripted, thinking):
    scripted.says("Hi!")
    scripted.openai.chat.completions.create(**ASK | {"model": "thinks"}, extra_body={"enable_thinking": thinking})
    assert scripted.prompt.endswith("</think>") is not thinking
