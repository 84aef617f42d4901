"""How far a batch is: a bar on a terminal, a line now and then in a log, and the totals."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from tqdm import tqdm

from tokenway.gateway.commands.batch.replies import Usage

DRAW_SECONDS = 0.25
LOG_SECONDS = 10
MOST_FAILURES_SHOWN = 5
_COUNTS = "{n:,}/{total:,} lines, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    def __init__(self, total: int, earlier: int) -> None:
        self.answered = self.failed = 0
        self._total, self._earlier = total, earlier
        self._read = self._written = 0  # tokens
        self._began = time.monotonic()
        self._waiting_for = ""

    @property
    def left(self) -> int:
        return max(0, self._total - self._earlier - self.answered - self.failed)

    def succeeded(self, usage: Usage) -> None:
        self.answered += 1
        self._read += usage.read
        self._written += usage.written
        self._waiting_for = ""

    def failure(self, number: int, cause: str) -> None:
        self.failed += 1
        if self.failed <= MOST_FAILURES_SHOWN:
            say(f"line {number}: {cause}")

    def waiting(self, cause: str) -> None:
        self._waiting_for = cause

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        showing = asyncio.create_task(self._draw() if sys.stderr.isatty() else self._log())
        try:
            yield
        finally:
            showing.cancel()
            await asyncio.wait([showing])

    def totals(self) -> str:
        seconds = time.monotonic() - self._began
        counts = {"answered": self.answered, "answered earlier": self._earlier, "failed": self.failed}
        parts = [f"{count:,} {name}" for name, count in (counts | {"left": self.left}).items() if count]
        text = f"{self._total:,} lines: {', '.join(parts)}."
        if self.answered:
            rates = f"{self.answered / seconds:,.1f} lines/s, {self._written / seconds:,.0f} tokens out/s"
            text += f" {self._read:,} tokens in and {self._written:,} out, in {seconds:,.1f} s ({rates})."
        return text

    async def _draw(self) -> None:
        form = "{percentage:3.0f}%|{bar}| " + _COUNTS
        with tqdm(
            total=self._total, initial=self._earlier, bar_format=form, unit="", dynamic_ncols=True, leave=False
        ) as bar:
            while True:
                bar.n = self._total - self.left
                bar.set_postfix_str(self._notes())
                await asyncio.sleep(DRAW_SECONDS)

    async def _log(self) -> None:
        meter = partial(tqdm.format_meter, total=self._total, initial=self._earlier, bar_format=_COUNTS, unit="")
        while True:
            await asyncio.sleep(LOG_SECONDS)
            seconds = time.monotonic() - self._began
            print(meter(self._total - self.left, elapsed=seconds, postfix=self._notes()), file=sys.stderr)

    def _notes(self) -> str:
        notes = [f"{self.failed:,} failed"] if self.failed else []
        return ", ".join([*notes, f"waiting: {self._waiting_for}"] if self._waiting_for else notes)


def say(message: str) -> None:
    """Above the bar, if there is one."""
    tqdm.write(f"tokenway: {message}", file=sys.stderr)
