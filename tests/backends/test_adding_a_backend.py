"""Installs and serves the very example in docs/adding-a-backend.md."""

import os
import re
import shlex
import sys
from pathlib import Path

import openai
import pytest

from tests.support.gateway import gateway
from tests.support.tools import run

PAGE = (Path(__file__).parents[2] / "docs/adding-a-backend.md").read_text()


@pytest.mark.slow
def test_the_documented_adapter_installs_and_answers(tmp_path):
    source, installed = tmp_path / "parrot", tmp_path / "installed"
    source.mkdir()
    for name, content in re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.M | re.S):
        (source / name).write_text(content)
    run(sys.executable, "-m", "pip", "install", "--target", installed, source)
    args = shlex.split(re.search(r"^tokenway serve (.*)$", PAGE, re.M)[1])

    with gateway(*args, env={**os.environ, "PYTHONPATH": str(installed)}) as running:
        client = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none")
        chat = {"model": args[0], "messages": [{"role": "user", "content": "Who's a pretty boy?"}]}
        [choice] = client.chat.completions.create(**chat, logprobs=True, top_logprobs=1).choices
        assert (choice.message.content, choice.finish_reason) == ("Hello, 世界", "stop")
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == "Hello, 世界".encode()
        chunks = client.chat.completions.create(**chat, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello, 世界"
        assert client.chat.completions.create(**chat, max_tokens=1).choices[0].finish_reason == "length"
