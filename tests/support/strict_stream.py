"""Reads a chat stream as a client with required, typed fields would, and fails on anything out of order."""

from typing import Literal

import msgspec
from msgspec import Struct


class Strict(Struct, forbid_unknown_fields=True):
    pass


class Opening(Strict):
    role: Literal["assistant"]
    content: Literal[""]


class Content(Strict):
    content: str


class Alternative(Strict):
    token: str
    logprob: float
    bytes: list[int]


class Entry(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(Strict):
    content: list[Entry]
    refusal: None


class Choice(Strict):
    index: int
    delta: dict
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length"] | None


class Chunk(Strict):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[Choice]
    usage: dict | None = None


def events(text):
    assert text.endswith("\n\n")
    return [event.removeprefix("data: ") for event in text.split("\n\n")[:-1] if not event.startswith(":")]


def read_strictly(text):
    """Each choice's text, entries and finish reason, and the usage."""
    *data, done = events(text)
    assert done == "[DONE]"
    chunks = [msgspec.json.decode(item, type=Chunk) for item in data]
    assert len({chunk.id for chunk in chunks}) == 1
    usage = None if chunks[-1].choices else chunks.pop().usage
    by_index = {}
    for chunk in chunks:
        (choice,) = chunk.choices
        assert chunk.usage is None
        by_index.setdefault(choice.index, []).append(choice)
    answers = []
    for _, (first, *middle, last) in sorted(by_index.items()):
        msgspec.convert(first.delta, Opening)
        assert (first.logprobs, last.logprobs, last.delta) == (None, None, {})
        assert all(choice.finish_reason is None for choice in (first, *middle))
        content = "".join(msgspec.convert(choice.delta, Content).content for choice in middle)
        entries = [entry for choice in middle if choice.logprobs for entry in choice.logprobs.content]
        answers.append((content, msgspec.to_builtins(entries), last.finish_reason))
    return answers, usage
