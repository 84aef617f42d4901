"""/v1/chat/completions: the reply, whole or streamed."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenway.gateway.dialects.shared.logprobs import ChatLogprobs, TogetherLogprobs, Translator
from tokenway.gateway.dialects.shared.usage import UsageReply, usage_reply
from tokenway.gateway.dialects.shared.writer import DONE, Writer, encode, event
from tokenway.gateway.schema import Context, Delta, FinishReason, ToolCall, Usage


class CalledFunction(Struct):
    name: str
    arguments: str


class Call(Struct, tag="function"):
    id: str
    function: CalledFunction
    index: int | UnsetType = UNSET  # in a stream


class Said(Struct, gc=False):
    """A message, or a delta of one."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET  # the same again: clients read one or the other
    tool_calls: list[Call] | UnsetType = UNSET


class Choice(Struct, gc=False):
    index: int
    message: Said
    logprobs: ChatLogprobs | TogetherLogprobs | None
    finish_reason: FinishReason | None
    token_ids: Sequence[int] | UnsetType = UNSET


class ChunkChoice(Struct, gc=False):
    index: int
    delta: Said
    logprobs: ChatLogprobs | TogetherLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: Sequence[int] | UnsetType = UNSET


class Echo(Struct):
    text: str
    logprobs: TogetherLogprobs | None


class ChatReply(Struct, tag_field="object", tag="chat.completion", gc=False):
    id: str
    created: int
    model: str
    choices: Sequence[Choice]
    usage: UsageReply
    prompt: list[Echo] | UnsetType = UNSET
    prompt_token_ids: Sequence[int] | UnsetType = UNSET


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk", gc=False):
    id: str
    created: int
    model: str
    choices: Sequence[ChunkChoice]
    usage: UsageReply | UnsetType = UNSET
    prompt: list[Echo] | UnsetType = UNSET
    prompt_token_ids: Sequence[int] | UnsetType = UNSET


class ChatWriter(Writer):
    def __init__(
        self,
        context: Context,
        *,
        logprobs: Literal["openai", "together"] | None,
        echo: bool,
        token_ids: bool,
        include_usage: bool,
    ) -> None:
        self._heading = f"chatcmpl-{context.id}", context.created, context.model
        self._prompt = context.prompts[0]
        self._translator = Translator(context.spellings, with_ids=token_ids)
        self._shape = logprobs
        self._echo = echo
        self._token_ids = token_ids
        self._include_usage = include_usage
        self._calls_sent: dict[int, int] = {}  # by choice, once it has had its first chunk
        self._heads: dict[int, bytes] = {}  # by choice: all that comes before the text, in a chunk of text alone

    def whole(self, choices: Sequence[Delta], usage: Usage) -> ChatReply:
        reply = ChatReply(*self._heading, [self._choice(delta) for delta in choices], usage_reply(usage))
        self._add_prompt(reply, choices[0])
        return reply

    def chunk(self, delta: Delta) -> bytes:
        index = delta.index
        if delta.content and not (delta.reasoning or delta.calls or delta.finish) and (head := self._heads.get(index)):
            logprobs = encode(self._logprobs(delta)) if self._shape else b"null"
            return b'%b%b},"logprobs":%b,"finish_reason":null}]}\n\n' % (head, encode(delta.content), logprobs)
        events = b"" if index in self._calls_sent else self._open(delta)
        ids = delta.ids if self._token_ids else UNSET
        if delta.content or delta.entries or delta.reasoning or delta.calls or ids:
            said = _said(delta, self._calls_sent[index])
            self._calls_sent[index] += len(delta.calls)
            events += event(ChatChunk(*self._heading, [ChunkChoice(index, said, self._logprobs(delta), None, ids)]))
        if delta.finish:
            events += event(ChatChunk(*self._heading, [ChunkChoice(index, Said(), finish_reason=delta.finish)]))
        return events

    def closing(self, usage: Usage) -> bytes:
        return event(ChatChunk(*self._heading, [], usage_reply(usage))) + DONE if self._include_usage else DONE

    def _open(self, delta: Delta) -> bytes:
        chunk = ChatChunk(*self._heading, [ChunkChoice(delta.index, Said("assistant", ""))])
        if not self._calls_sent:
            self._add_prompt(chunk, delta)
        self._calls_sent[delta.index] = 0
        if not self._token_ids:
            empty = event(ChatChunk(*self._heading, [ChunkChoice(delta.index, Said(content=""))]))
            self._heads[delta.index] = empty.rpartition(b'""')[0]
        return event(chunk)

    def _choice(self, delta: Delta) -> Choice:
        said = _said(delta)
        said.role, said.refusal = "assistant", None
        if delta.calls and not delta.content:
            said.content = None
        return Choice(delta.index, said, self._logprobs(delta), delta.finish, delta.ids if self._token_ids else UNSET)

    def _logprobs(self, delta: Delta) -> ChatLogprobs | TogetherLogprobs | None:
        if self._shape == "openai":
            return ChatLogprobs(self._translator.tokens(delta.entries))
        if self._shape == "together":
            return self._translator.together([e.id for e in delta.entries], [e.score for e in delta.entries])
        return None

    def _add_prompt(self, reply: ChatReply | ChatChunk, first: Delta) -> None:
        if self._echo:
            scores = [None, *(first.prompt_scores or ())]
            logprobs = self._translator.together(self._prompt.ids, scores) if self._shape else None
            reply.prompt = [Echo(self._prompt.text, logprobs)]
        if self._token_ids:
            reply.prompt_token_ids = self._prompt.ids


def _said(delta: Delta, first_call_index: int | None = None) -> Said:
    said = Said(UNSET, delta.content)
    if delta.reasoning:
        said.reasoning_content = said.reasoning = delta.reasoning
    if delta.calls:
        said.tool_calls = [
            _call(call, UNSET if first_call_index is None else first_call_index + i)
            for i, call in enumerate(delta.calls)
        ]
    return said


def _call(call: ToolCall, index: int | UnsetType) -> Call:
    return Call(call.id, CalledFunction(call.name, call.arguments), index)
