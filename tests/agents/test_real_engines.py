"""What the gateway promises of every engine, on real ones."""

import json

import jsonschema
import pytest

from tests.agents.scripted import scripted_gateway
from tests.backends.reference import logits_before, tokenizer
from tests.support.engines import gguf_file, model_folder, shares_vllm
from tests.support.gateway import gateway

pytestmark = [pytest.mark.slow, shares_vllm]

# The test model was never taught to think, but it copies a pattern.
EXAMPLE = "<|im_start|>user\nReady?<|im_end|>\n<|im_start|>assistant\n<think>\nI am ready.\n</think>\nYes.<|im_end|>\n"
THINKING_TEMPLATE = (
    EXAMPLE * 2
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    + "<|im_start|>assistant\n<think>\n"
)
READY = [{"role": "user", "content": "Ready?"}]


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
VERDICT = record(ready={"enum": ["yes", "no"]})
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    {"enum": ["red", 'say "é"', "世界", 7, None]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, good={"type": "boolean"})]},
    {
        "$defs": {"link": {**record(n=DIGIT, next={"$ref": "#/$defs/link"}), "required": ["n"]}},
        "$ref": "#/$defs/link",
    },
    {"type": "object", "additionalProperties": {"type": "integer", "multipleOf": 5}},
]


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    (file := tmp_path_factory.mktemp("templates") / "thinking.jinja").write_text(THINKING_TEMPLATE + "\n")
    return str(file)


@pytest.fixture(scope="module")
def quantized():
    with gateway(gguf_file("q8_0"), "--alias", "m") as running:
        yield running


@pytest.fixture(scope="module", params=["llama-cpp", "llama-server", "vllm"])
def thinker(request, template):
    replica = {"backend": request.param}
    if request.param == "llama-cpp":
        replica["source"] = str(gguf_file())
    else:
        replica["url"] = request.getfixturevalue(f"{request.param.replace('-', '_')}_url")
    model = {"name": "m", "source": str(model_folder()), "template": template, "replicas": [replica]}
    with gateway(config={"models": [model]}) as running:
        yield running


def post(running, path, **body):
    reply = running.http.post(path, json={"model": "m", **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_replies_validate_or_run_out(quantized, schema):
    asked = {"response_format": formatted(schema), "n": 10, "temperature": 1, "seed": 1, "max_tokens": 28}
    asked["logit_bias"] = {tokenizer().id_of(closer): 4 for closer in ("}", "}}")}  # or it may nest for ever
    messages = [{"role": "user", "content": "Give a short example in JSON."}]
    choices = post(quantized, "/v1/chat/completions", messages=messages, **asked)["choices"]
    ended = [choice["message"]["content"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(choices) == 10 and ended
    for content in ended:
        jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())


def test_the_constraint_begins_after_the_thinking_and_logprobs_stay_raw(thinker):
    asked = {"response_format": formatted(VERDICT), "logprobs": True, "return_token_ids": True}
    reply = post(thinker, "/v1/chat/completions", messages=READY, temperature=0, max_tokens=60, **asked)
    (choice,) = reply["choices"]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("I am ready.", "stop")
    jsonschema.validate(json.loads(choice["message"]["content"]), VERDICT)
    thought = tokenizer().encode("I am ready.\n</think>")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(thought)
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    ids = choice["token_ids"][: len(logprobs)]
    rows = logits_before(reply["prompt_token_ids"], ids).log_softmax(-1)
    assert logprobs == pytest.approx([row[token].item() for row, token in zip(rows, ids, strict=True)], abs=0.03)


def test_a_thinking_budget_closes_the_block_and_the_answer_follows(thinker):
    asked = {
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "output_config": {"format": {"type": "json_schema", "schema": VERDICT}},
    }
    reply = post(thinker, "/v1/messages", messages=READY, temperature=0, max_tokens=60, **asked)
    thinking, text = reply["content"]
    assert (thinking["thinking"], reply["stop_reason"]) == ("I am", "end_turn")
    jsonschema.validate(json.loads(text["text"]), VERDICT)


def test_a_model_that_passes_over_its_tools_answers_in_the_format(thinker):
    tools = [{"type": "function", "function": {"name": "wait"}}]
    asked = {"response_format": formatted(VERDICT), "tools": tools, "temperature": 0, "max_tokens": 60}
    (choice,) = post(thinker, "/v1/chat/completions", messages=READY, **asked)["choices"]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), VERDICT)


def test_an_in_process_engine_takes_up_a_constrained_stream_part_way():
    standby = {"backend": "llama-cpp", "source": str(gguf_file("q8_0")), "checkpoint": "test", "tier": 1}
    with scripted_gateway({"m": {"standbys": [standby]}}) as scripted:
        scripted.says(constrained='{"name": "Zyx", "age": 0}', dies_after=len(tokenizer().encode('{"name": "Zyx')))
        chunks = scripted.openai.chat.completions.create(
            model="m", messages=READY, response_format=formatted(SCHEMAS[0]), temperature=0, stream=True
        )
        answer = json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert answer["name"].startswith("Zyx")
    jsonschema.validate(answer, SCHEMAS[0])
