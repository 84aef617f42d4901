"""Makes a model call a tool in its own syntax, on any engine.

The call is first drafted out of sight. The gateway writes the syntax, the model picks names token by token among those
that are allowed, and each value is held to its schema. Then the draft is replaced by the call as the template renders
it, so that the next turn's prompt repeats these very ids.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from os.path import commonprefix
from typing import Any

from tokenway.backends import Step
from tokenway.gateway.core.conformance import misfit
from tokenway.gateway.core.drafter import Drafter, OutOfRoomError
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.validation import ValidRequest
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.schema import Tool, ToolCall
from tokenway.gateway.text.constraints.forms import Form
from tokenway.gateway.text.formats.argument_types import alternatives, typed, types_of
from tokenway.gateway.text.formats.literals import as_json, as_object

MOST_CALLS = 64

# Dummies in a call that is rendered only for the syntax around them. Some templates sort keys, so this one sorts last.
_NAME, _KEY, _BEFORE, _NEXT = "name_7219406", "zzz_key_7219406", 721940611, 721940622
_OF_A_CLOSED_OBJECT = frozenset({"type", "properties", "required", "additionalProperties", "$defs", "definitions"})
_REMARKS = frozenset({"title", "description", "default", "examples", "nullable"})


class ForcedCalls:
    def __init__(
        self,
        model: ServedModel,
        request: ValidRequest,
        lead: str,  # what the template writes ahead of the calls
        new_id: Callable[[str], str],
        made: Sequence[ToolCall] = (),  # calls that stand already
        name: str | None = None,  # of the next one, if that is settled
    ) -> None:
        assert request.toolset
        self.calls = list(made)
        self._tokenizer, self._writer = model.tokenizer, model.format.calls
        self._request, self._toolset, self._lead, self.new_id, self._name = request, request.toolset, lead, new_id, name

    async def steps(self, sequence: TokenSequence) -> AsyncGenerator[Step, None]:
        """An empty step for each second of drafting, and then the rest of the turn."""
        start, finish = len(sequence.ids), Step(finish="stop")
        drafting = asyncio.create_task(self._draft(Drafter(sequence, self._tokenizer)))
        try:
            while not (await asyncio.wait([drafting], timeout=1))[0]:
                yield Step()
            drafting.result()
            ids = self._encode(self._lead + self._writer.write_exactly(self.calls, self._toolset.tools))
        except OutOfRoomError:
            ids, finish = sequence.ids[start:], Step(finish="length")
        finally:
            drafting.cancel()
            await asyncio.wait([drafting])
        sequence.truncate(start)
        async with aclosing(sequence.write(ids)) as steps:
            async for step in steps:
                yield step
        yield finish

    async def _draft(self, drafter: Drafter) -> None:
        tools = {tool.name: tool for tool in self._toolset.tools if self._toolset.only in (None, tool.name)}
        several = self._toolset.parallel and self._writer.several
        names, may_end = [self._name] if self._name else list(tools), False
        while True:
            settled, opening, ending = self._next_call()
            drafter.restart(settled)
            options: dict[str | None, str] = {name: opening + self._from_name(name, {}) for name in names}
            if (name := await drafter.choose(options | ({None: ending} if may_end else {}))) is None:
                return
            self.calls.append(ToolCall(name, await self._arguments(drafter, tools[name], opening), self.new_id(name)))
            if not several or len(self.calls) >= MOST_CALLS:
                return
            names, may_end = [name for name in tools if name in self._request.tool_forms], True

    def _next_call(self) -> tuple[list[int], str, str]:
        """The ids of the calls so far, the text from there to the next call's name, and that which would end them."""
        controls = self._tokenizer.controls
        done = [ToolCall(controls.mask(call.name), controls.mask(call.arguments), call.id) for call in self.calls]
        longer = self._encode(self._lead + self._writer.write([*done, self._example({})]))
        ended = self._encode(self._lead + self._writer.write(done)) if done else []
        same = len(commonprefix([longer, ended]))
        opening, ending = (self._tokenizer.spell(ids[same:]).decode(errors="replace") for ids in (longer, ended))
        return longer[:same], opening.partition(_NAME)[0], ending

    async def _arguments(self, drafter: Drafter, tool: Tool, opening: str) -> str:
        form = self._request.tool_forms[tool.name]
        schema = json.loads(form.held.source)
        if self._writer.syntax.arguments != "json" and _is_closed_object(schema):
            return await self._argument_by_argument(drafter, tool.name, form, schema, opening)
        before = self._from_name(tool.name, {_KEY: _NEXT}).partition(_KEY)[0]
        drafter.write(opening + (before.rpartition("{")[0].rstrip(" ") or self._tokenizer.controls.mask(tool.name)))
        if not (arguments := await drafter.constrained(form)).startswith("{"):
            raise misfit("the engine's arguments are not an object, so it cannot enforce a schema")
        return arguments

    async def _argument_by_argument(
        self, drafter: Drafter, name: str, form: Form, schema: Mapping[str, Any], opening: str
    ) -> str:
        members: dict[str, str] = {}
        previous: dict[str, object] = {}  # the last argument, as a dummy
        syntax, mask = self._writer.syntax, self._tokenizer.controls.mask

        def following(more: Mapping[str, object]) -> str:
            text = self._from_name(name, {**previous, **more})
            return text.partition(str(_BEFORE))[2] if previous else opening + text

        while left := [
            key for key in schema["properties"] if key not in members and schema["properties"][key] is not False
        ]:
            # In Python a string is written as in JSON, quotes and all.
            bare = {key for key in left if syntax.value_closer and _takes_bare_text(schema["properties"][key], schema)}
            leads = [following({_KEY: value}).partition(str(_NEXT))[0] for value in (_NEXT, str(_NEXT))]
            options: dict[str | None, str] = {key: leads[key in bare].replace(_KEY, mask(key)) for key in left}
            if members.keys() >= set(schema.get("required", ())):
                options[None] = following({})
            if (key := await drafter.choose(options)) is None:
                break
            members[key] = await self._value(drafter, options[key], form, key, schema, bare=key in bare)
            previous = {mask(key): str(_BEFORE) if key in bare else _BEFORE}
        return as_object(members)

    async def _value(
        self, drafter: Drafter, lead: str, form: Form, key: str, schema: Mapping[str, Any], *, bare: bool
    ) -> str:
        member, closer = schema["properties"][key], self._writer.syntax.value_closer
        if words := bare and _words(member, schema):
            mask = self._tokenizer.controls.mask
            word = await drafter.choose({word: lead + mask(word) + closer for word in words})
            drafter.write(lead + mask(word))
            return as_json(word)
        drafter.write(lead)
        if bare:
            return typed(await drafter.text_until(closer), types_of(member, schema))
        return await drafter.constrained(form.of_property(key))

    def _from_name(self, name: str, arguments: Mapping[str, object]) -> str:
        """A call that stands alone, from its name to the end of the turn."""
        text = self._writer.write([self._example(arguments)])
        return text[text.index(_NAME) :].replace(_NAME, self._tokenizer.controls.mask(name))

    def _example(self, arguments: Mapping[str, object]) -> ToolCall:
        return ToolCall(_NAME, as_json(arguments), self._writer.format.new_id(_NAME, len(self.calls)))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation(text)


def _is_closed_object(schema: Mapping[str, Any]) -> bool:
    """Whether each argument can be chosen by itself."""
    plain = schema.keys() <= _OF_A_CLOSED_OBJECT | _REMARKS | {key for key in schema if key.startswith("x-")}
    return plain and schema.get("additionalProperties") is False and isinstance(schema.get("properties"), dict)


def _takes_bare_text(member: object, schema: Mapping[str, Any]) -> bool:
    """A string with a pattern or a length is drafted as JSON instead, since that is what every grammar can hold."""
    free = any(
        it.keys() <= _REMARKS | {"type"} and "string" in types_of(it, schema) for it in alternatives(member, schema)
    )
    return free or bool(_words(member, schema))


def _words(member: object, schema: Mapping[str, Any]) -> list[str]:
    """The strings that it may be, if it is nothing else."""
    match list(alternatives(member, schema)):
        case [{"enum": [*words], **rest}] if rest.keys() <= _REMARKS | {"type"} and len(words) <= 256:
            return words if all(isinstance(word, str) for word in words) else []
    return []
