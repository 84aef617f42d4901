"""JSON bodies to structs, with errors that name the field."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from tokenway.gateway.errors import InvalidRequestError, bad_field
from tokenway.gateway.limits import MAX_NESTING

T = TypeVar("T")
_LOCATED = re.compile(r"(?P<cause>.*) - at (?:`key` in )?`\$\.(?P<path>.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


def decode(raw: bytes, body_type: type[T]) -> T:
    try:
        return msgspec.json.decode(raw.removeprefix(BOM_UTF8), type=body_type)
    except msgspec.ValidationError as error:
        if located := _LOCATED.fullmatch(str(error)):
            raise bad_field(located["path"].removesuffix("[...]"), f"{located['cause']:.300}") from None
        if missing := _MISSING.fullmatch(str(error)):
            raise bad_field(missing[1], "this field is required") from None
        raise InvalidRequestError(f"the body must be a JSON object: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(f"the body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise InvalidRequestError(f"the body nests more than {MAX_NESTING} levels deep") from None


def shallow(value: T, param: str) -> T:
    """Free-form JSON, once it is known to be safe to walk."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise bad_field(param, f"nests more than {MAX_NESTING} levels deep")


def call_arguments(text: str, param: str) -> str:
    """Templates take a call's arguments as an object, so the text must be one."""
    text = text.strip() or "{}"
    try:
        shallow(msgspec.json.decode(text, type=dict[str, Any]), param)
    except (msgspec.DecodeError, RecursionError) as error:
        raise bad_field(param, f"must be a JSON object, as text: {error}") from None
    return text


def not_text(param: str, kind: str) -> InvalidRequestError:
    return bad_field(param, f"{kind!r:.60} is not supported: text only, no images, audio or files", code="unsupported")


def raw_prompts(value: str | list[str | int | list[int]], param: str, most: int) -> Sequence[str | Sequence[int]]:
    """A string, strings, ids or lists of ids, always as a batch."""
    if isinstance(value, str):
        return [value]
    kinds = set(map(type, value))
    if len(kinds) != 1:
        raise bad_field(param, "must be a string, or a non-empty list of strings, of token ids or of lists of ids")
    batch: Any = [value] if kinds == {int} else value
    if len(batch) > most:
        raise bad_field(param, f"{len(batch)} in one batch, and the most is {most}")
    return list(batch)


class Refusing(Struct, kw_only=True):
    """A body with fields that other servers know and this one cannot honour. Only a value that does nothing passes."""

    REFUSED: ClassVar[Mapping[str, tuple[object, str]]] = {}  # field: (the harmless value, what to do instead)

    def refuse_unsupported(self) -> None:
        for field, (harmless, remedy) in self.REFUSED.items():
            value = getattr(self, field)
            if value is not None and value != harmless:
                raise bad_field(field, f"is not supported: {remedy}", code="unsupported")
