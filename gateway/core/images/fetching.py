"""Fetches images, from the hosts that the operator has listed and no others."""

from collections.abc import Collection
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from tokenway.gateway.core.images.decoding import BadImageError

FETCH_SECONDS = 10
_AS_WRITTEN = "%/:?@!$&'()*+,;=[]|"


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


async def fetch(url: str, hosts: Collection[str], most_bytes: int) -> bytes:
    """It stops reading soon after `most_bytes`."""

    async def guard(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        if not is_listed(request.url, hosts):
            raise BadImageError("the image's URL redirects to a host that is not listed")
        return await send(request)

    data, timeout = bytearray(), aiohttp.ClientTimeout(FETCH_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, middlewares=[guard], requote_redirect_url=False) as http,
            http.get(_as_written(url), raise_for_status=True) as reply,
        ):
            while len(data) <= most_bytes and (piece := await reply.content.read(2**16)):
                data += piece
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else type(error).__name__
        raise BadImageError(f"the image cannot be fetched ({cause})") from None
    return bytes(data)


def _as_written(url: str) -> URL:
    """A signature covers the path and the query to the letter, so only what cannot be sent at all is quoted."""
    parsed, parts = URL(url), urlsplit(url)
    path, query = quote(parts.path, safe=_AS_WRITTEN), quote(parts.query, safe=_AS_WRITTEN)
    return URL.build(scheme=parsed.scheme, authority=parsed.raw_authority, path=path, query_string=query, encoded=True)
