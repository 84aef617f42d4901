"""The floor: a bare Starlette relay that parses nothing. `python -m benchmarks.floor PORT UPSTREAM`."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


def create_app(upstream: str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(upstream, connector=connector, timeout=timeout) as app.state.session:
            yield

    return Starlette(routes=[Route("/v1/chat/completions", relay, methods=["POST"])], lifespan=lifespan)


async def relay(request: Request) -> Response:
    session: aiohttp.ClientSession = request.app.state.session
    headers = {"content-type": "application/json"}
    reply = await session.post("/v1/chat/completions", data=await request.body(), headers=headers)
    if reply.content_type == "text/event-stream":
        return StreamingResponse(_pieces(reply), media_type=reply.content_type)
    return Response(await reply.read(), reply.status, media_type=reply.content_type)


async def _pieces(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async with reply:
        async for data in reply.content.iter_any():
            yield data


if __name__ == "__main__":
    app, port = create_app(sys.argv[2]), int(sys.argv[1])
    uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False, backlog=4096, timeout_keep_alive=650)
