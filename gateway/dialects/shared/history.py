"""What a conversation may hold that a model cannot be shown as it is."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tokenway.gateway.adjustments import adjust
from tokenway.gateway.dialects.shared.decoding import mend_surrogates, shallow
from tokenway.gateway.errors import bad_field

_decode_object = msgspec.json.Decoder(dict[str, Any] | None).decode
_MEDIA = {
    "image": "image",
    "screenshot": "image",
    "audio": "audio",
    "video": "video",
    "file": "file",
    "document": "file",
}


def newest_user_turn(roles: Sequence[str | None]) -> int | None:
    """The position of the message that the user has just written, if that is what the model is to answer.

    One that comes straight after a tool's result is the agent's own: chat has no other place for a tool's image.
    """
    spoken = (i for i in reversed(range(len(roles))) if roles[i] not in ("system", "developer"))
    last, before = next(spoken, None), next(spoken, None)
    if last is None or roles[last] != "user" or (before is not None and roles[before] in ("tool", "function")):
        return None
    return last


def media_note(part_type: str, param: str, *, essential: bool = False, sees: bool = False) -> str:
    """What the model reads in place of a part that is not text. An `essential` part is refused instead.

    The note depends on nothing but the type, so that each turn's prompt is a prefix of the next one's.
    """
    takes = "text and images given as data, with no audio or files" if sees else "text only, no images, audio or files"
    cause = f"{part_type!r:.60} is not supported: {takes}"
    if essential:
        raise bad_field(param, cause, code="unsupported")
    adjust(param, "media", cause)
    noun = next((noun for word, noun in _MEDIA.items() if word in part_type), "content")
    return f"[{noun} omitted]" if sees else f"[{noun} omitted: this model reads only text]"


def leave_out(item_type: str, param: str) -> None:
    """For another server's own work in a conversation, such as a web search or sealed reasoning."""
    adjust(param, "history", f"{item_type!r:.60} cannot be shown to the model")


def call_arguments(given: Any, param: str) -> str:
    """A JSON object as text, which is what templates need. Arguments that are no object become an empty one."""
    if isinstance(given, dict):
        return json.dumps(shallow(given, param), ensure_ascii=False)  # spaced, as models write it
    text = (given.strip() or "null") if isinstance(given, str) else json.dumps(shallow(given, param))
    try:
        return "{}" if shallow(_decode_object(text), param) is None else text
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"must be a JSON object, as text: {error}"
    with suppress(msgspec.DecodeError, RecursionError):
        if mended := mend_surrogates(text.encode()):
            arguments = _decode_object(mended)
            adjust(param, "unicode", "holds half of a surrogate pair")
            return call_arguments(arguments, param)
    adjust(param, "arguments", cause)
    return "{}"
