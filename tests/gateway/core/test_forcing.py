"""Calls that the gateway makes a model write."""

import json
import re

import jsonschema
import pytest

from tests.gateway.core.lab import END, Engine, catalog_of, chat, replica
from tests.support.engines import gguf_file, model_folder, shares_vllm
from tests.support.gateway import gateway
from tests.support.published_templates import stand_in_model, templates
from tokenway.backends import Step
from tokenway.gateway.dialects.shared.writer import encode

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
        "unit": {"type": "string", "enum": ["c", "f"], "description": "The scale."},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
VALUES = {"city": "Oslo", "days": 3, "unit": "c"}
QUESTION = [{"role": "user", "content": "What is the weather in Oslo for 3 days, in Celsius?"}]


def tool(name="get_weather", parameters=PARAMETERS, **more):
    return {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": parameters, **more}}


class Willing(Engine):
    """It says `first`, if given, and otherwise a city. It takes the first of any choice, and fills in any schema."""

    def __init__(self, first=None):
        super().__init__(context_length=200_000)
        self.first, self.model = first, None

    async def generate(self, request):
        self.requests.append(request)
        encode, end, bias = self.model.tokenizer.encode_continuation, min(request.stop_ids), request.sampling.logit_bias
        if allowed := [token for token in bias if bias[token] > 0]:
            ids = [next((token for token in allowed if token in request.stop_ids), allowed[0])]
        elif request.constraint:
            ids = [*encode(json.dumps(fitting(json.loads(request.constraint.source)))), end]
        elif end in bias:  # it may not end its turn, so it ends its thinking
            ids = encode(f"Hm.{self.model.format.reasoning.closer}Well")
        elif self.first and (script := encode(self.first))[: len(request.generated)] == [*request.generated]:
            ids = [*script[len(request.generated) :], end]
        else:
            ids = [*encode("Oslo"), end]
        yield Step(ids[: request.max_tokens], finish="length" if len(ids) > request.max_tokens or allowed else "stop")


def fitting(schema):
    validator = jsonschema.Draft202012Validator(schema)
    return next(filter(validator.is_valid, [VALUES, *VALUES.values(), {}]))


async def answers(monkeypatch, engine, *requests, **model):
    """Each request is a function of the replies so far."""
    replies = []
    async with catalog_of(monkeypatch, {"a": engine}, {"replicas": [replica("a")], **model}) as catalog:
        engine.model = catalog.find("m")
        for request in requests:
            fields = {"messages": QUESTION, "tools": [tool()], "return_token_ids": True, **request(*replies)}
            replies.append(json.loads(encode(await chat(catalog, **fields))))
    return replies


def calls_of(reply):
    calls = reply["choices"][0]["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def next_turn(reply):
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in message["tool_calls"]]
    return {"messages": [*QUESTION, message, *results], "max_tokens": 1}


def repeats(first, second):
    ids = first["prompt_token_ids"] + first["choices"][0]["token_ids"]
    return second["prompt_token_ids"][: len(ids)] == ids


@pytest.mark.slow
async def test_every_published_template_gets_its_call_as_it_will_render_it(monkeypatch, tmp_path):
    misread, changed, once = [], [], {"tool_choice": "required", "parallel_tool_calls": False}
    for name, path in templates().items():
        folder, engine = stand_in_model(tmp_path / name, path.read_text()), Willing()
        first, second = await answers(monkeypatch, engine, lambda: once, next_turn, source=str(folder))
        (choice,), spell = first["choices"], engine.model.tokenizer.spell
        written = spell(choice["token_ids"][:-1]).decode()  # without the end of the turn
        call = written[written.rindex("get_weather", 0, written.index("city")) :]
        misread += [name] * (calls_of(first) != [("get_weather", VALUES)] or bool(choice["message"]["content"]))
        assert "_probe" not in written
        changed += [name] * (call not in spell(second["prompt_token_ids"]).decode())
    assert misread == []
    # These leave out the token that closes a lone call, and the model gets what it was trained on.
    assert [name for name in changed if not re.search("deepseek(v3_v3|.*r1.distill)", name, re.I)] == []


async def test_a_strict_call_that_does_not_fit_is_made_again(monkeypatch):
    engine = Willing('Wait.<tool_call>{"name": "get_weather", "arguments": {"city": 1}}</tool_call>')
    (reply,) = await answers(monkeypatch, engine, lambda: {"tools": [tool("other"), tool(strict=True)]})
    assert (reply["choices"][0]["message"]["content"], calls_of(reply)[0]) == ("Wait.", ("get_weather", VALUES))


async def test_a_strict_call_that_fits_takes_one_request(monkeypatch):
    engine = Willing(f"<tool_call>{json.dumps({'name': 'get_weather', 'arguments': VALUES})}</tool_call>")
    (reply,) = await answers(monkeypatch, engine, lambda: {"tools": [tool(strict=True)]})
    assert (calls_of(reply), len(engine.requests)) == ([("get_weather", VALUES)], 1)


async def test_no_grammar_grows_with_the_number_of_tools(monkeypatch):
    asked = {"tools": [tool(f"tool_{i}") for i in range(512)], "tool_choice": "required", "parallel_tool_calls": False}
    (reply,) = await answers(monkeypatch, engine := Willing(), lambda: asked)
    assert calls_of(reply) == [("tool_0", VALUES)]
    assert [json.loads(it.constraint.source) for it in engine.requests if it.constraint] == [PARAMETERS]


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}, {"properties": {"a": {}}}])
async def test_a_forced_call_invents_no_arguments(monkeypatch, parameters):
    asked = {"tools": [tool(parameters=parameters)], "tool_choice": "required", "parallel_tool_calls": False}
    await answers(monkeypatch, engine := Willing(), lambda: asked)
    (schema,) = [json.loads(it.constraint.source) for it in engine.requests if it.constraint]
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({}) and not validator.is_valid({"invented": 1})


