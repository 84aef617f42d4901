"""What the engine asks of a model that sees: to say which tokens and blocks of pixels stand for an image."""

import asyncio
import io
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tokenway.backends.interface import EngineError, Image

if TYPE_CHECKING:
    import PIL.Image

REMEMBERED_TOKENS = 4096  # their pixels take up to 50 kB a token


class ImageBlock:
    """A run of the prompt that the model makes from pixels. It is read in one step, and cached whole or not at all."""

    length: int
    positions: int  # how far it moves the position: less than `length` where rows and columns are counted apart
    ids: Sequence[int] = ()  # the tokens that stand for it, if the model has any


Expansion = Sequence[int | ImageBlock]


def count_tokens(expansion: Expansion) -> int:
    return sum(part.length if isinstance(part, ImageBlock) else 1 for part in expansion)


class Vision(ABC):
    """Preprocesses on a thread of its own, so that neither the event loop nor the running batch waits for it."""

    predicts_from_blocks = True  # whether a block's last position gives logits

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tokenway-images")
        self._recent: OrderedDict[tuple[bytes, tuple[int, ...]], Expansion] = OrderedDict()

    @abstractmethod
    def preprocess(self, picture: "PIL.Image.Image", placeholder: Sequence[int]) -> Expansion:
        """What takes the place of the ids that the template wrote. Raises ValueError if the picture is at fault."""

    async def expand(self, image: Image, placeholder: Sequence[int]) -> Expansion:
        try:
            work = self._thread.submit(self._recall_or_preprocess, image, tuple(placeholder))
        except RuntimeError:
            raise EngineError("the engine was closed") from None
        return await asyncio.wrap_future(work)

    def close(self) -> None:
        self._thread.shutdown()
        self._recent.clear()

    def _recall_or_preprocess(self, image: Image, placeholder: tuple[int, ...]) -> Expansion:
        import PIL.Image

        key = image.digest, placeholder
        expansion = self._recent.pop(key, None)
        if expansion is None:
            expansion = self.preprocess(PIL.Image.open(io.BytesIO(image.data)).convert("RGB"), placeholder)
        self._recent[key] = expansion
        while len(self._recent) > 1 and sum(map(count_tokens, self._recent.values())) > REMEMBERED_TOKENS:
            self._recent.popitem(last=False)
        return expansion
