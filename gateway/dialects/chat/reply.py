"""/v1/chat/completions: the shapes of the reply and of its chunks. A field at its default is left out."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tokenway.gateway.dialects.shared.logprobs import ChatLogprobs, PromptLogprobs, TogetherLogprobs
from tokenway.gateway.dialects.shared.usage import UsageReply
from tokenway.gateway.events import FinishReason, Rollout

ChatFinish = FinishReason | Literal["function_call"]


class CalledFunction(Struct):
    name: str
    arguments: str


class MessageToolCall(Struct, omit_defaults=True):
    type: Literal["function"]
    id: str
    function: CalledFunction
    index: int | None = None  # in a stream


class CalledCustom(Struct):
    name: str
    input: str


class MessageCustomCall(Struct, omit_defaults=True):
    type: Literal["custom"]
    id: str
    custom: CalledCustom
    index: int | None = None  # in a stream


class MoreArguments(Struct):
    arguments: str


class MoreInput(Struct):
    input: str


class MoreOfCall(Struct, omit_defaults=True):
    """In a stream: a later piece of a call. Clients join the strings of a call's pieces, so it repeats none."""

    index: int
    function: MoreArguments | None = None
    custom: MoreInput | None = None


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same again: clients read one or the other
    tool_calls: list[MessageToolCall | MessageCustomCall] | None = None
    function_call: CalledFunction | None = None
    # These two in a rollout, so that a client which sends the message back sends them.
    token_ids: Sequence[int] | None = None
    trajectory_digest: str | None = None


class Delta(Struct, omit_defaults=True, gc=False):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[MessageToolCall | MessageCustomCall | MoreOfCall] | None = None
    function_call: CalledFunction | MoreArguments | None = None


class Choice(Struct, omit_defaults=True, gc=False):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | TogetherLogprobs | None
    finish_reason: ChatFinish
    token_ids: Sequence[int] | None = None
    rollout: Rollout | None = None


class ChunkChoice(Struct, omit_defaults=True, gc=False):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | TogetherLogprobs | None
    finish_reason: ChatFinish | None
    token_ids: Sequence[int] | None = None
    rollout: Rollout | None = None


class Echo(Struct):
    text: str
    logprobs: TogetherLogprobs | None


class ChatReply(Struct, omit_defaults=True, gc=False):
    object: Literal["chat.completion"]
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: UsageReply
    prompt: list[Echo] | None = None
    prompt_token_ids: Sequence[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    system_fingerprint: str | None = None


class ChatChunk(Struct, omit_defaults=True, gc=False):
    object: Literal["chat.completion.chunk"]
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: UsageReply | None = None
    prompt: list[Echo] | None = None
    prompt_token_ids: Sequence[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    system_fingerprint: str | None = None
