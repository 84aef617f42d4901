import pytest

from tests.gateway.text.parsing import CallParser
from tests.support.engines import converter
from tokenway.gateway.schema import Tool, Toolset
from tokenway.gateway.text.formats.template import ChatTemplate
from tokenway.gateway.text.formats.tool_formats import TOOL_FORMATS, detect_tool_format

FAMILIES = {
    "hermes": "Bielik MiMo NousResearch Qwen-Q Reka ibm-granite-granite-4",
    "llama3": "meta-llama",
    "mistral": "Mistral mistralai unsloth-mistral",
}


def published_templates():
    return {path.name: path.read_text() for path in (converter().parent / "models/templates").glob("*.jinja")}


@pytest.mark.slow
def test_of_all_published_templates_only_the_known_families_are_detected():
    templates = published_templates()
    assert "Qwen3-Coder.jinja" in templates
    for name, source in templates.items():
        family = next((family for family, starts in FAMILIES.items() if name.startswith(tuple(starts.split()))), "")
        assert detect_tool_format(source) is TOOL_FORMATS.get(family), name


@pytest.mark.slow
def test_the_call_that_a_detected_template_writes_is_read_back():
    arguments = {"city": 'Oslo "N"'}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
    for name, source in published_templates().items():
        if format := detect_tool_format(source):
            call = {"id": format.new_id(), "type": "function", "function": {"name": "f", "arguments": arguments}}
            messages = [{"role": "user", "content": "§"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
            text = ChatTemplate(source).render({"messages": messages, "tools": tools, "bos_token": "", "eos_token": ""})
            reply = text.rpartition("§")[2].rpartition("<|end_header_id|>")[2]
            _, calls = CallParser(format, Toolset([Tool("f")])).feed(reply)
            assert [(call.name, call.arguments) for call in calls] == [("f", r'{"city": "Oslo \"N\""}')], name


def test_mistral_gets_ids_of_nine_letters_and_digits_that_stay_paired():
    format = TOOL_FORMATS["mistral"]
    originals = ["", "call_1", "call_2", "ééééééééé", "call_1234", format.new_id(), format.new_id()]
    ids = [format.prompt_id(original) for original in originals]
    assert all(len(id) == 9 and id.isascii() and id.isalnum() for id in ids)
    assert len(set(ids)) == len(ids)
    assert ids == [format.prompt_id(original) for original in originals]
    assert ids[-1] == originals[-1]


def test_other_families_keep_the_clients_id():
    assert TOOL_FORMATS["hermes"].prompt_id("toolu_01") == "toolu_01"
