"""Rollouts on real engines, with the clients that trainers use. Set ROLLOUTS for a longer run."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import openai
import pytest

from tests.support.engines import model_folder, shares_vllm
from tests.support.gateway import gateway
from tests.support.published_templates import packages

pytestmark = [pytest.mark.slow, shares_vllm]
ROLLOUTS = int(os.environ.get("ROLLOUTS", "8"))

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "roll", "parameters": NUMBER}}]
# The test model calls of its own accord only by copying. The example is spaced unlike the calls that `tojson` writes.
CALL = '<tool_call>{"name":"roll","arguments":{"n":3}}</tool_call>'
EXAMPLE = f"<|im_start|>user\nRoll.<|im_end|>\n<|im_start|>assistant\n{CALL}<|im_end|>\n"
TEMPLATE = """{% if tools %}{{ tools[0].function.description }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content | trim }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TRAINER = """import json, sys
from trl.generation import vllm_client
vllm_client.is_vllm_available = lambda: True  # it needs vLLM itself only to send weights
client = vllm_client.VLLMClient(base_url=sys.argv[1])
got = client.generate(["Once upon a time", "The end."], n=2, max_tokens=6, generation_kwargs={"stop": ["e"]})
print(json.dumps(got))"""


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def server(request, tmp_path_factory):
    (template := tmp_path_factory.mktemp("rollouts") / "chat.jinja").write_text(EXAMPLE * 2 + TEMPLATE)
    engine = ["--backend", f"vllm={request.getfixturevalue('vllm_url')}"] if request.param == "vllm" else []
    options = engine or ["--dtype", "float32"]
    with gateway(model_folder(), "--name", "m", "--rollouts", "--template", template, *options) as running:
        yield running


def rollout(client, number):
    """Its three replies. The client sends back no ids."""
    messages, replies = [], []
    for turn in range(3):
        kind = ("talk", "free", "forced")[(number + turn) % 3]
        messages.append(
            {"role": "user", "content": "Roll." if kind == "free" else f"Tell me about the number {number}."}
        )
        reply = client.chat.completions.create(
            model="m",
            messages=messages,
            tools=TOOLS,
            tool_choice="required" if kind == "forced" else "auto",
            parallel_tool_calls=kind != "forced",
            temperature=1,
            seed=3 * number + turn,
            max_tokens={"talk": 12, "free": 30, "forced": 60}[kind],
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
        message = reply.choices[0].message
        messages.append(message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True))
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "4"} for call in message.tool_calls or ()]
        replies.append((kind, reply))
    return replies


def test_every_prompt_extends_the_last_and_one_pass_gives_the_same_logprobs(server):
    def check(number):
        kinds, replies = zip(*rollout(client, number), strict=True)
        trajectories = [reply.prompt_token_ids + reply.choices[0].token_ids for reply in replies]
        assert [reply.choices[0].rollout["extends"] for reply in replies] == [None, True, True]
        assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(trajectories))
        scored = client.completions.create(model="m", prompt=trajectories[-1], max_tokens=0, echo=True, logprobs=0)
        for reply, ids in zip(replies, trajectories, strict=True):
            again = scored.choices[0].logprobs.token_logprobs[len(reply.prompt_token_ids) : len(ids)]
            assert [entry.logprob for entry in reply.choices[0].logprobs.content] == pytest.approx(again, abs=0.001)
        return [kind for kind, reply in zip(kinds, replies, strict=True) if reply.choices[0].message.tool_calls]

    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        called = [kind for kinds in pool.map(check, range(ROLLOUTS)) for kind in kinds]
    print({kind: called.count(kind) for kind in called})
    assert called.count("forced") == ROLLOUTS and "free" in called


@pytest.mark.parametrize("server", ["transformers"], indirect=True)
def test_trls_client_pairs_each_id_with_its_logprob(server):
    environment = {**os.environ, "PYTHONPATH": str(packages())}
    printed = subprocess.check_output([sys.executable, "-c", TRAINER, server.url], env=environment, timeout=300)
    got = json.loads(printed.splitlines()[-1])
    assert (len(got["prompt_ids"]), len(got["completion_ids"])) == (2, 4)
    assert [[ids[0] for ids in tokens] for tokens in got["logprob_token_ids"]] == got["completion_ids"]
    assert all(logprobs[0] <= 0 for tokens in got["logprobs"] for logprobs in tokens)
