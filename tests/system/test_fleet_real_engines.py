"""A real engine is killed in mid-answer, and the client cannot tell."""

import os

import pytest

from tests.gateway.fleet.clients import completion_request, config, fold
from tests.support.engines import QUIET_THREADS, llama_server, model_folder
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow


def stream(server, request, interrupt=lambda: None):
    lines = []
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        for line in filter(None, response.iter_lines()):
            lines.append(line)
            if len(lines) == 5:
                interrupt()
    return fold(lines)


@pytest.mark.parametrize(
    ("backup", "prompt", "fields"),
    [
        ("llama-server", "The three primary colours are", {"n": 2}),
        ("llama-server", "你好世界，你好世界，你好", {}),
        ("transformers", "1, 2, 3, 4,", {"stop": ", 13", "max_tokens": 60}),
    ],
)
def test_greedy_text_survives_the_death_of_its_engine(llama_server_url, backup, prompt, fields):
    request = completion_request(prompt, **{"max_tokens": 32, **fields})
    second = {"url": llama_server_url} if backup == "llama-server" else {"options": {"dtype": "float32"}}
    with llama_server(slots=2, context_length=256) as doomed:
        replicas = [
            {"backend": "llama-server", "name": "doomed", "url": doomed.url},
            {"backend": backup, "tier": 1, **second},
        ]
        settings = config(replicas, health={"interval": 600})
        settings["models"][0]["source"] = str(model_folder())
        with gateway(config=settings, env=os.environ | QUIET_THREADS) as server:
            undisturbed, usage = stream(server, request)
            disturbed, disturbed_usage = stream(server, request, doomed.process.kill)
            assert "failed a request" in server.output

    for whole, moved in zip(undisturbed, disturbed, strict=True):
        assert (moved.text, moved.ids, moved.finishes) == (whole.text, whole.ids, whole.finishes)
        assert moved.finishes == ["stop" if "stop" in fields else "length"]
        assert moved.logprobs == pytest.approx(whole.logprobs, abs=0.02)
    assert disturbed_usage["total_tokens"] == usage["total_tokens"]
