"""Middleware for the vLLM that the gateway starts, whose own key check leaves routes such as /invocations open.

It runs in vLLM's interpreter, which may not have tokenway. So it has a folder to itself, for PYTHONPATH.
"""

import os
from collections.abc import Awaitable, Callable
from secrets import compare_digest
from typing import Any

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]


class KeyCheck:
    """Answers 401 to every request without the key, except for /health."""

    def __init__(self, app: Callable[[Message, object, Send], Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Message, receive: object, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})
