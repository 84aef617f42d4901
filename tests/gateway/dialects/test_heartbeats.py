"""An event with no text and no ids is each dialect's sign of life."""

import json

from openai.types.responses import ResponseStreamEvent

from tests.agents.sdk_types import strictly
from tokenway.gateway.dialects.anthropic import MessagesBody
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.responses import ResolvedBody, ResponsesBody
from tokenway.gateway.dialects.shared.writer import Envelope
from tokenway.gateway.events import Content
from tokenway.gateway.schema import Prompt


def heartbeat_of(body):
    writer = body.writer(Envelope("id", "m", 1, [Prompt([1])], {}))
    writer.stream(Content("So", [5]))
    assert writer.stream(Content("", [6])) == writer.stream(Content()) == b""
    return json.loads(writer.stream(Content()).partition(b"data: ")[2])


def test_chat_has_an_empty_delta():
    (choice,) = heartbeat_of(ChatBody(messages=[]))["choices"]
    assert (choice["delta"], choice["finish_reason"]) == ({"content": ""}, None)


def test_messages_has_a_ping():
    assert heartbeat_of(MessagesBody(messages=[], max_tokens=1)) == {"type": "ping"}


def test_responses_repeats_the_response_so_far():
    event = strictly(ResponseStreamEvent, heartbeat_of(ResolvedBody(ResponsesBody(), [], [], stores=False)))
    assert event.type == "response.in_progress"
    assert (event.response.output_text, event.response.output[0].status) == ("So", "in_progress")
