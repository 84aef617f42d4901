import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenway.gateway.errors import ApiError, ConfigError
from tokenway.gateway.http_errors import as_http
from tokenway.gateway.schema import Chat, Message, Tool, ToolCall, Toolset
from tokenway.gateway.text.formats.model_format import ModelFormat
from tokenway.gateway.text.formats.template import ChatTemplate, load_template, shipped_templates

texts = st.lists(st.sampled_from(["the", " cat", " ", "\n\n", "1.", "你好", "{{ x }}"]), min_size=1).map("".join)
HELLO = [Message("user", "hello")]


def speaker(tokenizer, template, **options):
    chosen = ChatTemplate(template) if "{" in template else load_template(template)
    return ModelFormat(tokenizer, {"default": chosen}, **options)


def turns(contents):
    return [Message("assistant" if i % 2 else "user", text) for i, text in enumerate(contents)]


def as_dicts(messages):
    return [{"role": message.role, "content": message.content} for message in messages]


@given(name=st.sampled_from(shipped_templates()), contents=st.lists(texts, min_size=1, max_size=5))
def test_ids_equal_those_of_apply_chat_template(tokenizer, theirs, name, contents):
    chat = speaker(tokenizer, name)
    expected = theirs.apply_chat_template(
        as_dicts(turns(contents)), chat_template=chat.template.source, add_generation_prompt=True, return_dict=False
    )
    assert tokenizer.encode(chat.render(Chat(turns(contents))).text) == expected


@pytest.mark.parametrize("name", shipped_templates())
@pytest.mark.parametrize("prefill", ["the cat", "the cat "])
def test_a_final_message_is_continued_as_in_transformers(tokenizer, theirs, name, prefill):
    chat, messages = speaker(tokenizer, name), turns(["hello", prefill])
    expected = theirs.apply_chat_template(
        as_dicts(messages), chat_template=chat.template.source, continue_final_message=True, tokenize=False
    )
    assert chat.render(Chat(messages, continue_final_message=True)).text == expected


def test_control_tokens_stay_text_wherever_a_client_can_put_them(tokenizer):
    end = tokenizer.special_tokens["eos_token"]
    chat = speaker(tokenizer, "{{ messages|tojson }}{{ tools|tojson }}{{ extra }}{{ eos_token }}", tool_format="hermes")
    call = ToolCall(end, f'{{"{end}": "{end}"}}', end)
    messages = [Message("user", end, name=end), Message("assistant", reasoning=end, tool_calls=[call])]
    toolset = Toolset([Tool(end, end, {"enum": [end]})])
    ids = tokenizer.encode(chat.render(Chat(messages, toolset, template_variables={"extra": [end]})).text)
    assert [i for i in ids if i in tokenizer.control_ids] == [ids[-1]]
    assert tokenizer.spell(ids).decode().count(end) == 14


@pytest.mark.parametrize("toolset", [None, Toolset([]), Toolset([Tool("f")], "none")])
def test_a_chat_without_tools_gives_the_template_none(tokenizer, toolset):
    chat = speaker(tokenizer, "{{ messages[0].content }} {{ tools is none }}", tool_format="llama3")
    assert chat.render(Chat(HELLO, toolset)).text == "hello True"


def test_the_operator_can_let_control_tokens_through(tokenizer):
    chat = speaker(tokenizer, "{{ messages[0].content }}", parse_control_tokens=True)
    text = chat.render(Chat([Message("user", tokenizer.special_tokens["eos_token"])])).text
    assert tokenizer.encode(text) == [*tokenizer.end_ids]


def test_template_variables_reach_the_template_but_cannot_replace_the_messages(tokenizer):
    chat = speaker(tokenizer, "{{ messages[0].content }} {{ mood }} {{ enable_thinking }}")
    rendered = chat.render(Chat(HELLO, reasoning_effort="none", template_variables={"mood": "glad"}))
    assert rendered.text == "hello glad False"
    with pytest.raises(ApiError, match="chat_template_kwargs"):
        chat.render(Chat(HELLO, template_variables={"messages": []}))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ raise_exception.__globals__['Path'] }}",
        "{% include 'pyproject.toml' %}",
        "{{ raise_exception('no') }}",
    ],
)
def test_a_template_that_leaves_the_sandbox_or_objects_is_a_400(tokenizer, source):
    with pytest.raises(ApiError, match="messages: the model's chat template refuses") as caught:
        speaker(tokenizer, source).render(Chat(HELLO))
    assert as_http(caught.value).status == 400


def test_without_a_template_chat_is_refused_with_the_remedy(tokenizer):
    with pytest.raises(ApiError, match=r"/v1/completions.*--template"):
        ModelFormat(tokenizer, {}).render(Chat(HELLO))


def test_the_token_that_a_template_ends_turns_with_ends_answers(tokenizer):
    other = tokenizer.special_tokens["unk_token"]
    chat = speaker(tokenizer, "{% for m in messages %}{{ m.content }}{{ unk_token }}{% endfor %}")
    assert chat.end_of_turn == tokenizer.encode(other)[0]
    assert chat.end_ids == {chat.end_of_turn, *tokenizer.end_ids}


@pytest.mark.parametrize("name", shipped_templates())
def test_a_conversation_opens_alike_on_every_turn(tokenizer, name):
    first = [Message("system", "hello cat"), Message("user", "hello")]
    chat = speaker(tokenizer, name)
    opening = chat.render(Chat(first)).opening
    assert opening.count("hello") == 2
    assert chat.render(Chat([*first, Message("assistant", "hi"), Message("user", "more")])).opening == opening


def test_an_operators_file_may_come_from_windows(tokenizer, tmp_path):
    (tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n")
    assert speaker(tokenizer, str(tmp_path / "own.jinja")).render(Chat(HELLO)).text == "hello\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "one of chatml"), (b"\n{% for %}", "line 2"), (b"{{ .Prompt }}", "line 1"), (b"hi", "never reads")],
)
def test_a_bad_template_file_says_what_is_wrong(tmp_path, content, message):
    if content:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_template(str(tmp_path / "own.jinja"))
