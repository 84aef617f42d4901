"""How quickly a replica reads prompts and makes tokens, as measured on its requests."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

_SAMPLES = 7
_ALIKE = 2  # a replica within this factor of its peers is taken to be like them, since load alone does that much
_USUAL_TOKEN_SECONDS = 0.02  # before anything is measured. Only ratios decide, so any figure would do
_USUAL_PROMPT_TOKENS_PER_STEP = 100  # read in the time that one token is made


class Timing:
    """The latest measurements of one time."""

    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=_SAMPLES)

    @property
    def usual(self) -> float | None:
        return median_low(self.samples) if self.samples else None

    @property
    def longest(self) -> float | None:
        """None until there are enough measurements to rely on."""
        return max(self.samples) if len(self.samples) == _SAMPLES else None


class Pace:
    """One replica's measurements, and the times that routing takes from them."""

    def __init__(self) -> None:
        self.reading = Timing()  # of one token of a prompt
        self.writing = Timing()  # of one token of an answer
        self.read_seconds = _USUAL_TOKEN_SECONDS / _USUAL_PROMPT_TOKENS_PER_STEP
        self.write_seconds = _USUAL_TOKEN_SECONDS

    def forget(self) -> None:
        self.reading.samples.clear()
        self.writing.samples.clear()


def compare(paces: Sequence[Pace]) -> None:
    """Sets each replica's times: those that are typical of them all, unless its own are clearly others."""
    writing = [pace.writing.usual for pace in paces]
    reading = [pace.reading.usual for pace in paces]
    typical_write = _typical(writing) or _USUAL_TOKEN_SECONDS
    typical_read = _typical(reading) or typical_write / _USUAL_PROMPT_TOKENS_PER_STEP
    for pace, write_seconds, read_seconds in zip(paces, writing, reading, strict=True):
        pace.write_seconds = _if_unlike(write_seconds, typical_write)
        in_proportion = typical_read * pace.write_seconds / typical_write
        pace.read_seconds = _if_unlike(read_seconds or in_proportion, typical_read)


def _typical(times: Sequence[float | None]) -> float | None:
    known = [seconds for seconds in times if seconds]
    return median_low(known) if known else None


def _if_unlike(own: float | None, typical: float) -> float:
    return own if own and not 1 / _ALIKE < own / typical < _ALIKE else typical
