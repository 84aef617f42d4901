"""llama-server takes images only beside a string, which it tokenizes itself. This spells ids as that string."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from tokenway.backends.interface import Image, Vocabulary
from tokenway.backends.remote.llama_server.hidden_tokens import ends_inside_character

ZERO_WIDTH_SPACE = "\u200b"
SAMPLE = "a"


class PromptSpeller:
    def __init__(self, vocabulary: Vocabulary, sample_ids: Sequence[int]) -> None:
        """`sample_ids` are the server's for SAMPLE as a whole prompt. They show what it adds by itself."""
        self._vocabulary = vocabulary
        self._controls = {self._text([token]) for token in vocabulary.control_ids} - {""}
        self._bos = [token for token in sample_ids[:1] if token in vocabulary.control_ids]
        self._space = " " if self._text(sample_ids[len(self._bos) :]).startswith(" ") else ""

    def prompt(self, ids: Sequence[int], images: Sequence[Image], marker: str) -> dict[str, Any]:
        """The server writes its own tokens for an image, so its marker stands for all that the template wrote."""
        first = len(self._bos) if list(ids[:1]) == self._bos else 0
        starts, ends = [first, *(image.end for image in images)], [*(image.start for image in images), len(ids)]
        reserved = self._controls | {marker}
        stretches = [self._spell(ids[start:end], reserved) for start, end in zip(starts, ends, strict=True)]
        return {"prompt_string": marker.join(stretches), "multimodal_data": [image.data for image in images]}

    def whole_length(self, ids: Sequence[int]) -> int:
        """How many of the ids a string can hold: all but those at the end that leave a character unfinished."""
        length = len(ids)
        while ends_inside_character(b"".join(map(self._vocabulary.token_bytes, ids[max(0, length - 3) : length]))):
            length -= 1
        return length

    def _spell(self, ids: Sequence[int], reserved: Collection[str]) -> str:
        return "".join(
            self._text([*run]) if is_control else _break_up(self._text([*run]).removeprefix(self._space), reserved)
            for is_control, run in groupby(ids, self._vocabulary.control_ids.__contains__)
        )

    def _text(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.token_bytes, ids)).decode(errors="replace")


def _break_up(text: str, reserved: Collection[str]) -> str:
    """Puts an invisible character into each reserved word, so that the server reads it as text."""
    lengths = set(map(len, reserved))

    def guarded(initial: re.Match[str]) -> str:
        is_reserved = any(text[initial.start() : initial.start() + length] in reserved for length in lengths)
        return initial[0] + ZERO_WIDTH_SPACE if is_reserved else initial[0]

    return re.sub("|".join(map(re.escape, {word[0] for word in reserved})), guarded, text)
