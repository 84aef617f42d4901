"""The replies to requests that are refused before any route has seen them."""

from http import HTTPStatus

from tokenway.gateway.dialects.shared.errors import openai_error
from tokenway.gateway.dialects.shared.writer import encode
from tokenway.gateway.http_errors import HttpError


def last_reply(error: HttpError) -> bytes:
    """Writes a whole HTTP reply that tells of the error, and says that the connection will close."""
    body = encode(openai_error(error))
    headers = {"content-type": "application/json", "content-length": len(body), "connection": "close", **error.headers}
    head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{head}\r\n".encode() + body
