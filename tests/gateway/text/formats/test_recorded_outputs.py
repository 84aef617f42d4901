"""The outputs that the `canitoolcall` project has recorded, with what it expects a server to make of them."""

import json
from functools import cache

import pytest

from tests.gateway.text.formats.parsing import Speaker
from tests.support.published_templates import packages, stand_in_model, templates
from tokenway.gateway.core.generating.loops import LEAST_TOKENS, ends_in_loop
from tokenway.gateway.schema import Tool, Toolset

pytestmark = pytest.mark.slow

# The start of a model's name, and its template or that of its nearest relative. The formats are found, not named.
TEMPLATES = {
    "gpt-oss": "openai-gpt-oss-120b",
    "gemma-4": "google-gemma-4-31B-it",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3-": "Qwen-Qwen3-0.6B",
    "Qwen3.": "Qwen3.5-4B",
    "GLM-4.5": "GLM-4.6",
    "GLM-": "GLM-4.7-Flash",
    "Llama-3": "meta-llama-Llama-3.3-70B-Instruct",
    "Kimi-K3": "Kimi-K3",
    "Kimi-K2": "Kimi-K2-Thinking",
    "DeepSeek-V3-": "deepseekv3",
    "DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4-": "deepseek-ai-DeepSeek-V4",
    "DeepSeek-V4.1": "deepseekv4_1_flash",
    "Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small": "Mistral-Small-3.2-24B-Instruct-2506",
    "Magistral-Small-2506": "Mistral-Small-3.2-24B-Instruct-2506",
    "Devstral": "unsloth-mistral-Devstral-Small-2507",
    "M": "mistralai-Ministral-3-14B-Reasoning-2512",
}
PAST_THE_END = "it goes on after <|call|>, which ends the turn"
MISSES = {
    "gpt-oss/vllm-call-then-final": PAST_THE_END,
    "gpt-oss/vllm-sequential-calls": PAST_THE_END,
    "kimi/k2i-vllm-noise-between-markers": "text between the markers is content here; they drop it",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def speaker(model):
        name = next((name for start, name in TEMPLATES.items() if model.startswith(start)), None)
        folder = stand_in_model(tmp_path_factory.mktemp("model"), templates()[name or "llama3"].read_text())
        return Speaker(folder, tool_format=None if name else "pythonic")  # no package has Llama 4's template

    def outcome(record, family):
        model = record["models"][0]
        reference = next((it for it in family["reference_models"] if it["repo"] == model), {})
        prompt = record.get("generation_prompt", reference.get("default_generation_prompt", ""))
        tools = [tool["function"] for tool in record["tools"]]
        toolset = Toolset([Tool(it["name"], parameters=it.get("parameters")) for it in tools])
        reader = speaker(model.split("/")[1])
        text = record["raw_output"]
        if any("marker-in" in tag for tag in record["tags"]):  # its recorded ids spell these as ordinary text
            for end in reader.format.end_ids:
                token = reader.tokenizer.spell([end]).decode()
                text = text.replace(token, reader.tokenizer.controls.mask(token))
        return record, reader.read(reader.tokenizer.encode(text), toolset, prompt)

    return [
        outcome(json.loads(line), json.loads(path.with_name("family.json").read_text()))
        for path in (packages() / "canitoolcall/_data/fixtures").glob("*/*.jsonl")
        for line in path.read_text().split("\n")
        if line
    ]


def test_each_is_read_as_expected_or_has_a_reason(outcomes):
    """White space around content and reasoning is left open, as in that project's own comparison."""
    expected, read = {}, {}
    for record, choice in outcomes:
        if wanted := record.get("expected"):
            texts = [(wanted.get(key) or "").strip() for key in ("reasoning_content", "content")]
            expected[record["id"]] = *texts, [(call["name"], call["arguments"]) for call in wanted["tool_calls"]]
            calls = [(call.name, json.loads(call.arguments)) for call in choice.calls]
            read[record["id"]] = choice.reasoning.strip(), choice.content.strip(), calls
    misses = {id: (read[id], expected[id]) for id in expected if read[id] != expected[id]}
    assert len(expected) == 434
    assert misses.keys() == MISSES.keys(), misses
    assert len(expected) - len(MISSES) >= 430


def test_a_broken_output_gives_no_broken_call(outcomes):
    broken = [choice for record, choice in outcomes if "expected_error" in record]
    assert len(broken) == 35
    assert all(isinstance(json.loads(call.arguments), dict) for choice in broken for call in choice.calls)


def test_no_recorded_output_counts_as_a_loop(outcomes):
    for _, choice in outcomes:
        assert not any(ends_in_loop(choice.ids[:end]) for end in range(LEAST_TOKENS, len(choice.ids) + 1, 8))
