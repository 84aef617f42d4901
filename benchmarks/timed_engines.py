"""Fake vLLMs that take time to read a prompt, and have a prefix cache of a limited size."""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from tests.support.engines import free_port, serve
from tests.support.fake_model import advance, fake_model
from tests.support.fake_replies import Completion
from tests.support.fake_vllm import BLOCK, Connection, FakeVllm

ENGINES = 8
CACHE_TOKENS = 40_000
STEP_SECONDS, STEP_PROMPT_TOKENS, PROMPT_TOKENS_A_SECOND = 0.08, 200, 600  # at a speed of 1


class TimedEngine(FakeVllm):
    """In each step it reads some of the oldest prompts, and makes a token for every answer whose prompt is read."""

    def __init__(self, speed: float) -> None:
        super().__init__(context_length=16_384)
        self._speed = speed
        self._cache: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._unread: dict[Connection, tuple[Completion, int]] = {}

    def loads(self) -> list[tuple[int, int]]:
        return [(len(self.running), len(self._unread))]

    def start(self, connection: Connection, kind: type[Completion], body: bytes, counted: bool) -> None:
        super().start(connection, kind, body, counted)
        if answer := self.running.pop(connection, None):
            self._unread[connection] = answer, len(answer.prompt) - answer.cached_tokens

    def cache_prefix(self, prompt: list[int], salt: str) -> int:
        blocks = [advance(0, list(salt.encode()))]
        for end in range(BLOCK, len(prompt), BLOCK):
            blocks.append(advance(blocks[-1], prompt[end - BLOCK : end]))
        del blocks[0]
        cached = next((count for count, block in enumerate(blocks) if block not in self._cache), len(blocks))
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * BLOCK > CACHE_TOKENS:
            self._cache.popitem(last=False)
        return cached * BLOCK

    async def tick_forever(self) -> None:
        while await self.has_work.wait():
            while self.running or self._unread:
                tokens, finished = self._read()
                await asyncio.sleep((STEP_SECONDS + tokens / PROMPT_TOKENS_A_SECOND) / self._speed)
                for connection in finished:
                    answer, _ = self._unread.pop(connection)
                    if connection in self.connections:
                        self.running[connection] = answer
                self.tick()
            self.has_work.clear()

    def _read(self) -> tuple[int, list[Connection]]:
        """The tokens that this step reads, and the requests whose prompts end in it."""
        room, finished = STEP_PROMPT_TOKENS, []
        for connection, (answer, unread) in self._unread.items():
            self._unread[connection] = answer, max(0, unread - room)
            if unread > room:
                return STEP_PROMPT_TOKENS, finished
            room -= unread
            finished.append(connection)
        return STEP_PROMPT_TOKENS - room, finished


@contextmanager
def timed_engines(speed: float) -> Iterator[list[str]]:
    """The URLs of a fresh fleet, in a process of its own."""
    ports = [free_port() for _ in range(ENGINES)]
    with serve([sys.executable, "-m", __spec__.name, str(speed), *map(str, ports)], ports[-1]):
        yield [f"http://127.0.0.1:{port}" for port in ports]


async def _serve(speed: float, ports: list[int]) -> None:
    fake_model()
    engines = [TimedEngine(speed) for _ in ports]
    for engine, port in zip(engines, ports, strict=True):
        await asyncio.get_running_loop().create_server(lambda engine=engine: Connection(engine), "127.0.0.1", port)
    await asyncio.gather(*(engine.tick_forever() for engine in engines))


if __name__ == "__main__":
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))
