"""Errors in OpenAI's shape."""

from msgspec import Struct

from tokenway.gateway.http_errors import HttpError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: ErrorDetail


def openai_error(error: HttpError) -> ErrorReply:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return ErrorReply(ErrorDetail(str(error), kind, error.param, error.code))
