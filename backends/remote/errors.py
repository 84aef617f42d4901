"""Tells whose fault a remote engine's error is."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from tokenway.backends.causes import Cause
from tokenway.backends.interface import EngineError, OverloadedError, RequestError

Body = Mapping[str, Any]

KEY_STATUSES = (401, 403)


class ReplyError(EngineError):
    """An error that the engine sent. `report` is the start of its own words."""

    status: int

    def __init__(self, status: int, report: str) -> None:
        self.report = " ".join(report[:400].split())
        cause = cause_of_status(status)
        if status == 404 and re.search(r"\bmodel\b", self.report):
            cause = Cause.UNKNOWN_MODEL
        super().__init__(f"the engine answered {status}: {self.report}", cause=cause, status=status)


class RefusalError(RequestError):
    """A request's fault that the engine found. Its words may quote a prompt or a path, so only `reply` has them."""

    def __init__(self, fault: RequestError, reply: ReplyError) -> None:
        super().__init__(str(fault), param=fault.param, code=fault.code)
        self.reply = reply
        self.__cause__ = reply


class ErrorFormat(Struct, frozen=True, kw_only=True):
    """How one kind of engine words its refusals."""

    overflow_phrases: Mapping[int, tuple[str, ...]]  # by status: what it says of an input that is too long
    has_constraint: Callable[[Body], object]
    has_images: Callable[[Body], object]
    params: Mapping[str, str]  # the body's keys that it may blame, and the client's name for each
    image_phrases: tuple[str, ...]  # what it says of an image that it cannot use, under any status
    blame: str  # how it blames a key, less any spaces, with {} for the key
    busy_phrases: tuple[str, ...] = ()  # what a 503 says when its queue is full
    full_cache_phrases: tuple[str, ...] = ()  # what a 500 says when the running requests together outgrow the cache
    failed_grammar_phrases: tuple[str, ...] = ()  # what a 500 says when a grammar fails one request and no other

    def classify(self, status: int, report: str, body: Body) -> EngineError | RefusalError:
        """The error to raise when the engine has answered `body` with `status` and the words in `report`."""
        reply = ReplyError(status, report)
        if status == 503 and _mentions(report, self.busy_phrases):
            return OverloadedError(str(reply), status=status)
        if status == 500 and _mentions(report, self.full_cache_phrases):
            return OverloadedError(str(reply), cause=Cause.CACHE_FULL, status=status)
        fault = self._fault_of_request(status, report, body)
        return reply if fault is None else RefusalError(fault, reply)

    def _fault_of_request(self, status: int, report: str, body: Body) -> RequestError | None:
        """What is wrong with the request, in words for the client. None if the engine is at fault."""
        is_constrained = self.has_constraint(body)
        has_images = self.has_images(body)
        if status == 413 or _mentions(report, self.overflow_phrases.get(status, ())):
            return overflow()
        if has_images and _mentions(report, self.image_phrases):
            return unusable_image()
        if status == 500 and is_constrained and _mentions(report, self.failed_grammar_phrases):
            return unenforceable("this constraint")
        if status not in (400, 422):
            return None

        blames_param = _mentions(report.replace(" ", ""), map(self.blame.format, self.params))
        if is_constrained and not blames_param:
            return unenforceable("this constraint")
        for key, param in self.params.items():
            if key in report[:200]:
                return RequestError(f"{param}: the engine does not accept this value", param=param)
        if has_images:
            return unusable_image()
        return RequestError("the engine refused the request as invalid")


def _mentions(report: str, phrases: Iterable[str]) -> bool:
    return any(phrase in report for phrase in phrases)


def cause_of_status(status: int) -> Cause:
    if status in KEY_STATUSES:
        return Cause.KEY_REFUSED
    if status == 404:
        return Cause.WRONG_ENGINE
    return Cause.ERROR_STATUS


def malformed_event(error: ValueError) -> EngineError:
    return EngineError(f"the engine sent a malformed event: {error}", cause=Cause.WRONG_ENGINE)


def overflow() -> RequestError:
    return RequestError("the input is longer than the engine accepts", code="context_length_exceeded")


def unusable_image() -> RequestError:
    return RequestError("images: the engine cannot use one of these images", param="images")


def unsupported(param: str, reason: str) -> RequestError:
    return RequestError(f"{param}: {reason}", param=param, code="unsupported_setting")


def unenforceable(what: str) -> RequestError:
    return RequestError(f"this model's engine cannot enforce {what}", code="unsupported_constraint")
