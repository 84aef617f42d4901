"""A call that takes long is streamed in pieces. The SDKs' own accumulators put each stream together."""

import json

import anthropic
import openai
import pytest

from tests.gateway.core.lab import Engine, catalog_of, replica, run_operation
from tokenway.gateway import operations
from tokenway.gateway.access import Caller
from tokenway.gateway.core.generating import answer
from tokenway.gateway.dialects.anthropic import MessagesBody
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.responses import ResponsesBody
from tokenway.gateway.storage import ResponseStore

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
ARGUMENTS = {"input": 'A "long" file, é 🦙.\n' * 8}
CALL = f"<tool_call>{json.dumps({'name': 'write', 'arguments': ARGUMENTS})}</tool_call>"
BROKEN = CALL.replace('"}}', '" oops')
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    ChatBody: {"messages": HI, "tools": [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]},
    ResponsesBody: {"input": HI, "tools": [{"type": "function", "name": "write", "parameters": SCHEMA}]},
    MessagesBody: {"messages": HI, "max_tokens": 900, "tools": [{"name": "write", "input_schema": SCHEMA}]},
}


@pytest.fixture
def stream(monkeypatch):
    """Gives the bytes of a stream in which the model writes `text`, and every call counts as a long one."""
    monkeypatch.setattr(answer, "WHOLE_CALL_SECONDS", 0)

    async def run(body_type, text, **fields):
        engines = {"a": Engine(text, json.dumps(ARGUMENTS), context_length=2000)}
        async with catalog_of(monkeypatch, engines, {"replicas": [replica("a")]}) as catalog:
            fields = {**BODIES[body_type], "stream": True, **fields}
            if body_type is ResponsesBody:
                store = ResponseStore(None, Caller())
                prepared = await run_operation(operations.respond, body_type, fields, catalog.find("m"), None, store)
            else:
                prepared = await run_operation(operations.generate, body_type, fields, catalog.find("m"))
            sent = [prepared.stream.writer.stream(event) async for event in prepared.stream.generation.events()]
            return b"".join(sent) + await prepared.stream.closing()

    return run


def client_of(sdk_client, http, data):
    """A client whose every request gets `data` as its reply."""
    reply = http.Response(200, content=data, headers={"content-type": "text/event-stream"})
    return sdk_client(api_key="k", http_client=http.Client(transport=http.MockTransport(lambda _: reply)))


def http_of(sdk):
    """The SDK's HTTP library."""
    return __import__(sdk.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0])


def events_of(data):
    return [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]


def call_deltas(data):
    return [call for chunk in events_of(data) for call in chunk["choices"][0]["delta"].get("tool_calls", ())]


async def test_chat_sends_the_name_and_then_pieces(stream):
    data = await stream(ChatBody, f"So.{CALL}{CALL}")
    client = client_of(openai.OpenAI, http_of(openai), data)
    with client, client.chat.completions.stream(model="m", messages=HI) as chunks:
        [choice] = chunks.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content == "So."
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("write", ARGUMENTS)] * 2
    assert len(call_deltas(data)) > 50
    assert sum("id" in call for call in call_deltas(data)) == 2


async def test_responses_sends_pieces(stream):
    data = await stream(ResponsesBody, CALL)
    client = client_of(openai.OpenAI, http_of(openai), data)
    with client, client.responses.stream(model="m", input="Hi") as events:
        pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
        [item] = events.get_final_response().output
    assert len(pieces) > 25
    assert "".join(pieces) == item.arguments
    assert json.loads(item.arguments) == ARGUMENTS


async def test_messages_sends_pieces(stream):
    data = await stream(MessagesBody, CALL)
    client = client_of(anthropic.Anthropic, http_of(anthropic), data)
    with client, client.messages.stream(model="m", messages=HI, max_tokens=1) as events:
        message = events.get_final_message()
    assert data.count(b"input_json_delta") > 25
    assert message.stop_reason == "tool_use"
    assert [(block.name, block.input) for block in message.content] == [("write", ARGUMENTS)]


async def test_a_custom_tools_input_comes_in_pieces_as_plain_text(stream):
    data = await stream(ResponsesBody, CALL, tools=[{"type": "custom", "name": "write"}])
    pieces = [event["delta"] for event in events_of(data) if event["type"] == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 25
    assert "".join(pieces) == ARGUMENTS["input"]

    data = await stream(ChatBody, CALL, tools=[{"type": "custom", "custom": {"name": "write"}}])
    assert "".join(call["custom"]["input"] for call in call_deltas(data)) == ARGUMENTS["input"]


async def test_a_short_call_and_a_strict_one_come_whole(stream, monkeypatch):
    strict = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA, "strict": True}}]
    assert len(call_deltas(await stream(ChatBody, CALL, tools=strict))) == 1
    monkeypatch.setattr(answer, "WHOLE_CALL_SECONDS", 3600)
    assert len(call_deltas(await stream(ChatBody, CALL))) == 1


@pytest.mark.parametrize(("text", "limit"), [(CALL, 60), (BROKEN + CALL, 900), (CALL[:-40], 900)])
async def test_a_call_that_cannot_be_finished_ends_the_stream_as_a_cut_one(stream, text, limit):
    data = await stream(ChatBody, text, max_tokens=limit)
    assert events_of(data)[-1]["choices"][0]["finish_reason"] == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(call["function"]["arguments"] for call in call_deltas(data)))

    events = events_of(await stream(ResponsesBody, text, max_output_tokens=limit))
    assert events[-1]["type"] == "response.incomplete"
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"]
    assert "response.function_call_arguments.done" not in [event["type"] for event in events]

    custom = [{"type": "custom", "name": "write"}]
    assert b"output_item.done" not in await stream(ResponsesBody, text, max_output_tokens=limit, tools=custom)

    *_, stop, ending, _ = events_of(await stream(MessagesBody, text, max_tokens=limit))
    assert stop["type"] == "content_block_stop"
    assert ending["delta"]["stop_reason"] == "max_tokens"
