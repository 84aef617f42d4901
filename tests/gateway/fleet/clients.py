"""Clients for tests that put real gateway processes under load."""

import json
from dataclasses import dataclass, field

import aiohttp

from tests.support.engines import MODEL, tokenizer_folder


def config(replicas, **fleet):
    model = {"name": MODEL, "source": str(tokenizer_folder()), "replicas": replicas, "fleet": fleet}
    return {"models": [model]}


def vllms(engines):
    return [{"backend": "vllm", "name": f"r{number}", "url": engine.url} for number, engine in enumerate(engines)]


def client():
    """httpx would use a core by itself for a thousand streams."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


@dataclass
class Choice:
    text: str = ""
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finishes: list = field(default_factory=list)


def completion_request(prompt, max_tokens, **fields):
    asked = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
    return asked | {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}} | fields


def fold(lines):
    """The choices and the usage of a completion's stream, which must have ended well."""
    *events, end = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert end == "[DONE]", end
    choices, usage = {}, None
    for chunk in map(json.loads, events):
        assert "error" not in chunk, chunk
        usage = chunk.get("usage") or usage
        for part in chunk["choices"]:
            choice = choices.setdefault(part["index"], Choice())
            choice.text += part["text"]
            choice.ids += part.get("token_ids") or []
            choice.logprobs += (part["logprobs"] or {}).get("token_logprobs", [])
            choice.finishes += filter(None, [part["finish_reason"]])
    return [choices[index] for index in sorted(choices)], usage


async def complete(http, url, request):
    response = await http.post(f"{url}/v1/completions", json=request)
    body = await response.text()
    assert response.status == 200, body
    return fold(body.split("\n"))
