"""Logprobs after temperature and filters, on the real engines, against transformers' own processors."""

import os

import pytest

from tests.support.engines import VLLM_ENVIRONMENT, gguf_file, model_folder, vllm_python
from tests.support.gateway import gateway

pytestmark = pytest.mark.slow

PROMPT = [504, 5909, 314]
PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture(scope="module")
def complete(llama_server_url):
    source = str(model_folder())
    vllm = {"python": str(vllm_python()), "dtype": "float32", "context_length": 256, "args": "--enforce-eager"}
    remote = {"backend": "llama-server", "url": llama_server_url}
    models = [
        {"name": "transformers", "source": source},
        {"name": "llama-cpp", "source": str(gguf_file())},
        {"name": "vllm", "source": source, **PROCESSED, "replicas": [{"backend": "vllm", "options": vllm}]},
        {"name": "llama-server", "source": source, "replicas": [remote]},
    ]
    with gateway(config={"models": models}, env={**os.environ, **VLLM_ENVIRONMENT}) as running:

        def post(model, **fields):
            body = {"model": model, "prompt": PROMPT, "max_tokens": 4, "logprobs": 0, "return_token_ids": True}
            return running.http.post("/v1/completions", json={**body, "seed": 1, **fields}).json()

        yield post


@pytest.fixture(scope="module")
def network():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_folder(), dtype="float32")


@pytest.mark.parametrize("model", ["transformers", "llama-cpp", "vllm"])
@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"temperature": 1.3, "top_k": 7}])
def test_they_are_those_of_the_distribution_that_is_sampled_from(complete, network, model, sampling):
    import torch
    from transformers import TopKLogitsWarper

    [choice] = complete(model, **sampling, **({} if model == "vllm" else PROCESSED))["choices"]
    ids = choice["token_ids"]
    with torch.no_grad():
        logits = network(torch.tensor([PROMPT + ids[:-1]])).logits[0, len(PROMPT) - 1 :] / sampling["temperature"]
    if "top_k" in sampling:
        logits = TopKLogitsWarper(sampling["top_k"])(None, logits)
    expected = logits.log_softmax(1)[range(len(ids)), ids].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.03 if model == "llama-cpp" else 2e-3)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("llama-server", {**PROCESSED, "temperature": 0.6}),
        ("vllm", {"logprobs_mode": "raw_logprobs"}),
        ("transformers", {**PROCESSED, "guided_regex": "a+"}),
    ],
)
def test_where_they_cannot_be_exact_they_are_refused_by_name(complete, model, fields):
    assert complete(model, **fields)["error"]["param"] == "logprobs_mode"


def test_any_engine_gives_them_where_sampling_changes_nothing(complete):
    assert complete("llama-server", **PROCESSED)["choices"] == complete("llama-server")["choices"]
