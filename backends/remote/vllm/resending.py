"""Works around vLLM's cache of images.

Its front end takes an image for cached even if it refused the request, so that its engine never got the image. The
next request with that image fails, which puts the cache right.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenway.backends.interface import TokenRequest
from tokenway.backends.remote.errors import RefusalError, ReplyError
from tokenway.backends.remote.vllm.wire import REQUEST_FAILED

T = TypeVar("T")

RESENDS = 2


async def resending_images(request: TokenRequest, send: Callable[[], Awaitable[T]]) -> T:
    """Calls `send`, and again if the request has images and vLLM's engine gives up on it."""
    resends = RESENDS if request.images else 0
    for _ in range(resends):
        try:
            return await send()
        except (ReplyError, RefusalError) as error:
            reply = error.reply if isinstance(error, RefusalError) else error
            if REQUEST_FAILED not in reply.report:
                raise
    return await send()
