"""/v1/responses: blocks as output items, whole or streamed."""

from collections.abc import Sequence
from typing import Any

from tokenway.gateway.dialects.responses.reply import (
    CallItem,
    ContentEvent,
    ErrorEvent,
    Event,
    Failure,
    Incomplete,
    InputDetails,
    ItemEvent,
    ItemStatus,
    MessageItem,
    OutputDetails,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponseEvent,
    ResponseReply,
    ResponseUsage,
)
from tokenway.gateway.dialects.responses.tools import namespaced
from tokenway.gateway.dialects.shared.blocks import Block, BlockWriter
from tokenway.gateway.dialects.shared.errors import HttpError, openai_error
from tokenway.gateway.dialects.shared.logprobs import Translator
from tokenway.gateway.dialects.shared.writer import Envelope, sse
from tokenway.gateway.events import Entry
from tokenway.gateway.schema import Usage

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter(BlockWriter):
    def __init__(self, envelope: Envelope, reply: ResponseReply) -> None:
        super().__init__(needs_a_block=True)
        self._id = envelope.id
        self._reply = reply
        self._translator = Translator(envelope.spellings)
        self._namespaced = namespaced(reply.tools)
        self._sent = 0

    def reply(self, usage: Usage) -> ResponseReply:
        reply = self._reply
        reply.output = [self._finished_item(block) for block in self.blocks]
        reply.status = "completed"
        if self.finish == "length":
            reply.status, reply.incomplete_details = "incomplete", Incomplete()
        reply.usage = ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            InputDetails(usage.cached_tokens),
            OutputDetails(usage.reasoning_tokens),
        )
        return reply

    def opening(self) -> bytes:
        return self._response_event("created") + self._response_event("in_progress")

    def opened(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        events = self._event(ItemEvent("response.output_item.added", output_index=block.index, item=item))
        if block.call:
            return events
        part = OutputText("") if block.kind == "text" else ReasoningText("")
        return events + self._part_event("response.content_part.added", block, part=part)

    def grown(self, block: Block, text: str, entries: Sequence[Entry]) -> bytes:
        if block.kind == "text":
            logprobs = self._translator.tokens(entries)
            return self._part_event("response.output_text.delta", block, delta=text, logprobs=logprobs)
        if block.kind == "reasoning":
            return self._part_event("response.reasoning_text.delta", block, delta=text)
        return self._content_event("response.function_call_arguments.delta", block, delta=text)

    def closed(self, block: Block) -> bytes:
        item = self._finished_item(block)
        if isinstance(item, CallItem):
            done = "response.function_call_arguments.done"
            events = self._content_event(done, block, name=item.name, arguments=item.arguments)
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                events = self._part_event("response.output_text.done", block, text=part.text, logprobs=part.logprobs)
            else:
                events = self._part_event("response.reasoning_text.done", block, text=part.text)
            events += self._part_event("response.content_part.done", block, part=part)
        return events + self._event(ItemEvent("response.output_item.done", output_index=block.index, item=item))

    def closing(self, usage: Usage) -> bytes:
        return self._response_event(self.reply(usage).status)

    def failure(self, error: HttpError) -> bytes:
        """Some clients look for `error`, and others for `response.failed`."""
        detail = openai_error(error).error
        events = self.start() + self._event(
            ErrorEvent("error", message=detail.message, param=detail.param, code=detail.code, error=detail)
        )
        self._reply.status = "failed"
        self._reply.error = Failure("server_error" if error.status >= 500 else "invalid_prompt", detail.message)
        return events + self._response_event("failed")

    def _finished_item(self, block: Block) -> OutputItem:
        return self._item(block, "incomplete" if block.cut_short else "completed")

    def _item(self, block: Block, status: ItemStatus) -> OutputItem:
        item_id, empty = self._item_id(block), status == "in_progress"
        if block.call:
            item = CallItem(item_id, status, block.call.id, block.call.name, block.text)
            if item.name in self._namespaced:
                item.namespace, item.name = self._namespaced[item.name]
            return item
        if block.kind == "reasoning":
            return ReasoningItem(item_id, status, [] if empty else [ReasoningText(block.text)])
        return MessageItem(
            item_id, status, [] if empty else [OutputText(block.text, self._translator.tokens(block.entries))]
        )

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _response_event(self, stage: str) -> bytes:
        return self._event(ResponseEvent(f"response.{stage}", response=self._reply))

    def _part_event(self, name: str, block: Block, /, **fields: Any) -> bytes:
        return self._content_event(name, block, content_index=0, **fields)

    def _content_event(self, name: str, block: Block, /, **fields: Any) -> bytes:
        return self._event(ContentEvent(name, output_index=block.index, item_id=self._item_id(block), **fields))

    def _event(self, data: Event) -> bytes:
        data.sequence_number = self._sent
        self._sent += 1
        return sse(data, data.type)
