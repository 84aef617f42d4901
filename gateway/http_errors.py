"""Errors as HTTP has them: with a status, and with headers that tell a client what to do next."""

from collections.abc import Mapping
from math import ceil

from tokenway.gateway.errors import (
    ApiError,
    BadAnswerError,
    ConflictError,
    ContextLengthError,
    ForbiddenError,
    NotFoundError,
    RateLimitError,
    UnauthorizedError,
    UnavailableError,
    UnenforceableError,
)

# The first that fits counts, and any other error is a 400.
_STATUSES = {
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    UnenforceableError: 422,
    RateLimitError: 429,
    BadAnswerError: 502,
    UnavailableError: 503,
}


class HttpError(ApiError):
    """An error that is ready to be sent, in any dialect's shape."""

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
    headers = {}
    if not error.retryable:
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey it
    if isinstance(error, UnauthorizedError):
        headers["www-authenticate"] = "Bearer"
    return HttpError(
        str(error),
        status,
        param=error.param,
        code=error.code,
        retry_after=error.retry_after,
        headers=headers,
        overflow=error if isinstance(error, ContextLengthError) else None,
    )
