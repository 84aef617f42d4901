"""Sends a burst of streamed chats to a server, and counts the tokens that come back."""

import asyncio
import json
import time
from itertools import count

import aiohttp

TOPICS = ["rivers", "bread", "volcanoes", "chess", "bees", "railways", "the moon", "libraries"]

bursts = count()


async def tokens_per_second(url: str, model: str, concurrency: int, tokens: int, logprobs: bool) -> float:
    """From the first request to the last token, so reading the prompts counts."""
    burst = next(bursts)
    body = {"model": model, "max_tokens": tokens, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}} | ({"logprobs": True, "top_logprobs": 5} if logprobs else {})
    # The number comes first, so that no server has more than the template's opening in its cache.
    prompts = [f"{n}{burst:03}. Write a long essay about {TOPICS[n % len(TOPICS)]}." for n in range(concurrency)]
    async with aiohttp.ClientSession(url) as session:
        began = time.perf_counter()
        counts = await asyncio.gather(
            *(chat(session, body | {"messages": [{"role": "user", "content": prompt}]}) for prompt in prompts)
        )
        return sum(counts) / (time.perf_counter() - began)


async def chat(session: aiohttp.ClientSession, body: dict[str, object]) -> int:
    """How many tokens the answer had."""
    async with session.post("/v1/chat/completions", json=body) as response:
        text = await response.text()
    chunks = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    if not any(choice.get("finish_reason") for choice in choices):
        raise RuntimeError(f"{response.url} did not finish its answer: {text[-500:]}")
    if body.get("logprobs") and not any(choice.get("logprobs") for choice in choices):
        raise RuntimeError(f"{response.url} sent no logprobs")
    if usage := chunks[-1].get("usage"):
        return int(usage["completion_tokens"])
    # llama-cpp-python's server reports no usage in a stream, and sends a chunk for each token.
    return sum("content" in choice["delta"] for choice in choices)
