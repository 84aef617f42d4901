"""What is honoured exactly, and what is adjusted and said so, through a real server."""

import json
from itertools import permutations

import pytest

from tests.support.gateway import gateway, model_on, wait_for
from tokenway.gateway.adjustments import MAX_REPORTED, Adjustment, Adjustments, summarize
from tokenway.gateway.dialects.chat import ChatBody
from tokenway.gateway.dialects.shared.decoding import decode

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HEADER = "x-tokenway-adjusted"
HI, OK = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "OK"}
BODIES = {
    CHAT: {"messages": [HI], "max_tokens": 3, "echo": True},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 3},
    RESPONSES: {"input": [HI], "max_output_tokens": 3},
    MESSAGES: {"messages": [HI], "max_tokens": 3},
}
NOTE = "[image omitted: this model reads only text]"
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:,"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:,"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def strict(fake_engine):
    config = {
        "models": [model_on(fake_engine.url)],
        "clients": {"strict": True},
        "server": {"stored_responses": {"enabled": False}},
    }
    with gateway(config=config) as running:
        yield running


def post(server, path, fields):
    return server.http.post(path, content=json.dumps({"model": "m", **BODIES[path], **fields}))


def gist(reply):
    """What shows that two requests made the same prompt."""
    assert reply.status_code == 200, reply.text
    body = reply.json()
    usage = body["usage"]
    length = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    return length, body.get("prompt"), body.get("choices")


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def chat(arguments="{}", result="sun", *later):
    calling = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [HI, calling, {"role": "tool", "tool_call_id": "a", "content": result}, *later]}


def items(arguments="{}", output="sun", name="f"):
    calling = {"type": "function_call", "call_id": "a", "name": name, "arguments": arguments}
    return {"input": [HI, calling, {"type": "function_call_output", "call_id": "a", "output": output}]}


def blocks(result, *beside, given=None):
    calling = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": given or {}}]}
    return {"messages": [HI, calling, user({"type": "tool_result", "tool_use_id": "a", "content": [result]}, *beside)]}


def built_in(name, output):
    calling = {"type": f"{name}_call", "call_id": "a", "action": {}}
    return {"input": [HI, calling, {"type": f"{name}_call_output", "call_id": "a", "output": output}]}


def says(words):
    return {"messages": [{"role": "user", "content": words}]}


