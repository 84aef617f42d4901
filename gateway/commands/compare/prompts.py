"""The prompts of a comparison: built in, or from the user's file."""

from pathlib import Path

from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.core import with_notes
from tokenway.gateway.dialects.shared.conversation import MessagesOrPrompt
from tokenway.gateway.dialects.shared.decoding import decode
from tokenway.gateway.errors import ApiError, ConfigError
from tokenway.gateway.schema import Chat, Message

_BUILT_IN = (
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "A train covers 180 km in 2.5 hours. Work out its mean speed, step by step.",
    "Translate into French: The library closes early on Sundays.",
    'Is this review positive or negative? "The soup was cold and the waiter colder."',
    "Give the name, symbol and atomic number of oxygen as JSON.",
    "Begin a short story about a lighthouse keeper.",
    "请用中文介绍一下长城。",
)


def built_in_prompts() -> list[Message]:
    return [Message("user", text) for text in _BUILT_IN]


def read_prompts(path: Path) -> list[Chat | str | list[int] | Message]:
    """A user's message on each line or, in a .jsonl file, an object with `messages` or `prompt`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8: save it as that") from None
    structured = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    prompts: list[Chat | str | list[int] | Message] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            if line:
                prompts.append(_read_object(line) if structured else Message("user", line))
        except ApiError as error:
            raise ConfigError(f"{path}, line {number}: {error} (each line is one JSON object)") from None
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _read_object(line: str) -> Chat | str | list[int]:
    adjustments = Adjustments()
    given = decode(line.encode(), MessagesOrPrompt, adjustments).model_input(adjustments)
    return with_notes(given, adjustments) if isinstance(given, Chat) else given
