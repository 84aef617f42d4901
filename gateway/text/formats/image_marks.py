"""An image's place in a message's text, while the message is fitted to a template and rendered.

A template makes text of text, and a mark survives every joining and moving of turns. No mark leaves this package.
"""

import re
import secrets

from msgspec.structs import replace

from tokenway.backends import Image
from tokenway.gateway.schema import Chat, Message

_MARK = f"{secrets.randbits(128):039d}"  # no client can guess it
IMAGE_MARK = re.compile(_MARK + r"(\d+)_")


def image_mark(number: int) -> str:
    return f"{_MARK}{number}_"


def has_image(text: str) -> bool:
    return _MARK in text


def with_marks(chat: Chat) -> tuple[Chat, list[Image]]:
    """Writes each message's parts as one text. The number in an image's mark is its index in the list."""
    images: list[Image] = []
    if chat.is_all_text:
        return chat, images

    def marked(message: Message) -> Message:
        texts = []
        for part in message.parts:
            if isinstance(part, Image):
                texts.append(image_mark(len(images)))
                images.append(part)
            else:
                assert isinstance(part, str), "attachments are resolved before a chat is rendered"
                texts.append(part)
        return replace(message, content="".join(texts), parts=())

    messages = [marked(message) if message.parts else message for message in chat.messages]
    return replace(chat, messages=messages), images
