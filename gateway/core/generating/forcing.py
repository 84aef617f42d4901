"""Makes a model call a tool in its own syntax, on any engine.

The call is first rehearsed out of sight. The gateway writes the syntax, the model picks names token by token among
those that are allowed, and each value is written under its schema. Then the rehearsal is replaced by the call as the
template renders it, so that the next turn's prompt repeats these very ids.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenway.backends import Step
from tokenway.backends.json_schema import Schema
from tokenway.gateway.core.generating.argument_schemas import allowed_words, is_closed_object, takes_bare_text
from tokenway.gateway.core.generating.call_pieces import Argument, CallPieces
from tokenway.gateway.core.generating.conformance import not_enforced
from tokenway.gateway.core.generating.phases import Forced
from tokenway.gateway.core.generating.rehearsal import OutOfRoomError, Rehearsal
from tokenway.gateway.core.generating.transcript import Transcript
from tokenway.gateway.core.generating.validation import ValidRequest
from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.fleet import TokenSequence
from tokenway.gateway.fleet.writing import write
from tokenway.gateway.schema import ToolCall
from tokenway.gateway.text.formats.argument_types import typed, types_of
from tokenway.gateway.text.formats.literals import as_json, as_object

MOST_CALLS = 64


class ForcedCalls:
    """Carries out one `Forced` phase of an answer."""

    def __init__(
        self, phase: Forced, sequence: TokenSequence, transcript: Transcript, request: ValidRequest, model: ServedModel
    ) -> None:
        assert request.toolset
        self._phase = phase
        self._sequence = sequence
        self._transcript = transcript
        self._request = request
        self._toolset = request.toolset
        self._model = model
        self._writer = model.format.calls
        self._rehearsal = Rehearsal(sequence, model.tokenizer)
        self._calls = list(phase.made)

    async def steps(self) -> AsyncGenerator[Step, None]:
        """Yields an empty step for each second of the rehearsal, and then the rest of the turn."""
        sequence = self._sequence
        start = len(sequence.ids)
        rehearsing = asyncio.create_task(self._rehearse_calls())
        try:
            await asyncio.wait([rehearsing], timeout=1)
            while not rehearsing.done():
                yield Step()
                await asyncio.wait([rehearsing], timeout=1)
            rehearsing.result()
            text = self._phase.lead + self._writer.write_exactly(self._calls, self._toolset.tools)
            ids = self._model.tokenizer.encode_continuation(text)
            last_step = Step(finish="stop")
        except OutOfRoomError:
            ids = sequence.ids[start:]
            last_step = Step(finish="length")
        finally:
            rehearsing.cancel()
            await asyncio.wait([rehearsing])

        sequence.truncate(start)
        self._transcript.expect_forced_calls(self._calls)
        async with aclosing(write(sequence, ids)) as steps:
            async for step in steps:
                yield step
        yield last_step

    async def _rehearse_calls(self) -> None:
        """Adds to `_calls` one call, and then more for as long as the model wants and the request allows."""
        allows_several = self._toolset.parallel and self._writer.several
        functions = [self._phase.name] if self._phase.name else list(self._request.tool_constraints)
        may_end = False
        while True:
            pieces = CallPieces(self._model, number=len(self._calls))
            fork = pieces.fork_after(self._phase.lead, self._calls)
            self._rehearsal.restart(fork.ids)
            options: dict[str | None, str] = {name: fork.to_next_name + pieces.name_to_end(name) for name in functions}
            if may_end:
                options[None] = fork.to_end
            function = await self._rehearsal.choose(options)
            if function is None:
                return
            arguments = await self._rehearse_arguments(function, pieces, fork.to_next_name)
            self._calls.append(ToolCall(function, arguments, self._new_id(function)))
            if not allows_several or len(self._calls) >= MOST_CALLS:
                return
            functions = list(self._request.tool_constraints)
            may_end = True

    async def _rehearse_arguments(self, function: str, pieces: CallPieces, to_name: str) -> str:
        """Returns the arguments of one call, as a JSON object. `to_name` is the text ahead of the function's name."""
        enforced = self._request.tool_constraints[function].enforced
        schema = json.loads(enforced.source)
        if self._writer.syntax.arguments != "json" and is_closed_object(schema):
            return await self._rehearse_one_by_one(function, schema, pieces, to_name)
        self._rehearsal.write(to_name + pieces.name_to_object(function))
        arguments = await self._rehearsal.json_value(enforced)
        if not arguments.startswith("{"):
            raise not_enforced("the engine's arguments are not an object, so it cannot enforce a schema")
        return arguments

    async def _rehearse_one_by_one(self, function: str, schema: Schema, pieces: CallPieces, to_name: str) -> str:
        """For a syntax that is not JSON: the model chooses an argument, writes its value, and so on until it ends."""
        has_bare_text = bool(self._writer.syntax.value_closer)  # in Python's syntax, a string has quotes as in JSON
        unused = {
            name: Argument(name, is_bare=has_bare_text and takes_bare_text(member, schema))
            for name, member in schema["properties"].items()
            if member is not False
        }
        values: dict[str, str] = {}  # as JSON
        previous = None
        while unused:
            options: dict[str | None, str] = {}
            options.update(pieces.to_values(function, previous, list(unused.values())).items())
            if values.keys() >= set(schema.get("required", ())):
                options[None] = pieces.to_end(function, previous)
            if previous is None:
                options = {name: to_name + text for name, text in options.items()}
            name = await self._rehearsal.choose(options)
            if name is None:
                break
            previous = unused.pop(name)
            values[name] = await self._rehearse_value(function, previous, schema, options[name])
        return as_object(values)

    async def _rehearse_value(self, function: str, argument: Argument, schema: Schema, lead: str) -> str:
        """Adds `lead` and then one argument's value, which it returns as JSON."""
        rehearsal = self._rehearsal
        if not argument.is_bare:
            rehearsal.write(lead)
            return await rehearsal.json_value(self._request.tool_constraints[function].of_property(argument.name))

        member = schema["properties"][argument.name]
        closer = self._writer.syntax.value_closer
        if words := allowed_words(member, schema):
            mask = self._model.tokenizer.controls.mask
            word = await rehearsal.choose({word: lead + mask(word) + closer for word in words})
            rehearsal.write(lead + mask(word))
            return as_json(word)
        rehearsal.write(lead)
        return typed(await rehearsal.text_until(closer), types_of(member, schema))

    def _new_id(self, function: str) -> str:
        """Makes the id of the next call. Some models number their calls through the whole conversation."""
        earlier = self._request.earlier_calls + len(self._transcript.calls_since(0))
        return self._writer.format.new_id(function, earlier + len(self._calls))
