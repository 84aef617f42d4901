"""The calls to /completion that one request makes. Every one goes through here, so that salts are kept apart."""

import asyncio
from collections.abc import Sequence
from typing import Any

from tokenway.backends.interface import TokenRequest
from tokenway.backends.remote.llama_server import wire
from tokenway.backends.remote.llama_server.events import EventStream
from tokenway.backends.remote.llama_server.privacy import WORTH_CACHING, with_images
from tokenway.backends.remote.llama_server.server import Server

COMPLETION = "/completion"


class Completions:
    """One request's use of the server. It adds the prompt to each body, and credits what is read to the salt."""

    def __init__(self, server: Server, request: TokenRequest) -> None:
        self.server = server
        self.request = request
        self.own_length_at_start = 0  # how many of the request's ids its salt had sent before
        if request.cache_salt:
            self.own_length_at_start = server.own_prefixes.length([*request.prompt, *request.generated], request)
        self._has_called = False

    async def whole(self, ids: Sequence[int], body: dict[str, Any]) -> wire.Event:
        """A whole reply that goes on from `ids`."""
        body = body | await self._prompt_fields(ids)
        reply = await self.server.engine.call(COMPLETION, body, wire.Event, self.request.headers)
        await self.account_for(ids, reply)
        return reply

    async def stream(self, ids: Sequence[int], body: dict[str, Any]) -> EventStream:
        """A stream that goes on from `ids`. The caller closes it, and gives its first event to `account_for`."""
        body = body | await self._prompt_fields(ids) | {"stream": True}
        return EventStream(await self.server.engine.open(COMPLETION, body, self.request.headers))

    async def account_for(self, ids: Sequence[int], first: wire.Event) -> None:
        """Credits the salt with `ids`, which the server has read, and hides the time that other salts saved it."""
        if not self.request.cache_salt:
            return
        own_length = self.server.own_prefixes.length(ids, self.request)
        growth = first.tokens_evaluated - len(ids)
        await self.server.own_prefixes.even_out(first.timings, with_images(own_length, self.request, growth))
        self.remember(ids)

    def remember(self, ids: Sequence[int]) -> None:
        """Credits the salt with `ids`."""
        if self.request.cache_salt:
            self.server.own_prefixes.remember(ids, self.request)

    async def _prompt_fields(self, ids: Sequence[int]) -> dict[str, Any]:
        prompt: wire.Prompt = ids
        if self.request.images:
            # The server draws a new marker at each start, and may start again between two probes.
            props = await self.server.engine.call("/props", None, wire.Props)
            prompt = await asyncio.to_thread(self.server.speller.prompt, ids, self.request.images, props.media_marker)
        uses_cache = self._may_use_cache(ids)
        self._has_called = True
        return {"prompt": prompt, "cache_prompt": uses_cache}

    def _may_use_cache(self, ids: Sequence[int]) -> bool:
        if not self.request.cache_salt:
            return True
        if self._has_called:  # which has added to what the salt has sent
            own_length = self.server.own_prefixes.length(ids, self.request)
        else:
            own_length = self.own_length_at_start
        return own_length >= WORTH_CACHING * len(ids)
