"""Puts the ids that were generated in place of a new tokenization of each earlier answer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.rollouts.memory import Remembered, digest
from tokenway.gateway.core.work import Caller
from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.events import Call, Content, Reasoning, text_of
from tokenway.gateway.limits import MAX_RESTORING_CHARACTERS
from tokenway.gateway.schema import Chat, Message, Tool, ToolCall, Toolset


class _Asked(Struct, frozen=True):
    """The prompt of an earlier answer, without its text: all of those together would grow with the square."""

    length: int
    hash: int
    opens_thinking: bool

    def begins(self, text: str) -> bool:
        return hash(text[: self.length]) == self.hash


class _Turn(Struct, frozen=True):
    asked: _Asked
    message: Message
    ids: Sequence[int]
    remembered: Remembered | None


class _Gist(Struct, frozen=True):
    """What an answer says, whatever its syntax and white space."""

    content: str
    reasoning: str
    calls: list[tuple[str, object]]


class History:
    def __init__(self, model: ServedModel, chat: Chat, caller: Caller, stops: Sequence[str] = ()) -> None:
        """Each earlier answer's prompt is rendered again, which shows where the answer begins."""
        self._model, self._caller, self._stops = model, caller, [stop for stop in stops if stop]
        self._tools = {tool.name: tool for tool in chat.toolset.tools} if chat.toolset else {}
        self._turns: list[_Turn | None] = []  # None for an answer whose ids are not known
        messages, characters = list(chat.messages), 0
        asking = replace(chat, continue_final_message=False, add_generation_prompt=True)
        for i, message in enumerate(messages[:-1] if chat.continue_final_message else messages):
            if message.role == "assistant" and i and characters <= MAX_RESTORING_CHARACTERS:
                prompt = ""
                with suppress(InvalidRequestError):  # the template refuses it, so no answer was given to it
                    prompt = model.format.render(replace(asking, messages=messages[:i])).text
                characters += len(prompt) + 100 * i
                self._turns.append(turn := self._find(prompt, message, f"messages[{i}].token_ids") if prompt else None)
                messages[i] = turn.message if turn else message
            elif message.role == "assistant":
                self._turns.append(None)
        self.chat = replace(chat, messages=messages)

    def encode(self, text: str) -> tuple[list[int], bool | None]:
        """The ids of `chat` as rendered, and whether they extend the last answer's. None if it has no answer."""
        tokenizer, format = self._model.tokenizer, self._model.format
        encode = partial(tokenizer.encode, cache_salt=self._caller.cache_salt)
        ids: list[int] = []
        done, ending, trajectory = 0, "", None
        for turn in self._turns:
            trajectory = None
            if not (turn and turn.asked.begins(text) and (start := turn.asked.length) >= done):
                continue
            end = format.turn_ends.search(text, start)
            if not end or self._read(text[start : end.start()], turn.asked, turn.message) != _gist(turn.message):
                continue  # the template has rewritten it
            ids += encode(ending + text[done:start])[bool(ending) :]
            ids += turn.ids
            trajectory = len(ids)
            if not (turn.ids and turn.ids[-1] in format.end_ids):
                ids += tokenizer.encode_continuation(self._missing_closers(turn) + end[0])
            done, ending = end.end(), end[0]
        ids += encode(ending + text[done:])[bool(ending) :]  # text is tokenized as after that token
        if not self._turns:
            return ids, None
        if trajectory is None or (last := self._turns[-1]) is None:
            return ids, False
        # The ids of an answer say nothing of the prompt that it was given. Only a digest of both does.
        remembered = last.remembered.trajectory if last.remembered else None
        return ids, digest(ids[:trajectory]) in (last.message.trajectory_digest, remembered)

    def _find(self, prompt: str, message: Message, param: str) -> _Turn | None:
        remembered = self._model.answers.recall(
            self._caller.tenant, self._model.tokenizer.controls.unmask(prompt), message
        )
        asked = _Asked(len(prompt), hash(prompt), self._model.format.reasoning.opened_by(prompt))
        if message.token_ids is not None:
            reasoning = self._check(message.token_ids, asked, message, param)
            return _Turn(asked, replace(message, reasoning=reasoning), message.token_ids, remembered)
        if remembered and _bare(message.reasoning) in ("", _bare(remembered.reasoning)):
            return _Turn(asked, replace(message, reasoning=remembered.reasoning), remembered.ids, remembered)
        return None

    def _check(self, ids: Sequence[int], asked: _Asked, message: Message, param: str) -> str | None:
        """Raises unless `ids` spell the message. Returns their reasoning."""
        tokenizer, end_ids = self._model.tokenizer, self._model.format.end_ids
        said = ids[:-1] if ids and ids[-1] in end_ids else ids
        if (ids and not 0 <= min(ids) <= max(ids) < tokenizer.size) or not end_ids.isdisjoint(said):
            raise _mismatch(param)
        text = tokenizer.spell(said).decode(errors="replace")
        content, reasoning, calls = self._parse(text, asked, message)
        if self._stops and content != message.content:
            content = re.split("|".join(map(re.escape, self._stops)), content)[0]
        read = _gist(Message("assistant", content, tool_calls=calls))
        if read != _gist(replace(message, reasoning=None)) or _bare(message.reasoning) not in ("", _bare(reasoning)):
            raise _mismatch(param)
        return reasoning or None

    def _read(self, text: str, asked: _Asked, message: Message) -> _Gist:
        content, reasoning, calls = self._parse(text, asked, message)
        unmask = self._model.tokenizer.controls.unmask
        calls = [replace(call, arguments=unmask(call.arguments)) for call in calls]
        return _gist(Message("assistant", unmask(content), reasoning=unmask(reasoning), tool_calls=calls))

    def _parse(self, text: str, asked: _Asked, message: Message) -> tuple[str, str, list[ToolCall]]:
        format, thinks = self._model.format, self._model.settings.reasoning
        tools = [self._tools.get(call.name, Tool(call.name)) for call in message.tool_calls]
        opened = thinks and asked.opens_thinking
        parser = format.parser(Toolset(tools) if tools else None, may_think=thinks, opened=opened)
        events = parser.feed(parser.stand_ins.put_into(text), last=True)
        return text_of(events, Content), text_of(events, Reasoning), [it.call for it in events if isinstance(it, Call)]

    def _missing_closers(self, turn: _Turn) -> str:
        """With `parallel_tool_calls: false`, an answer ends before the syntax of its call does."""
        if not turn.message.tool_calls:
            return ""
        syntax = self._model.format.calls.syntax
        closers = syntax.suffix + syntax.end
        tail = self._model.tokenizer.spell(turn.ids[-len(closers) :]).decode(errors="replace")
        return closers[max(length for length in range(len(closers) + 1) if tail.endswith(closers[:length])) :]


def _gist(message: Message) -> _Gist:
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    return _Gist(_bare(message.content), _bare(message.reasoning), calls)


def _bare(text: str | None) -> str:
    return "".join((text or "").split())


def _mismatch(param: str) -> InvalidRequestError:
    return bad_field(param, "these ids do not spell the message: send those of its reply, or leave them out")
