"""With optional tools and a constraint, the answer is either calls or content that fits."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from msgspec.structs import replace

from tokenway.backends import Step, TokenRequest
from tokenway.gateway.core.thinking import Generate
from tokenway.gateway.text.formats.tool_calls import CallParser
from tokenway.gateway.text.reader import AnswerReader

MAX_PREAMBLE = 200  # characters that a model may say ahead of a call


class CallOrAnswer:
    """One grammar for both would bar the model's own way of opening a call, so it would hardly ever make one.

    Instead it starts freely, out of the client's sight. A call stands, and anything else starts over under the
    constraint.
    """

    def __init__(self, generate: Generate, bytes_of: Mapping[int, bytes], parser: CallParser) -> None:
        self.calls = False
        self._generate = generate
        self._bytes_of = bytes_of
        self._parser = parser

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        if request.constraint:
            async with aclosing(self._free_calls(replace(request, constraint=None))) as steps:
                async for step in steps:
                    yield step
        if not self.calls:
            async with aclosing(self._generate(request)) as steps:
                async for step in steps:
                    yield step

    async def _free_calls(self, request: TokenRequest) -> AsyncGenerator[Step, None]:
        """The whole free answer if it turns out to call, and otherwise nothing."""
        reader = AnswerReader(0, self._bytes_of, request.stop_ids, calls=self._parser)
        held: list[Step] = []
        said = ""
        async with aclosing(self._generate(request)) as steps:
            async for step in steps:
                held.append(step)
                for token_id in () if self.calls else step.ids:
                    delta = reader.read(Step([token_id]))
                    said += delta.content
                    if len(said) > MAX_PREAMBLE:
                        return
                    if delta.calls:
                        self.calls = True
                        break
                # A call that is cut short must not become an answer made up without it.
                if step.finish == "length" and not self.calls:
                    self.calls = bool(reader.read(Step(finish="length")).content.strip())
                if self.calls:
                    for sure in held:
                        yield sure
                    held.clear()
