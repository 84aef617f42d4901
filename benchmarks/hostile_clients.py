"""Clients that try to cost a gateway the most: `python -m benchmarks.hostile_clients PORT SECONDS`.

Each repeats its worst until the time is up. The output is JSON: how often each got each status, 0 for none.
"""

import asyncio
import json
import os
import socket
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from tests.support.engines import MODEL

HOSTILE_KEY = "sk-tokenway-hostile-on-loopback-only"
MEGABYTE = 2**20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCORER = "scorer"  # a second model
HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
SPACE = 216  # its id in the test model


class Hostile(Struct, frozen=True):
    name: str
    request: bytes
    copies: int = 1
    patience: float = 60.0  # seconds, after which it hangs up
    reads: bool = True  # more than the status line


def post(path: str, fields: object) -> bytes:
    body = fields if isinstance(fields, bytes) else json.dumps(fields, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: gateway\r\nconnection: close\r\nauthorization: Bearer {HOSTILE_KEY}\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def constrained(schema: object) -> bytes:
    return post(CHAT, {**HELLO, "guided_json": schema})


def scoring(tokens: int, n: int) -> bytes:
    scores = {"echo": True, "logprobs": 20, "max_tokens": 1}
    return post(COMPLETIONS, {"model": SCORER, "prompt": [300] * tokens, "n": n, **scores})


def hostiles() -> Iterator[Hostile]:
    """Most costs come twice: far above their limit, and just within it."""
    yield Hostile("a NUL in a choice", post(CHAT, {**HELLO, "guided_choice": ["\0"]}))
    yield Hostile("1,025 biases", post(CHAT, {**HELLO, "logit_bias": dict.fromkeys(range(1025), 1)}))
    yield Hostile("a schema with a remark", constrained({"type": "object", "x-ui": {"type": 1}}))
    yield Hostile("a vast header", b"GET /health HTTP/1.1\r\na: " + b"b" * (100 * MEGABYTE))
    yield Hostile("endless headers", b"GET /health HTTP/1.1\r\n" + b"a:b\r\n" * (20 * MEGABYTE))
    yield Hostile("silence", b"", copies=550)
    yield Hostile("half of a head", b"GET /health HTTP/1.1\r\na: b", copies=550)
    for digits in 16 * MEGABYTE - 200, MEGABYTE - 100:
        yield Hostile(
            f"{digits} digits", post("/tokenize", {"model": MODEL, "prompt": "1" * digits}), copies=5, patience=1
        )
    for count in 25_000, 4_000:
        yield Hostile(f"an enum of {count}", constrained({"enum": [[i] for i in range(count)]}), copies=8, patience=1)
    yield Hostile("a vast pattern", post(CHAT, {**HELLO, "guided_regex": "(a{1000}){1000}"}))
    yield Hostile("vast scores", scoring(8000, 128))
    for count in 5_500_000, 130_000:
        lists = b"[%b[]]" % (b"[]," * count)
        variables = json.dumps(HELLO).encode()[:-1] + b',"chat_template_kwargs":{"a":%b}}' % lists
        yield Hostile(f"{count} lists as a prompt", post(COMPLETIONS, b'{"model":"scorer","prompt":%b}' % lists))
        yield Hostile(f"{count} lists as a variable", post(CHAT, variables))
    for count in 8_000_000, 1_000_000:
        yield Hostile(f"{count} ids", post("/detokenize", b'{"model":"scorer","tokens":[%b1]}' % (b"1," * count)))
    endless = {**HELLO, "n": 32, "max_tokens": 100_000, "stream": True}
    yield Hostile("unread streams", post(CHAT, endless), copies=8, patience=20, reads=False)
    yield Hostile("unread replies", scoring(8000, 12), copies=6, patience=30, reads=False)
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "response_format": {"type": "json_object"}}
    spaces = {**HELLO, **tools, "max_tokens": 100_000, "logit_bias": {SPACE: 100}}
    yield Hostile("endless spaces", post(CHAT, spaces), patience=2)
    candidates = {"model": SCORER, "prompt": [300] * 8000, "candidates": [str(i) for i in range(256)]}
    yield Hostile("abandoned scoring", post("/v1/likelihoods", candidates), patience=0.5)


async def status_of(hostile: Hostile, port: int) -> int:
    loop, status = asyncio.get_running_loop(), 0
    with socket.socket() as sock, suppress(OSError):  # a timeout is one too
        sock.setblocking(False)
        async with asyncio.timeout(hostile.patience):
            await loop.sock_connect(sock, ("127.0.0.1", port))
            with suppress(ConnectionError):
                await loop.sock_sendall(sock, hostile.request)
            status = int((await loop.sock_recv(sock, 12))[9:] or 0)
            if status == 200 and not hostile.reads:
                await asyncio.sleep(hostile.patience)
            while await loop.sock_recv(sock, MEGABYTE):
                pass
    return status


async def main(port: int, seconds: float) -> None:
    async def repeat(hostile: Hostile) -> None:
        while True:
            began = time.monotonic()
            statuses[hostile.name][await status_of(hostile, port)] += 1
            await asyncio.sleep(began + 2 - time.monotonic())

    statuses: dict[str, Counter[int]] = defaultdict(Counter)
    clients = [hostile for hostile in hostiles() for _ in range(hostile.copies)]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(repeat, clients)), seconds)
    print(json.dumps(statuses))


if __name__ == "__main__":
    os.nice(10)  # real ones would run on another machine
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
