import json
import re
import subprocess

import httpx
import jsonschema
import pytest

from tests.support.engines import MODEL, RERANK_MODEL
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway
from tests.support.tools import python_env
from tests.system.company import ADMIN, company_config, issue
from tokenway.gateway.edge.api.openapi import document
from tokenway.gateway.edge.api.routes import API

SIZES = ("n", "max_tokens", "max_completion_tokens", "max_output_tokens")
MODEL_ROUTES = [route for route in API if route.body and not route.path.startswith("/admin")]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def tools():
    """Schemathesis pins jsonschema-rs, which the gateway uses too, so it has an environment of its own."""
    return python_env("schemathesis", "schemathesis==4.32.5", "openapi-spec-validator==0.9.0").parent


@pytest.fixture(scope="module")
def faked():
    with fake_vllm_process(0, "--context-length", "512") as engine:
        model = {"source": MODEL, "replicas": [{"backend": "vllm", "url": engine.url, "served_name": MODEL}]}
        models = [{"name": "m", "defaults": {"max_tokens": 4}, **model}, {"name": "e", "embeddings": True, **model}]
        with gateway(config={"models": [*models, {"name": "r", "source": RERANK_MODEL}]}) as running:
            yield running


def fits(value, path, *part):
    described = document(API)
    schema = described["paths"][path]["post"]
    for key in (*part, "content", "application/json", "schema"):
        schema = schema[key]
    return jsonschema.Draft202012Validator({**schema, "components": described["components"]}).is_valid(value)


def steered(text, model, embedding_model, rerank_model):
    """The description narrowed to real models, real ids and short answers, so that requests get as far as an engine."""

    def narrow(node):
        if node == {"type": "integer"}:
            return node | {"minimum": 0, "maximum": 49_151}
        if node == {"type": "string"}:
            return node | {"minLength": 1}
        return {"minItems": 1, **node} if node.get("type") == "array" else node

    described = json.loads(text)
    schemas = described["components"]["schemas"]
    # Replies are checked against these schemas too, so requests get narrowed copies of their own.
    copies = json.loads(json.dumps(schemas).replace("/schemas/", "/schemas/Steered"), object_hook=narrow)
    schemas |= {f"Steered{name}": schema for name, schema in copies.items()}
    small = {"type": "integer", "minimum": 1, "maximum": 3}
    for route in MODEL_ROUTES:
        reference = described["paths"][route.path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        body = copies[reference["$ref"].rpartition("/")[2]]
        reference["$ref"] = reference["$ref"].replace("/schemas/", "/schemas/Steered")
        fields = body["properties"]
        fields |= {name: small for name in SIZES if name in fields and name not in getattr(route.body, "REFUSED", ())}
        by_route = {"embeddings": embedding_model, "rerank": rerank_model}
        fields["model"] = {"const": by_route.get(route.path.rpartition("/")[2], model)}
        body["required"] = sorted({"model", *body["required"], *fields.keys() & {"messages", "input"}})
    copies["MessageBody"]["required"].append("content")
    copies["ContentPart"]["properties"]["type"] = {"const": "text"}
    copies["ContentPart"]["required"].append("text")
    return described


def fuzz(tools, described, url, folder, *options):
    """Fails on a 5xx or on a reply that the description does not cover. Returns the paths that answered 200."""
    (folder / "openapi.json").write_text(json.dumps(described))
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [tools / "schemathesis", "run", "openapi.json", "--url", url, "--checks", checks, "--seed", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120", "--phases", "fuzzing", *options]
    command += ["--report", "har", "--report-har-path", "run.har"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    entries = json.loads((folder / "run.har").read_text())["log"]["entries"]
    return {httpx.URL(entry["request"]["url"]).path for entry in entries if entry["response"]["status"] == 200}


def test_every_route_is_described():
    assert set(document(API)["paths"]) == {route.name for route in API} | {"/health", "/ready"}


def test_every_reference_has_its_schema():
    described = document(API)
    references = set(re.findall(r'"\$ref": "(.*?)"', json.dumps(described)))
    assert references == {f"#/components/schemas/{name}" for name in described["components"]["schemas"]}


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        ({"temperature": None, "logprobs": 20, "logit_bias": {"7": 1}, "best_of": 1, "unknown": 1}, True),
        ({"logprobs": 21}, False),
        ({"messages": []}, False),
        ({"logit_bias": {"seven": 1}}, False),
        ({"use_beam_search": True}, False),
        ({"structured_outputs": {"unknown": 1}}, False),
    ],
)
def test_a_body_is_described_with_its_limits_and_refusals(fields, valid):
    assert fits(CHAT | fields, "/v1/chat/completions", "requestBody") is valid


@pytest.mark.slow
@pytest.mark.parametrize("logprobs", [True, 2])
def test_both_shapes_of_logprobs_fit_the_description(faked, logprobs):
    body = CHAT | {"logprobs": logprobs, "top_logprobs": 2, "echo": True, "return_token_ids": True}
    reply = faked.http.post("/v1/chat/completions", json=body).json()
    assert fits(reply, "/v1/chat/completions", "responses", "200")
    reply["choices"][0]["logprobs"] = {}
    assert not fits(reply, "/v1/chat/completions", "responses", "200")


@pytest.mark.outside
def test_it_is_valid_openapi(faked, tools):
    described = faked.http.get("/openapi.json").content
    subprocess.run([tools / "openapi-spec-validator", "--schema", "3.1", "-"], input=described, check=True)


@pytest.mark.outside
def test_made_up_requests_reach_every_route_and_none_gives_a_500(faked, tools, tmp_path):
    described = steered(faked.http.get("/openapi.json").text, "m", "e", "r")
    answered = fuzz(tools, described, faked.url, tmp_path, "--mode", "positive", "--max-examples", "15")
    assert answered >= {route.path for route in MODEL_ROUTES}


@pytest.mark.outside
def test_no_request_that_breaks_the_description_gives_a_500(faked, tools, tmp_path):
    described = faked.http.get("/openapi.json").json()
    fuzz(tools, described, faked.url, tmp_path, "--mode", "negative", "--max-examples", "5")


@pytest.mark.outside
def test_no_made_up_request_of_an_admin_gives_a_500(tools, tmp_path):
    with fake_vllm_process(0) as engine, gateway(config=company_config(engine, str(tmp_path / "t.db"))) as server:
        issue(server, "web")
        options = ["--header", f"authorization: Bearer {ADMIN}", "--include-path-regex", "/admin|/usage|/key"]
        described = document(API)
        for path in "/admin/keys/{name}", "/admin/keys/{name}/rotate":
            for operation in filter(lambda each: "requestBody" in each, described["paths"][path].values()):
                operation["parameters"][0]["schema"] = {"const": "web"}
        answered = fuzz(tools, described, server.url, tmp_path, *options, "--max-examples", "40")
    assert answered >= {"/admin/keys/web", "/admin/keys/web/rotate", "/admin/teams"}
