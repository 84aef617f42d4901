"""The two ways to say no: to a client, and to the operator."""

from collections.abc import Mapping
from math import ceil


class ApiError(Exception):
    """A refusal that the client reads. It names the field and the cause, and never an engine's address."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = dict(headers or {})
        if retry_after is not None:
            self.headers["retry-after"] = str(max(1, ceil(retry_after)))

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The gateway names fields as the chat API does, and another dialect may have its own name for one."""
        if name := names.get(self.param or ""):
            self.args, self.param = (str(self).replace(f"{self.param}:", f"{name}:", 1),), name
        return self


def bad_field(param: str, cause: str, *, code: str | None = None) -> ApiError:
    return ApiError(f"{param}: {cause}", param=param, code=code)


class ConfigError(Exception):
    """The operator asked for something that cannot be. The message is one line with the remedy."""
