"""The same requests through the Python API and over HTTP. As a script, it needs nothing but tokenway."""

import json
import sys
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

import tokenway

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
COUNT = {"prompt": ["One, two,", "A, B,"], "max_tokens": 3, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CASES = [
    ("chat", HI | {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}),
    ("chat", HI | {"logprobs": 1, "echo": True, "logit_bias": {9: 1}}),
    ("chat", HI | STREAM),
    ("complete", COUNT | {"logprobs": 1, "echo": True}),
    ("complete", COUNT | STREAM | {"prompt": "One,"}),
    ("likelihoods", {"messages": HI["messages"], "candidates": ["Hello", "Bye"]}),
]
ROUTES = {"chat": "chat/completions", "complete": "completions", "likelihoods": "likelihoods"}


class Near(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-3


def through_api(model, method, fields):
    reply = getattr(model, method)(**fields)
    return _comparable([msgspec.json.encode(part) for part in (reply if fields.get("stream") else [reply])])


def over_http(url, name, method, fields):
    request = Request(f"{url}/v1/{ROUTES[method]}", json.dumps({"model": name, **fields}).encode())
    body = build_opener(ProxyHandler({})).open(request).read()
    return _comparable([line[6:] for line in body.splitlines() if line.startswith(b"data: {")] or [body])


def _comparable(parts):
    """Without what differs from one request to the next, and with a stream's text joined."""
    replies = [json.loads(part, parse_float=Near) for part in parts]
    text = ""
    for reply in replies:
        reply.update(id=None, created=None)
        reply.get("usage", {}).pop("prompt_tokens_details", None)
        for choice in reply["choices"] if len(replies) > 1 else ():
            text += choice.pop("text", "") + choice.get("delta", {}).pop("content", "")
    return text, [reply for i, reply in enumerate(replies) if reply not in replies[:i]]


if __name__ == "__main__":
    url, source, backend = sys.argv[1:]
    with tokenway.load(source, name="m", backend=backend) as loaded:
        for case in CASES:
            assert through_api(loaded, *case) == over_http(url, "m", *case), case
    print(len(CASES), tokenway.__file__)
