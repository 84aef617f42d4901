"""Stock clients against the test model. It is too small to choose well, so every call here is a forced one."""

import json
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest

from tests.agents.frameworks import MODEL, QUESTION, Capital
from tests.support.engines import shares_served
from tests.support.tools import python_env

pytestmark = [pytest.mark.slow, shares_served]

MESSAGES = [{"role": "user", "content": QUESTION}]
PARIS = Capital(city="Paris")


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        yield client


def test_openai_parses_into_a_pydantic_model(client):
    chat = client.chat.completions.parse(model=MODEL, messages=MESSAGES, response_format=Capital, temperature=0)
    response = client.responses.parse(model=MODEL, input=QUESTION, text_format=Capital, temperature=0)
    assert chat.choices[0].message.parsed == response.output_parsed == PARIS


def test_openais_chat_stream_helper_gathers_a_call(client):
    tools, choice = [openai.pydantic_function_tool(Capital)], {"type": "function", "function": {"name": "Capital"}}
    with client.chat.completions.stream(
        model=MODEL, messages=MESSAGES, tools=tools, tool_choice=choice, temperature=0
    ) as stream:
        done = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
        (final,) = stream.get_final_completion().choices
    assert done == [call.function.parsed_arguments for call in final.message.tool_calls] == [PARIS]
    assert final.finish_reason == "tool_calls"


def test_openais_responses_stream_helper_gathers_text(client):
    with client.responses.stream(model=MODEL, input=QUESTION, text_format=Capital, temperature=0) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert len(snapshots) > 1
    assert (final.output_text, final.output_parsed) == (snapshots[-1], PARIS)


def test_anthropic_streams_a_call_and_sends_its_result(served):
    tools = [{"name": "capital", "input_schema": Capital.model_json_schema()}]
    asked = {"model": MODEL, "messages": MESSAGES, "tools": tools, "tool_choice": {"type": "tool", "name": "capital"}}
    with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
        with client.messages.stream(**asked, max_tokens=40, extra_body={"temperature": 0}) as stream:
            snapshots = [event.snapshot for event in stream if event.type == "input_json"]
            message = stream.get_final_message()
        (call,) = message.content
        assert (message.stop_reason, call.input, snapshots[-1]) == ("tool_use", {"city": "Paris"}, call.input)
        counted = client.messages.count_tokens(**asked).input_tokens
        assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Right."}
        history = [*MESSAGES, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        usage = client.messages.create(model=MODEL, messages=history, tools=tools, max_tokens=1).usage
        assert usage.cache_read_input_tokens >= counted


def run_framework(served, name):
    python = python_env("agents", "langchain-openai==1.8.11", "openai-agents==0.28.0")
    # Nothing is inherited, so no proxy or tracing service that the developer has set up is called.
    environment = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    command = [python, "-I", Path(__file__).with_name("frameworks.py"), f"{served.url}/v1", name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.outside
def test_langchain_gets_structured_output_and_calls_through_both_apis(served):
    expected = {"structured": "Paris", "calls": [["Capital", {"city": "Paris"}]], "answered": True}
    assert run_framework(served, "langchain") == {"chat": expected, "responses": expected}


@pytest.mark.outside
def test_an_agent_calls_its_tool_and_then_answers_in_its_format(served):
    assert run_framework(served, "openai_agents") == {"visited": ["Paris"], "answer": "Paris"}
