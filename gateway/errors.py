"""The two ways to say no: to a client, and to the operator."""

from collections.abc import Mapping


class ApiError(Exception):
    """A refusal that the client reads. It names the field and the cause, and never an engine's address."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        retryable: bool = True,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.retry_after = retry_after  # seconds
        self.retryable = retryable  # false tells clients that retry by themselves not to


class InvalidRequestError(ApiError, ValueError):
    """The request is malformed, or asks for what cannot be done."""


class ContextLengthError(InvalidRequestError):
    """The request does not fit the model's context. Some dialects repeat the two numbers in words of their own."""

    def __init__(self, message: str, param: str, *, limit: int, needed: int) -> None:
        super().__init__(message, param=param, code="context_length_exceeded")
        self.limit = limit
        self.needed = needed


class UnauthorizedError(ApiError):
    """The caller has shown no key, or one that is not in force."""


class ForbiddenError(ApiError):
    """The caller may not do this."""


class NotFoundError(ApiError, LookupError):
    """The request names something that does not exist."""


class ConflictError(ApiError):
    """The request is at odds with something that exists."""


class RateLimitError(ApiError, RuntimeError):
    """The caller has had more than its share."""


class UnavailableError(ApiError, RuntimeError):
    """No engine can serve the request now."""


class BadAnswerError(ApiError, RuntimeError):
    """The model's answer breaks the request's constraint, although an engine was to enforce it."""


class UnenforceableError(BadAnswerError):
    """The model's answer breaks a part of the constraint that no engine here can enforce, so none is at fault."""


class ConfigError(Exception):
    """The operator asked for something that cannot be. The message is one line with the remedy."""


def bad_field(param: str, cause: str, *, code: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(f"{param}: {cause}", param=param, code=code)


class renaming:
    """A block in which an error's field gets the client's name for it, which `names` has by the gateway's own."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ApiError) and error.param and error.param in self._names:
            name = self._names[error.param]
            error.args = (str(error).replace(f"{error.param}:", f"{name}:", 1),)
            error.param = name
