"""Stock clients, on the real model."""

import json
import subprocess

import openai
import pytest
from together import Together

from tests.support.engines import shares_served
from tests.support.tools import python_env

pytestmark = [pytest.mark.slow, shares_served]
ASK = {
    "model": "gpt-3.5-turbo",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}
ANSWER = "The capital of France is Paris."

LEGACY = """
import json, sys, openai
openai.api_base, openai.api_key = sys.argv[1], "anything"
history = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": "Knock knock."},
           {"role": "assistant", "content": "Who's there?"}, {"role": "user", "content": "Orange."}]
ask = dict(model="gpt-3.5-turbo", messages=history, temperature=0)
whole = openai.ChatCompletion.create(**ask)["choices"][0]["message"]["content"]
chunks = openai.ChatCompletion.create(**ask, stream=True)
print(json.dumps([whole, "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)]))
"""


def options(served):
    return {"base_url": f"{served.url}/v1", "api_key": "any", "max_retries": 0, "_strict_response_validation": True}


def test_the_sync_client_reads_logprobs_models_and_errors(served):
    with openai.OpenAI(**options(served)) as client:
        choice = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2).choices[0]
        assert choice.message.content == ANSWER
        assert b"".join(bytes(entry.top_logprobs[0].bytes) for entry in choice.logprobs.content) == ANSWER.encode()
        completion = client.completions.create(model=ASK["model"], prompt="1, 2, 3,", temperature=0, max_tokens=2)
        assert completion.choices[0].text == " 4"
        assert all(client.models.retrieve(card.id) == card for card in client.models.list())
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**ASK, top_p=2)
        assert caught.value.param == "top_p"


async def test_the_async_client_streams(served):
    async with openai.AsyncOpenAI(**options(served)) as client:
        stream = await client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert last.usage.completion_tokens == 8


def test_the_legacy_client_holds_a_conversation(served):
    python = python_env("openai-legacy", "openai==0.28.1")
    printed = subprocess.check_output([python, "-c", LEGACY, f"{served.url}/v1"], timeout=300)
    assert json.loads(printed) == ["Orange.", "Orange."]


def test_the_together_client_reads_integer_logprobs_and_echo(served):
    with Together(base_url=served.url, api_key="any") as client:
        reply = client.chat.completions.create(**ASK, logprobs=2, echo=True)
        chunks = list(client.chat.completions.create(**ASK, stream=True))
    logprobs, prompt = reply.choices[0].logprobs, reply.prompt[0]
    assert "".join(logprobs.tokens) == "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert [top[token] for top, token in zip(logprobs.top_logprobs, logprobs.tokens, strict=True)] == (
        logprobs.token_logprobs
    )
    assert "".join(prompt.logprobs.tokens) == prompt.text
    assert len(prompt.logprobs.token_ids) == reply.usage.prompt_tokens
