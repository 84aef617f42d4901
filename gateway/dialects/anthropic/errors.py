"""Errors in Anthropic's shape."""

from msgspec import Struct

from tokenway.gateway.http_errors import HttpError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicErrorDetail(Struct):
    type: str
    message: str
    param: str | None  # this and `code` are as on the other routes
    code: str | None


class AnthropicErrorReply(Struct, tag="error"):
    error: AnthropicErrorDetail


def anthropic_error(error: HttpError) -> AnthropicErrorReply:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return AnthropicErrorReply(AnthropicErrorDetail(kind, _message(error), error.param, error.code))


def _message(error: HttpError) -> str:
    """Claude Code knows by Anthropic's words for an overflow to compact, and by the numbers how much to drop."""
    if error.overflow:
        return f"prompt is too long: {error.overflow.needed} tokens > {error.overflow.limit} maximum"
    return f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
