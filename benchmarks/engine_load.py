"""Sends a burst of streamed requests to a server with a real model, and counts the tokens that come back."""

import asyncio
import json
import time
from collections.abc import Sequence
from itertools import count

import aiohttp
from msgspec import Struct

from benchmarks.replies import WrongReplyError

TOPICS = ["rivers", "bread", "volcanoes", "chess", "bees", "railways", "the moon", "libraries"]
WITH_LOGPROBS = {"logprobs": True, "top_logprobs": 5}

Body = dict[str, object]

_bursts = count()


class Burst(Struct, frozen=True):
    texts: list[str]
    tokens: int
    seconds: float  # from the first request to the last token, so reading the prompts counts

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def chat(prompt: str, tokens: int, **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0, **fields}


def essays(clients: int, tokens: int, **fields: object) -> list[Body]:
    """A new number comes first, so that no server has more than the template's opening in its cache."""
    burst = next(_bursts)
    prompts = (f"{n}{burst:03}. Write a long essay about {TOPICS[n % len(TOPICS)]}." for n in range(clients))
    return [chat(prompt, tokens, **fields) for prompt in prompts]


async def send_burst(url: str, model: str, bodies: Sequence[Body], headers: dict[str, str] | None = None) -> Burst:
    streamed = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    async with aiohttp.ClientSession(url, headers=headers) as session:
        began = time.perf_counter()
        replies = await asyncio.gather(*(_ask(session, body | streamed) for body in bodies))
        seconds = time.perf_counter() - began
    answers = [_read(reply, body) for reply, body in zip(replies, bodies, strict=True)]
    return Burst([text for text, _ in answers], sum(tokens for _, tokens in answers), seconds)


async def _ask(session: aiohttp.ClientSession, body: Body) -> str:
    async with session.post("/v1/chat/completions", json=body) as response:
        return await response.text()


def _read(reply: str, body: Body) -> tuple[str, int]:
    """The answer's text, and how many tokens it had."""
    chunks = [json.loads(line[6:]) for line in reply.split("\n") if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    if not any(choice.get("finish_reason") for choice in choices):
        raise WrongReplyError(f"the answer did not finish: {reply[-500:]}")
    if body.get("logprobs") and not any(choice.get("logprobs") for choice in choices):
        raise WrongReplyError("the answer has no logprobs")
    pieces = [choice["delta"]["content"] or "" for choice in choices if "content" in choice["delta"]]
    # llama-cpp-python's server reports no usage in a stream, and sends a chunk for each token.
    return "".join(pieces), usage["completion_tokens"] if (usage := chunks[-1].get("usage")) else len(pieces)
