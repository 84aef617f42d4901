"""English text that never repeats, so that no cache of prompts earns more than it would in real use."""

import random
import re
from pydoc_data.topics import topics

RUN = 5  # words in a row from one place
_WORDS = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))
_random = random.Random(0)


def prose(words: int) -> str:
    """Random phrases of Python's own manual."""
    starts = _random.choices(range(len(_WORDS) - RUN), k=-(-words // RUN))
    return " ".join([word for start in starts for word in _WORDS[start : start + RUN]][:words])