ARGUMENTS = "messages[1].tool_calls[0].function.arguments"
# The route, the field to be named, the request, and the request that it is served as.
ADJUSTED = [
    (CHAT, ARGUMENTS, chat('{"city": "Os'), chat()),
    (CHAT, ARGUMENTS, chat("[1]"), chat()),
    (CHAT, ARGUMENTS, chat('{"a": "\\ud83d"}'), chat('{"a": "\ufffd"}')),
    (CHAT, "messages", says("\ude00 \\ud83d 😀 \\\ud83d"), says("\ufffd \\ud83d 😀 \\\ufffd")),
    (CHAT, "messages[0].content[0]", {"messages": [user(IMAGE_URL), OK, HI]}, {"messages": [user(text(NOTE)), OK, HI]}),
    (CHAT, "messages[0].content[0]", {"messages": [user(IMAGE_URL), HI]}, {"messages": [user(text(NOTE)), HI]}),
    (CHAT, "messages[2].content[0]", chat("{}", [IMAGE_URL]), chat("{}", NOTE)),
    (CHAT, "messages[3].content[0]", chat("{}", "", user(IMAGE_URL)), chat("{}", "", user(text(NOTE)))),
    (CHAT, "messages[1].audio", {"messages": [HI, OK | {"audio": {"id": "a"}}, HI]}, {"messages": [HI, OK, HI]}),
    (CHAT, "tools[1].type", {"tools": [TOOL, {"type": "web_search"}]}, {"tools": [TOOL]}),
    (CHAT, "web_search_options", {"web_search_options": {}}, {}),
    (CHAT, "verbosity", {"verbosity": "high"}, {}),
    (RESPONSES, "input[1].arguments", items("["), items()),
    (RESPONSES, "input[2].output[0]", items(output=[INPUT_IMAGE]), items(output=NOTE)),
    (
        RESPONSES,
        "input[2].output",
        built_in("computer", {"type": "computer_screenshot"}),
        items("{}", NOTE, "computer"),
    ),
    (RESPONSES, "input[0].type", {"input": [{"type": "web_search_call", "action": {"query": "a"}}, HI]}, {}),
    (RESPONSES, "input[0].type", {"input": [{"type": "mcp_list_tools", "tools": [{"name": "a"}]}, HI]}, {}),
    (RESPONSES, "input[0]", {"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, HI]}, {}),
    (RESPONSES, "tools[0].type", {"tools": [{"type": "web_search"}]}, {}),
    (RESPONSES, "tools[0].type", {"tools": [{"type": "tool_search"}]}, {}),
    (RESPONSES, "text.verbosity", {"text": {"verbosity": "low"}}, {}),
    (RESPONSES, "truncation", {"truncation": "auto"}, {}),
    (RESPONSES, "context_management", {"context_management": [{"type": "compaction"}]}, {}),
    (MESSAGES, "messages[2].content[0].content[0]", blocks(IMAGE), blocks(text(NOTE))),
    (MESSAGES, "messages[2].content[1]", blocks(text("a"), IMAGE), blocks(text("a"), text(NOTE))),
    (MESSAGES, "messages[1].content[0].input", blocks(text("a"), given='{"cut'), blocks(text("a"))),
    (
        MESSAGES,
        "messages[1].content[0]",
        {"messages": [HI, OK | {"content": [{"type": "web_fetch_tool_result", "content": {}}, text("OK")]}, HI]},
        {"messages": [HI, OK, HI]},
    ),
    (MESSAGES, "tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, {}),
    (MESSAGES, "mcp_servers", {"mcp_servers": [{}]}, {}),
    (MESSAGES, "context_management", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, {}),
]
OLDER_CALL = [
    HI,
    {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
    {"role": "function", "name": "f", "content": "sun"},
]
ONLY_F = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
HONOURED = [
    (CHAT, chat(None), chat()),
    (CHAT, chat({"a": 1}), chat('{"a": 1}')),
    (CHAT, chat("{}", None), chat("{}", "")),
    (CHAT, {"messages": OLDER_CALL}, chat()),
    (CHAT, {"functions": [FUNCTION]}, {"tools": [TOOL], "parallel_tool_calls": False}),
    (CHAT, {"tools": [TOOL, {"function": {"name": "g"}}], "tool_choice": ONLY_F}, {"tools": [TOOL]}),
    (CHAT, {"max_tokens": 3.0, "top_k": 40.0, "n": 1.0}, {"top_k": 40}),
    (CHAT, says(" a" * 8150) | {"max_tokens": -1}, says(" a" * 8150) | {"max_tokens": None}),
    (CHAT, {"model": None}, {}),
    (COMPLETIONS, {"n": 2, "best_of": 2}, {"n": 2}),
    (RESPONSES, {"model": None, "max_output_tokens": 3.0}, {}),
    (RESPONSES, items({"a": 1}, None), items('{"a": 1}', "")),
    (RESPONSES, built_in("shell", [{"stdout": "a", "stderr": "b"}]), items("{}", "ab", "shell")),
    (MESSAGES, {"model": None, "max_tokens": 3.0}, {}),
    (MESSAGES, blocks({"type": "tool_reference", "tool_name": "g"}), blocks(text("This tool can now be called: g"))),
    (MESSAGES, {"messages": [user({"type": "document", "source": {"type": "text", "data": "Hi"}})]}, {}),
    (MESSAGES, blocks({"type": "search_result", "source": "a", "content": [text("b")]}), blocks(text("a\nb"))),
]


@pytest.mark.parametrize(("path", "field", "fields", "twin"), ADJUSTED, ids=[case[1] for case in ADJUSTED])
def test_an_adjustment_is_named_and_under_strict_refused(relay, strict, path, field, fields, twin):
    adjusted, plain = post(relay, path, fields), post(relay, path, twin)
    assert gist(adjusted) == gist(plain)
    assert (adjusted.headers[HEADER], plain.headers.get(HEADER)) == (field, None)
    assert post(relay, path, fields | {"stream": True}).headers[HEADER] == field
    refused = post(strict, path, fields)
    error = refused.json()["error"]
    assert (refused.status_code, error["param"], error["code"]) == (400, field, "unsupported")


@pytest.mark.parametrize(("path", "fields", "twin"), HONOURED)
def test_another_spelling_is_honoured_even_under_strict(strict, path, fields, twin):
    assert gist(post(strict, path, fields)) == gist(post(strict, path, twin))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [HI, OK, user(IMAGE_URL), {"role": "system", "content": "Be brief."}]}),
        (RESPONSES, {"input": [HI, OK, user(INPUT_IMAGE)]}),
        (MESSAGES, {"messages": [user(IMAGE), OK]}),
    ],
)
def test_an_image_that_the_user_has_just_sent_is_refused(relay, path, fields):
    assert "text only" in post(relay, path, fields).json()["error"]["message"]


