"""Images through a real gateway, on the test model that sees."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.gateway import gateway
from tests.support.vision import QUESTION, VISION_MODEL, circle, data_url, vision_folder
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
