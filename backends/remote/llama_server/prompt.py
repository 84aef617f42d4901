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
    """Spells prompts for one server, leaving out the BOS and the space that it adds by itself."""

    def __init__(self, vocabulary: Vocabulary, sample_ids: Sequence[int]) -> None:
        """`sample_ids` are the server's for SAMPLE as a whole prompt. They show what it adds by itself."""
        self._vocabulary = vocabulary
        self._controls = {self._text([token]) for token in vocabulary.control_ids} - {""}
        self._bos = [token for token in sample_ids[:1] if token in vocabulary.control_ids]
        sample = self._text(sample_ids[len(self._bos) :])
        self._space = " " if sample.startswith(" ") else ""

    def prompt(self, ids: Sequence[int], images: Sequence[Image], marker: str) -> dict[str, Any]:
        """The ids as a string, beside their images. The marker stands for all that the template wrote for one."""
        first = len(self._bos) if list(ids[:1]) == self._bos else 0
        starts = [first, *(image.end for image in images)]
        ends = [*(image.start for image in images), len(ids)]
        reserved = self._controls | {marker}
        stretches = [self._spell(ids[start:end], reserved) for start, end in zip(starts, ends, strict=True)]
        return {"prompt_string": marker.join(stretches), "multimodal_data": [image.data for image in images]}

    def whole_length(self, ids: Sequence[int]) -> int:
        """How many of the ids a string can carry: all but those at the end that leave a character unfinished."""
        length = len(ids)
        while ends_inside_character(self._bytes(ids[max(0, length - 3) : length])):
            length -= 1
        return length

    def _spell(self, ids: Sequence[int], reserved: Collection[str]) -> str:
        """The text of ids that have no image among them. Only control tokens may be read back as reserved words."""
        parts = []
        for is_control, run in groupby(ids, lambda token: token in self._vocabulary.control_ids):
            text = self._text(list(run))
            if not is_control:
                text = _break_up(text.removeprefix(self._space), reserved)
            parts.append(text)
        return "".join(parts)

    def _text(self, ids: Sequence[int]) -> str:
        return self._bytes(ids).decode(errors="replace")

    def _bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._vocabulary.token_bytes, ids))


def _break_up(text: str, reserved: Collection[str]) -> str:
    """Puts an invisible character into each reserved word, so that the server reads it as text."""
    lengths = set(map(len, reserved))

    def guarded(initial: re.Match[str]) -> str:
        is_reserved = any(text[initial.start() : initial.start() + length] in reserved for length in lengths)
        return initial[0] + ZERO_WIDTH_SPACE if is_reserved else initial[0]

    initials = {word[0] for word in reserved}
    return re.sub("|".join(map(re.escape, initials)), guarded, text)