@pytest.mark.parametrize("fields", [*permutations([("max_tokens", 40.0), ("stream", "true"), ("top_k", 3.0)])])
def test_a_whole_float_excuses_no_other_field_whatever_their_order(relay, fields):
    reply = relay.http.post(CHAT, json={"messages": [HI], **dict(fields)})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "stream")


@pytest.mark.parametrize("value", [40.5, 1e300, "40"])
def test_only_a_whole_float_stands_for_an_integer(relay, value):
    reply = relay.http.post(CHAT, json={"messages": [HI], "top_k": 3.0, "max_tokens": value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "max_tokens")


def test_a_whole_float_in_free_form_json_stays_a_float():
    raw = json.dumps({"messages": [HI], "max_tokens": 40.0, "chat_template_kwargs": {"scale": 1.0}}).encode()
    body = decode(raw, ChatBody, Adjustments())
    assert (repr(body.max_tokens), repr(body.chat_template_kwargs["scale"])) == ("40", "1.0")


def test_many_alike_are_one_in_the_header_the_log_and_the_metric(relay):
    def counted():
        series = 'tokenway_adjustments_total{kind="media",model="m"} '
        lines = relay.http.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(series)) for line in lines if line.startswith(series))

    def logged():
        return [json.loads(line) for line in relay.output.splitlines() if reply.headers["x-request-id"] in line]

    before = counted()
    reply = post(relay, CHAT, {"messages": [user(*[{"type": "a secret"}] * 100), OK, HI], "verbosity": "low"})
    assert reply.headers[HEADER] == "verbosity, messages[0].content[0]"
    assert wait_for(logged)[0]["adjusted"] == ["verbosity: verbosity", "messages[0].content[0]: media"]
    assert counted() == before + 1


def test_a_summary_is_short_plain_and_in_the_clients_names():
    fields = ["max_tokens", "a\r\nb", *(f"field{i}" for i in range(100))]
    summary = summarize([Adjustment(field, "schema", "") for field in fields], {"max_tokens": "max_output_tokens"})
    assert ([each.field for each in summary[:2]], len(summary)) == (["max_output_tokens", "schema"], MAX_REPORTED)


def test_with_storage_off_nothing_is_kept(strict):
    reply = post(strict, RESPONSES, {}).json()
    assert (reply["store"], strict.http.get(f"{RESPONSES}/{reply['id']}").status_code) == (False, 404)
    assert "stores nothing" in post(strict, RESPONSES, {"previous_response_id": reply["id"]}).json()["error"]["message"]
    assert post(strict, RESPONSES, {"store": True}).json()["error"]["param"] == "store"
