"""Images in their conversation and in its prompt."""

from collections.abc import Sequence

from msgspec.structs import replace

from tokenway.backends import Image
from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.errors import bad_field
from tokenway.gateway.image_marks import IMAGE_MARK, has_image
from tokenway.gateway.schema import Chat, Images, Prompt


def with_notes(chat: Chat, images: Images) -> Chat:
    """A note stands for each image that is left out."""

    def noted(text: str) -> str:
        return IMAGE_MARK.sub(lambda mark: mark[0] if int(mark[1]) in images else "[image omitted]", text)

    return replace(chat, messages=[replace(it, content=noted(it.content)) for it in chat.messages])


def place_images(prompt: Prompt, chat: Chat, images: Sequence[Image], model: ServedModel) -> Prompt:
    """`images` are in the order of the prompt."""
    assert model.format.image
    spans = list(model.format.image.spans(list(prompt.ids)))
    if len(spans) != len(images):
        raise bad_field("messages", f"the prompt has {len(spans)} places for its {len(images)} images")
    placed = [replace(image, start=start, end=end) for image, (start, end) in zip(images, spans, strict=True)]
    opens_with_one = any(has_image(it.content) for it in [it for it in chat.messages if it.role == "user"][:1])
    return replace(prompt, images=placed, first_image=images[0].digest if opens_with_one else b"")
