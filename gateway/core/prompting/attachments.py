"""Makes each attachment of a chat an image that the model is shown, or a note that says what was left out."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tokenway.backends import Image
from tokenway.gateway.adjustments import Adjustments
from tokenway.gateway.core.context import Context
from tokenway.gateway.errors import bad_field
from tokenway.gateway.schema import Attachment, Chat, Joint, Message, Part

_NOUNS = {  # by a word in the attachment's type
    "image": "image",
    "screenshot": "image",
    "audio": "audio",
    "video": "video",
    "file": "file",
    "document": "file",
}


class _Picture(Struct):
    """The place of an image, for a model that sees."""

    source: Attachment
    image: Image | None = None  # None if it is left out


async def resolve_attachments(chat: Chat, context: Context) -> Chat:
    """Gives the chat with only texts and images in it. Raises for an essential attachment that cannot be shown."""
    caller = context.caller
    if chat.is_all_text:
        return chat
    if not context.model.max_images:
        return await caller.compute(with_notes, chat, context.adjustments)

    stand_ins = await caller.compute(_notes_and_pictures, chat, context.adjustments)
    if pictures := [each for each in stand_ins if isinstance(each, _Picture)]:
        from tokenway.gateway.core.prompting.images.loading import load_images

        images = await load_images([picture.source for picture in pictures], context)
        for picture, image in zip(pictures, images, strict=True):
            picture.image = image
    return await caller.compute(_with_stand_ins, chat, stand_ins)


def with_notes(chat: Chat, adjustments: Adjustments) -> Chat:
    """As `resolve_attachments`, for a model that reads only text."""
    notes = [_note(attachment, adjustments, sees=False) for attachment in _attachments(chat)]
    return _with_stand_ins(chat, notes)


def _attachments(chat: Chat) -> list[Attachment]:
    return [part for message in chat.messages for part in message.parts if isinstance(part, Attachment)]


def _notes_and_pictures(chat: Chat, adjustments: Adjustments) -> list[str | _Picture]:
    """What stands in for each attachment, for a model that sees."""
    stand_ins: list[str | _Picture] = []
    for attachment in _attachments(chat):
        if attachment.url is None:
            stand_ins.append(_note(attachment, adjustments, sees=True))
            continue
        if attachment.detail == "low":
            adjustments.add(f"{attachment.param}.detail", "media", "the model sees every image at its own resolution")
        stand_ins.append(_Picture(attachment))
    return stand_ins


def _note(attachment: Attachment, adjustments: Adjustments, *, sees: bool) -> str:
    """What the model reads in place of an attachment. An essential one is refused instead.

    The note depends on nothing but the type, so that each turn's prompt is a prefix of the next one's.
    """
    takes = "text and images given as data, with no audio or files" if sees else "text only, no images, audio or files"
    cause = f"{attachment.type!r:.60} is not supported: {takes}"
    if attachment.essential:
        raise bad_field(attachment.param, cause, code="unsupported")
    adjustments.add(attachment.param, "media", cause)
    noun = next((noun for word, noun in _NOUNS.items() if word in attachment.type), "content")
    return f"[{noun} omitted]" if sees else f"[{noun} omitted: this model reads only text]"


def _with_stand_ins(chat: Chat, stand_ins: Sequence[str | _Picture]) -> Chat:
    """Replaces the chat's attachments by these, in order."""
    unused = iter(stand_ins)
    messages = [_resolved(message, unused) if message.parts else message for message in chat.messages]
    return replace(chat, messages=messages)


def _resolved(message: Message, stand_ins: Iterator[str | _Picture]) -> Message:
    pieces = [next(stand_ins) if isinstance(part, Attachment) else part for part in message.parts]
    parts: list[Part] = []
    for position, piece in enumerate(pieces):
        if isinstance(piece, _Picture):
            parts.append(piece.image or "[image omitted]")
        elif isinstance(piece, Joint):
            neighbours = pieces[position - 1], pieces[position + 1]
            if not any(isinstance(neighbour, _Picture) for neighbour in neighbours):
                parts.append(piece.text)
        else:
            parts.append(piece)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return replace(message, content="".join(texts), parts=())
    return replace(message, parts=parts)
