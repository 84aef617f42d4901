"""Images through a real gateway, on the test model that sees."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.engines import llama_server
from tests.support.gateway import gateway
from tests.support.vision import QUESTION, VISION_MODEL, circle, data_url, vision_folder
from tests.support.vision_gguf import vision_gguf
from tests.system.test_docs import blocks

pytestmark = pytest.mark.slow
PICTURE = {"type": "image_url", "image_url": {"url": data_url(circle("red"))}}
MESSAGES = [{"role": "user", "content": [PICTURE, {"type": "text", "text": QUESTION}]}]


@pytest.fixture(scope="module")
def seeing():
    with gateway(vision_folder(), "--name", VISION_MODEL, "--dtype", "float32") as running:
        yield running


def test_the_manuals_example_prints_what_its_comments_say(seeing):
    (program,) = blocks("docs/images.md", "python", seeing)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=300)
    assert printed.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert seeing.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_a_schema_and_a_forced_call_hold_beside_an_image(seeing):
    schema = {"type": "object", "properties": {"colour": {"enum": ["blue", "red"]}}, "required": ["colour"]}
    tools = [{"type": "function", "function": {"name": "paint", "parameters": schema}}]
    asked = {"messages": MESSAGES, "temperature": 0, "max_tokens": 60, "logprobs": True}

    reply = seeing.http.post("/v1/chat/completions", json={**asked, "guided_choice": [" Blue.", " Red."]}).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (" Red.", 81)
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = seeing.http.post("/v1/chat/completions", json=asked | forced).json()["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["colour"] in ("blue", "red")


def test_an_answer_about_an_image_outlives_its_engine():
    weights, projector = vision_gguf()
    standby = {"backend": "llama-cpp", "tier": 1, "options": {"mmproj": str(projector), "context_length": 1024}}
    with llama_server("--mmproj", str(projector), gguf=weights, slots=1, context_length=1024) as engine:
        replicas = [{"backend": "llama-server", "url": engine.url}, standby]
        with gateway(config={"models": [{"name": "m", "source": str(weights), "replicas": replicas}]}) as running:
            asked = {"messages": MESSAGES, "temperature": 0, "max_tokens": 40, "ignore_eos": True, "stream": True}
            with running.http.stream("POST", "/v1/chat/completions", json=asked | {"return_token_ids": True}) as reply:
                lines = (line[6:] for line in reply.iter_lines() if line.startswith("data: "))
                first = next(lines)
                engine.process.kill()
                *chunks, end = first, *lines
            assert "failed a request" in running.output
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert (end, sum(len(choice.get("token_ids", ())) for choice in choices)) == ("[DONE]", 40)
    assert "red" in "".join(choice["delta"].get("content", "") for choice in choices).lower()
