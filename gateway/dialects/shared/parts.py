"""A message's content while it is read: texts, and attachments between them."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tokenway.gateway.schema import Joint, Message, Part


def join_parts(pieces: Iterable[Sequence[Part]], by: str) -> list[Part]:
    """Joins pieces of content, with `by` between each two."""
    joined: list[Part] = []
    for number, piece in enumerate(pieces):
        if number:
            joined.append(Joint(by))
        joined += piece
    return joined


def plain_text(parts: Sequence[Part]) -> str | None:
    """The parts as one text, or None if there is an attachment among them."""
    texts = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, Joint):
            texts.append(part.text)
        else:
            return None
    return "".join(texts)


def with_parts(message: Message, parts: Sequence[Part]) -> Message:
    """Gives a message its content."""
    text = plain_text(parts)
    return replace(message, parts=parts) if text is None else replace(message, content=text)


def parts_of(message: Message) -> Sequence[Part]:
    return [message.content] if message.content else message.parts
