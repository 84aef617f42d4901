"""Fetches images, from the hosts that the operator has listed and no others."""

from collections.abc import Collection

import aiohttp
from yarl import URL

from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import ImageSource

FETCH_SECONDS = 10


def is_listed(url: str | URL, hosts: Collection[str]) -> bool:
    """An entry is a host, for the usual ports of HTTP and HTTPS, or a host and a port."""
    try:
        parsed = URL(url)  # the parser that the client itself uses, so that both mean the same host
        return parsed.scheme in ("http", "https") and any(
            place in (parsed.host_port_subcomponent, f"{parsed.host_subcomponent}:{parsed.port}")
            for place in map(str.lower, hosts)
        )
    except ValueError:
        return False


async def fetch(source: ImageSource, hosts: Collection[str], most_bytes: int) -> bytes:
    """It stops reading soon after `most_bytes`."""

    async def guard(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        if not is_listed(request.url, hosts):
            raise bad_field(
                source.param, "the image's URL redirects to a host that is not listed", code="invalid_image"
            )
        return await send(request)

    data, timeout = bytearray(), aiohttp.ClientTimeout(FETCH_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, middlewares=[guard], raise_for_status=True) as http,
            http.get(source.url) as reply,
        ):
            while len(data) <= most_bytes and (piece := await reply.content.read(2**16)):
                data += piece
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
        raise bad_field(source.param, f"the image cannot be fetched ({cause})", code="invalid_image") from None
    return bytes(data)
