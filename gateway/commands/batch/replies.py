"""What a batch needs of a gateway, and what it reads from a reply."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import Protocol

import msgspec
from msgspec import Raw, Struct

Fingerprints = Mapping[str | None, str]  # by every name of a model. None stands for the only model, as in a request


class Verdict(Enum):
    FINAL = auto()  # an answer, or a refusal that waiting would not change
    BUSY = auto()  # the gateway works, and has no room now
    DOWN = auto()  # it, or every engine, cannot be reached
    DROPPED = auto()  # an engine failed on this line, which may be the line's own doing


class Usage(Struct, frozen=True):
    """The counts of every dialect."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    cache_read_input_tokens: int = 0
    completion_tokens: int = 0
    output_tokens: int = 0

    @property
    def read(self) -> int:
        return self.prompt_tokens + self.input_tokens + self.cache_read_input_tokens

    @property
    def written(self) -> int:
        return self.completion_tokens + self.output_tokens


class _Error(Struct, frozen=True):
    message: str = ""
    code: str | None = None


class _Body(Struct, frozen=True):
    usage: Usage | None = None
    error: _Error | None = None


class Reply(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    status: int = 0
    headers: Mapping[str, str] = {}
    body: Raw | None = None  # None if no reply of a gateway came
    cause: str = ""  # of a failure
    usage: Usage = Usage()

    @property
    def succeeded(self) -> bool:
        return self.status == 200 and self.body is not None

    @property
    def retry_after(self) -> int:
        seconds = self.headers.get("retry-after", "")
        return int(seconds) if seconds.isdecimal() else 0


class Target(Protocol):
    """A gateway, in this process or at a URL."""

    @property
    def slots(self) -> int:
        """How many lines at once keep it full."""

    async def post(self, path: str, body: bytes) -> Reply: ...


class Venue(Protocol):
    """Where a batch runs. Nothing is loaded or reached before it is asked for."""

    async def fingerprints(self) -> Fingerprints:
        """Of the models that the lines can go to. It starts no engine."""

    def open(self) -> AbstractAsyncContextManager[Target]: ...


def with_only_model(by_name: Mapping[str, str]) -> Fingerprints:
    """Adds the fingerprint for a line that names no model, where there can be no doubt."""
    fingerprints: dict[str | None, str] = dict(by_name.items())
    if len(distinct := set(by_name.values())) == 1:
        fingerprints[None] = distinct.pop()
    return fingerprints


def read_reply(status: int, headers: Mapping[str, str], content: bytes) -> Reply:
    """`headers` are looked up in lower case."""
    try:
        body = msgspec.json.decode(content, type=_Body)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a proxy's own page
        verdict = Verdict.DOWN if status in (502, 504) else _verdict(status, headers, None)
        cause = f"status {status}, and not a gateway's reply: {content[:200].decode(errors='replace')!r}"
        return Reply(verdict=verdict, status=status, headers=headers, cause=cause)
    error = body.error or _Error(f"status {status}")
    return Reply(
        verdict=_verdict(status, headers, error.code),
        status=status,
        headers=headers,
        body=Raw(msgspec.json.format(content, indent=-1)),  # on one line, whoever wrote it
        cause=error.message,
        usage=body.usage or Usage(),
    )


def _verdict(status: int, headers: Mapping[str, str], code: str | None) -> Verdict:
    if status not in (408, 429, 503, 504) or headers.get("x-should-retry") == "false":
        return Verdict.FINAL
    if status == 429 or code == "overloaded":
        return Verdict.BUSY
    return Verdict.DROPPED if code == "engine_failed" else Verdict.DOWN
