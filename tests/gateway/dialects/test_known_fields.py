"""No field that a client may know is dropped unsaid. The SDKs' own types say which fields there are."""

import json

import pytest
from anthropic.types.beta import message_count_tokens_params, message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from openresponses_types import types as open_responses

from tests.gateway.core.lab import Engine, catalog_of, replica, run_operation
from tokenway.gateway import operations
from tokenway.gateway.access import Caller
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.dialects.anthropic import MessagesBody
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.responses import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.shared.decoding import decode
from tokenway.gateway.dialects.shared.unsupported import adjusted_of, refused_of
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.edge.api.routes import API
from tokenway.gateway.errors import InvalidRequestError
from tokenway.gateway.storage import ResponseStore

SDK_TYPES = {
    "/v1/chat/completions": chat_params.CompletionCreateParamsStreaming,
    "/v1/completions": completion_create_params.CompletionCreateParamsStreaming,
    "/v1/embeddings": embedding_create_params.EmbeddingCreateParams,
    "/v1/responses": response_create_params.ResponseCreateParamsStreaming,
    "/v1/responses/input_tokens": input_token_count_params.InputTokenCountParams,
    "/v1/messages": message_create_params.MessageCreateParamsStreaming,
    "/v1/messages/count_tokens": message_count_tokens_params.MessageCountTokensParams,
}
WITHOUT_EFFECT_ON_THE_ANSWER = {
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "diagnostics"),  # caching
    *("service_tier", "speed", "prediction", "server_timeout_minutes"),  # speed
    *("metadata", "safety_identifier", "billing_policy", "user_profile_id", "workspace_id", "betas"),  # labels
    *("fallbacks", "fallback_credit_token"),  # for a model that refuses by policy, which none here does
    "stream_options",  # in Responses it only pads events
}
HI = {"role": "user", "content": "Hi"}
ROUTES = {route.path: route for route in API}


def read(body_type, **fields):
    """The request in the gateway's own terms, and the fields that were adjusted."""
    adjustments = Adjustments()
    body = decode(encode(fields), body_type, adjustments)
    if body_type is ResponsesBody:
        body = ResolvedBody(body, [], body.items, stores=False)
    return body.request(adjustments), [each.field for each in adjustments.made]


@pytest.mark.parametrize("path", SDK_TYPES)
def test_each_field_of_the_sdks_is_honoured_adjusted_or_refused(path):
    body = ROUTES[path].body
    known = {*body.__struct_fields__, *refused_of(body), *adjusted_of(body), *WITHOUT_EFFECT_ON_THE_ANSWER}
    assert SDK_TYPES[path].__annotations__.keys() - known == set()


@pytest.mark.parametrize("path", SDK_TYPES)
def test_no_field_is_both_read_and_turned_down(path):
    body = ROUTES[path].body
    fields = [*body.__struct_fields__, *refused_of(body), *adjusted_of(body)]
    assert len(fields) == len(set(fields))


def test_a_field_is_refused_or_adjusted_unless_its_value_does_nothing():
    with pytest.raises(InvalidRequestError, match="moderation: is not supported"):
        read(ChatBody, messages=[HI], moderation={"model": "omni"})
    assert read(ChatBody, messages=[HI], repeat_last_n=64, store=False, dry_multiplier=0.0)[1] == ["repeat_last_n"]


@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning_text": "Plan"},
        {"thinking": "Plan"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Plan", "signature": "x"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Plan"}]},
        {"reasoning": "Plan", "reasoning_details": [{"type": "reasoning.text", "text": "Plan"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Plan"}]}]},
        {"content": [{"type": "reasoning", "text": "Plan"}]},
    ],
)
def test_reasoning_is_taken_back_in_each_spelling(spelling):
    request, adjusted = read(ChatBody, messages=[HI, {"role": "assistant", **spelling}, HI])
    assert (request.input.messages[1].reasoning, request.input.messages[1].content) == ("Plan", "")
    assert adjusted == []


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 9},
        {"thinking_budget_tokens": 9},
        {"reasoning": {"max_tokens": 9}},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
    ],
)
def test_a_budget_is_taken_in_each_spelling(fields):
    assert read(ChatBody, messages=[HI], **fields)[0].reasoning_budget == 9


def test_the_latest_configuration_update_sets_the_effort():
    updates = [{"type": "configuration_update", "reasoning": {"effort": effort}} for effort in ("none", "high")]
    request, adjusted = read(ResponsesBody, input=[updates[0], HI, updates[1]], reasoning={"effort": "low"})
    assert (request.input.reasoning_effort, adjusted) == ("high", [])


def test_tools_are_added_and_removed_in_the_course_of_a_conversation():
    def tool(name):
        return {"name": name, "input_schema": {"type": "object"}}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("c")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
    ]
    messages = [HI, {"role": "system", "content": changes}]
    request, adjusted = read(MessagesBody, messages=messages, tools=[tool("a"), tool("b")], max_tokens=1)
    assert [each.name for each in request.input.toolset.tools] == ["b", "c"]
    assert [message.content for message in request.input.messages] == ["Hi"]
    assert adjusted == []


def test_a_system_message_may_set_the_effort_and_be_cleared():
    passing = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    messages = [HI, passing, {"role": "assistant", "content": "Yes"}, HI]
    messages.append({"role": "system", "output_config": {"effort": "low"}})
    chat = read(MessagesBody, messages=messages, max_tokens=1)[0].input
    assert [message.content for message in chat.messages] == ["Hi", "Yes", "Hi"]
    assert chat.reasoning_effort == "low"


def test_thinking_between_tools_is_on_only_after_a_result():
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]}
    for messages, thinks in (([HI], False), ([HI, call, result], True)):
        request, _ = read(MessagesBody, messages=messages, max_tokens=1, thinking={"type": "between_tools"})
        assert request.input.template_variables["enable_thinking"] == thinks
        assert request.reasoning_budget == (None if thinks else 0)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Hello.", {}),
        ("Hello.", {"text": {"verbosity": "low"}, "reasoning": {"effort": "low"}, "max_output_tokens": 1}),
        ('<tool_call>{"name": "f", "arguments": {}}</tool_call>', {"tools": [{"type": "function", "name": "f"}]}),
    ],
)
async def test_a_response_and_each_of_its_events_fit_the_open_responses_specification(monkeypatch, text, fields):
    """Its types are generated from the specification's OpenAPI file, as its test suite's are."""
    classes = [each for name, each in vars(open_responses).items() if name.endswith("StreamingEvent")]
    async with catalog_of(monkeypatch, {"a": Engine(text)}, {"replicas": [replica("a")]}) as catalog:
        fields = {"input": "Hi", "stream": True, **fields}
        store = ResponseStore(None, Caller())
        prepared = await run_operation(operations.respond, ResponsesBody, fields, catalog.find("m"), None, store)
        sent = [prepared.stream.writer.stream(event) async for event in prepared.stream.generation.events()]
        data = b"".join(sent) + await prepared.stream.closing()
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: ")]
    for event in events:
        words = event["type"].replace("_", ".").title().replace(".", "")
        [kind] = [each for each in classes if each.__name__ == f"{words}StreamingEvent"]
        kind.model_validate(event)
    assert open_responses.ResponseResource.model_validate(events[-1]["response"]).temperature == 1