async def test_a_call_that_runs_out_of_room_ends_with_length(monkeypatch):
    (reply,) = await answers(monkeypatch, Willing(), lambda: {"tool_choice": "required", "max_tokens": 20})
    assert (reply["choices"][0]["finish_reason"], calls_of(reply)) == ("length", [])
    assert reply["usage"]["completion_tokens"] == 20


@pytest.fixture(scope="module", params=["transformers", "llama-cpp", "llama-server", "vllm"])
def coder(request):
    entry = {"backend": request.param}
    if request.param == "llama-cpp":
        entry["source"] = str(gguf_file())
    elif request.param != "transformers":
        entry["url"] = request.getfixturevalue(f"{request.param.replace('-', '_')}_url")
    model = {"name": "m", "source": str(model_folder()), "template": str(templates()["Qwen3-Coder"])}
    with gateway(config={"models": [{**model, "replicas": [entry]}]}) as running:
        yield running


@pytest.mark.slow
@shares_vllm
def test_a_real_engine_writes_qwens_syntax_and_the_next_turn_repeats_the_ids(coder):
    from tests.backends.reference import tokenizer

    def post(**fields):
        tools = [tool(), tool("get_time", {"type": "object", "properties": {}})]
        body = {"model": "m", "messages": QUESTION, "tools": tools, "temperature": 0, "return_token_ids": True}
        reply = coder.http.post("/v1/chat/completions", json={**body, "max_tokens": 300, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()

    first = post(tool_choice="required", parallel_tool_calls=False, logprobs=True)
    choice, ((name, arguments),) = first["choices"][0], calls_of(first)
    jsonschema.validate(arguments, PARAMETERS if name == "get_weather" else {"const": {}})
    assert tokenizer().spell(choice["token_ids"]).decode().startswith(f"<tool_call>\n<function={name}>\n")
    assert (choice["finish_reason"], choice["token_ids"][-1]) == ("tool_calls", END)
    assert len(choice["logprobs"]["content"]) == len(choice["token_ids"]) - 1
    assert repeats(first, post(**next_turn(first)))
