"""What a chat template writes for an image."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import Struct

from tokenway.gateway.schema import Message
from tokenway.gateway.text.formats.image_marks import image_mark
from tokenway.gateway.text.formats.probing import QUESTION, USER, rendering
from tokenway.gateway.text.formats.rendering import Renderer


class ImagePlaceholder(Struct, frozen=True):
    """It begins and ends with a control token, so no user can type it."""

    text: str
    ids: list[int]

    def spans(self, prompt: list[int]) -> Iterator[tuple[int, int]]:
        for start in (i for i, token in enumerate(prompt) if token == self.ids[0]):
            if prompt[start : start + len(self.ids)] == self.ids:
                yield start, start + len(self.ids)


def find_image_placeholder(renderer: Renderer) -> ImagePlaceholder | None:
    """The control tokens that a message gains with an image, and any text between them."""
    tokenizer, seeing = renderer.tokenizer, Message("user", image_mark(0) + QUESTION)
    plain, pieces = ([*tokenizer.controls.split(rendering(renderer, [it]))] for it in (USER, seeing))
    places = [i for i, piece in enumerate(pieces) if isinstance(piece, int)]
    before, after = _controls(plain), _controls(pieces)
    start, added = len(commonprefix([before, after])), len(after) - len(before)
    if not before or added <= 0 or after[start + added :] != before[start:]:
        return None
    parts = pieces[places[start] : places[start + added - 1] + 1]
    text = "".join(tokenizer.controls.text_of[part] if isinstance(part, int) else part for part in parts)
    return None if QUESTION in text else ImagePlaceholder(text, tokenizer.encode(text))


def _controls(pieces: Sequence[str | int]) -> list[int]:
    return [piece for piece in pieces if isinstance(piece, int)]
