"""/v1/responses: the shapes of the reply and of its stream's events."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenway.gateway.dialects.responses.options import ReasoningOptions
from tokenway.gateway.dialects.responses.tools import ResponsesToolChoice
from tokenway.gateway.dialects.shared.errors import ErrorDetail
from tokenway.gateway.dialects.shared.logprobs import TokenLogprob
from tokenway.gateway.events import Rollout

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob] = []
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()


class CallItem(Struct, tag="function_call"):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomCallItem(Struct, tag="custom_tool_call"):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


class SearchCallItem(Struct, tag="tool_search_call"):
    id: str
    status: ItemStatus
    call_id: str
    arguments: Any  # an object, passed on as the model wrote it
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem | SearchCallItem


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: OutputDetails


class Incomplete(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class Failure(Struct):
    code: Literal["server_error", "invalid_prompt", "context_length_exceeded"]
    message: str


class ResponseReply(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: Failure | None = None
    incomplete_details: Incomplete | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    tools: Sequence[dict[str, Any]]
    tool_choice: ResponsesToolChoice
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: ReasoningOptions | None
    metadata: dict[str, str]
    previous_response_id: str | None = None
    max_tool_calls: int | None = None  # of hosted tools, so it is only repeated, as the next two are
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: bool = False
    truncation: Literal["disabled"] = "disabled"
    background: bool = False
    service_tier: str = "default"
    rollout: Rollout | UnsetType = UNSET


class InputTokensReply(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True


class Event(Struct, gc=False):
    type: str
    sequence_number: int = 0


class ResponseEvent(Event, kw_only=True):
    response: ResponseReply


class ItemEvent(Event, kw_only=True):
    output_index: int
    item: OutputItem


class ContentEvent(Event, kw_only=True):
    """About what is inside an item. Its type decides which of the optional fields it has."""

    output_index: int
    item_id: str
    content_index: int | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET


class ErrorEvent(Event, kw_only=True):
    message: str
    param: str | None
    code: str | None
    error: ErrorDetail  # the same again: this key is what makes OpenAI's SDKs raise
