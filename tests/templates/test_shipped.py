import pytest
from jinja2 import TemplateError

from tokenway.gateway.text.formats.template import load_template, shipped_templates

CONVERSATION = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello"), ("user", " Why?")]

# The conversation's text, and what the generation prompt adds to it.
GOLDEN = {
    "chatml": (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi <|im_end|>\n"
        "<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\n Why?<|im_end|>\n",
        "<|im_start|>assistant\n",
    ),
    "gemma": (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n",
        "<start_of_turn>model\n",
    ),
    "llama2": ("<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Why? [/INST]", ""),
    "llama3": (
        "<s><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nHello<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nWhy?<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "mistral": ("<s>[INST] Be brief.\n\nHi  [/INST] Hello</s>[INST]  Why? [/INST]", ""),
    "phi": (
        "<|system|>\nBe brief.<|end|>\n<|user|>\nHi <|end|>\n<|assistant|>\nHello<|end|>\n<|user|>\n Why?<|end|>\n",
        "<|assistant|>\n",
    ),
    "zephyr": (
        "<|system|>\nBe brief.</s>\n<|user|>\nHi </s>\n<|assistant|>\nHello</s>\n<|user|>\n Why?</s>\n",
        "<|assistant|>\n",
    ),
}


def render(name, turns, add_generation_prompt=True):
    messages = [{"role": role, "content": content} for role, content in turns]
    return load_template(name).render(
        {"messages": messages, "add_generation_prompt": add_generation_prompt, "bos_token": "<s>", "eos_token": "</s>"}
    )


@pytest.mark.parametrize("name", shipped_templates())
def test_a_conversation_renders_in_its_familys_format(name):
    text, generation_prompt = GOLDEN[name]
    assert render(name, CONVERSATION) == text + generation_prompt
    assert render(name, CONVERSATION, add_generation_prompt=False) == text + ("</s>" if name == "phi" else "")


def test_mistral_keeps_a_messages_white_space():
    assert render("mistral", [("user", "but why?\n\n\n")]) == "<s>[INST] but why?\n\n\n [/INST]"


def test_no_system_message_is_made_up():
    assert render("llama2", [("user", "Hi")]) == "<s>[INST] Hi [/INST]"
    assert render("gemma", [("user", "Hi")]) == "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


@pytest.mark.parametrize("name", shipped_templates())
def test_a_tool_message_is_refused_and_not_dropped(name):
    with pytest.raises(TemplateError, match="user and assistant text"):
        render(name, [("user", "Hi"), ("tool", "42")])


@pytest.mark.parametrize("name", ["gemma", "llama2", "mistral"])
@pytest.mark.parametrize("roles", ["system", "assistant", "user user", "user system user"])
def test_an_order_of_turns_that_the_format_lacks_is_refused(name, roles):
    with pytest.raises(TemplateError, match="system message"):
        render(name, [(role, "Hi") for role in roles.split()])
