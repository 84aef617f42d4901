"""Tells whose fault a remote engine's error is."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from tokenway.backends.interface import EngineError, OverloadedError, RequestError

Body = Mapping[str, Any]


class ErrorFormat(Struct, frozen=True, kw_only=True):
    """How one kind of engine words its refusals."""

    overflow_phrases: Mapping[int, tuple[str, ...]]  # by status: what it says of an input that is too long
    has_constraint: Callable[[Body], object]
    has_images: Callable[[Body], object]
    params: Mapping[str, str]  # the body's keys that it may blame, and the client's name for each
    image_phrases: tuple[str, ...]  # what it says of an image that it cannot use, under any status
    blame: str  # how it blames a key, less any spaces, with {} for the key
    busy_phrases: tuple[str, ...] = ()  # what a 503 says when its queue is full
    failed_grammar_phrases: tuple[str, ...] = ()  # what a 500 says when a grammar fails one request and no other

    def classify(self, status: int, report: str, body: Body) -> Exception:
        """The engine's own words may quote a prompt or a path, so a client's error has them only as its cause."""
        cause = EngineError(f"the engine answered {status}: {' '.join(report[:400].split())}")
        blames_param = any(self.blame.format(key) in report.replace(" ", "") for key in self.params)
        is_constrained = self.has_constraint(body)
        has_images = self.has_images(body)
        if status == 503 and any(phrase in report for phrase in self.busy_phrases):
            return OverloadedError(str(cause))
        if status == 413 or any(phrase in report for phrase in self.overflow_phrases.get(status, ())):
            error = overflow()
        elif has_images and any(phrase in report for phrase in self.image_phrases):
            error = unusable_image()
        elif status == 500 and is_constrained and any(phrase in report for phrase in self.failed_grammar_phrases):
            error = unenforceable("this constraint")
        elif status not in (400, 422):
            return cause
        elif is_constrained and not blames_param:
            error = unenforceable("this constraint")
        elif param := next((name for key, name in self.params.items() if key in report[:200]), None):
            error = RequestError(f"{param}: the engine does not accept this value", param=param)
        else:
            error = unusable_image() if has_images else RequestError("the engine refused the request as invalid")
        error.__cause__ = cause
        return error


def overflow() -> RequestError:
    return RequestError("the input is longer than the engine accepts", code="context_length_exceeded")


def unusable_image() -> RequestError:
    return RequestError("images: the engine cannot use one of these images", param="images")


def unsupported(param: str, cause: str) -> RequestError:
    return RequestError(f"{param}: {cause}", param=param, code="unsupported_setting")


def unenforceable(what: str) -> RequestError:
    return RequestError(f"this model's engine cannot enforce {what}", code="unsupported_constraint")
