"""Errors as HTTP has them, and in OpenAI's shape."""

from collections.abc import Mapping
from math import ceil

from msgspec import Struct

from tokenway.gateway.errors import (
    ApiError,
    BadAnswerError,
    ContextLengthError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)

_STATUSES = {NotFoundError: 404, RateLimitError: 429, BadAnswerError: 502, UnavailableError: 503}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(ApiError):
    def __init__(
        self,
        message: str,
        status: int,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        headers: Mapping[str, str] | None = None,
        overflow: ContextLengthError | None = None,
    ) -> None:
        super().__init__(message, param=param, code=code)
        self.status = status
        self.overflow = overflow
        self.headers = dict(headers or {})
        if retry_after is not None:
            self.headers["retry-after"] = str(max(1, ceil(retry_after)))


def as_http(error: ApiError) -> HttpError:
    if isinstance(error, HttpError):
        return error
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)
    headers = {} if error.retryable else {"x-should-retry": "false"}  # OpenAI's and Anthropic's clients obey it
    return HttpError(
        str(error),
        status,
        param=error.param,
        code=error.code,
        retry_after=error.retry_after,
        headers=headers,
        overflow=error if isinstance(error, ContextLengthError) else None,
    )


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
