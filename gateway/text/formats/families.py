"""The formats that are known by name. Where several would fit a template, the first in its table is taken."""

from typing import Any

from msgspec.structs import replace

from tokenway.gateway.text.formats.syntax import CallFormat, CallSyntax, ReasoningFormat


def _each_between(opener: str, closer: str, call: str = "{object}", **more: Any) -> CallSyntax:
    """Every call has its own opener and closer."""
    return CallSyntax(begin=opener, call=call, between=f"{closer}\n{opener}", end=closer, **more)


def _listed(opener: str, closer: str = "", call: str = "{object}", **more: Any) -> CallSyntax:
    return CallSyntax(begin=f"{opener}[", call=call, between=", ", end=f"]{closer}", **more)


def _objects(opener: str, closer: str) -> tuple[CallSyntax, ...]:
    return _listed(opener, closer), _each_between(f"{opener}\n", f"\n{closer}")


def _tagged(begin: str, call: str, argument: str, end: str, between: str = "\n") -> CallSyntax:
    return CallSyntax(begin=begin, call=call, between=between, end=end, arguments="tags", argument=argument)


def _dsml(section: str, space: str = "") -> CallSyntax:
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    return _tagged(
        f"<｜DSML｜{space}{section}>\n",
        f'<{invoke} name="{{name}}">\n{{arguments}}</{invoke}>',
        f'<{parameter} name="{{key}}" string="{{type}}">{{value}}</{parameter}>\n',
        f"\n</｜DSML｜{space}{section}>",
    )


def _self_closing(syntax: CallSyntax) -> CallSyntax:
    """A call without arguments, as one empty XML element."""
    return replace(syntax, call=syntax.call.partition('">')[0] + '"{arguments}/>')


def _harmony(recipient: str) -> tuple[CallSyntax, ...]:
    headers = (f" to={recipient}<|channel|>{{any}}", f"<|channel|>{{any}} to={recipient}{{any}}")
    between = f"<|call|>{_HARMONY_JOINT}"
    return tuple(CallSyntax(call=f"{it}<|message|>{{arguments}}", between=between, at_start=True) for it in headers)


def _hunyuan(suffix: str) -> CallSyntax:
    return _tagged(
        f"<tool_calls{suffix}>\n",
        f"<tool_call{suffix}>{{name}}<tool_sep{suffix}>\n{{arguments}}</tool_call{suffix}>",
        f"<arg_key{suffix}>{{key}}</arg_key{suffix}>\n<arg_value{suffix}>{{value}}</arg_value{suffix}>\n",
        f"\n</tool_calls{suffix}>",
    )


def _deepseek(call: str) -> CallSyntax:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return CallSyntax(begin="<｜tool▁calls▁begin｜>", call=call, end="<｜tool▁calls▁end｜>")


def _kimi(name: str) -> CallSyntax:
    call = f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{{arguments}}<|tool_call_end|>"
    return CallSyntax(begin="<|tool_calls_section_begin|>", call=call, end="<|tool_calls_section_end|>")


_FUNCTION = "<function={name}>\n{arguments}</function>"
_QWEN_XML = _each_between(
    "<tool_call>\n",
    "\n</tool_call>",
    _FUNCTION,
    arguments="tags",
    argument="<parameter={key}>\n{value}\n</parameter>\n",
)
_PYTHON: dict[str, Any] = {"call": "{name}({arguments})", "arguments": "python"}
_LLAMA = CallSyntax(between="; ", keys=("name", "parameters"), at_start=True)
_HARMONY_JOINT = "<|start|>assistant"
_M3 = "]<]minimax[>["
_HERMES = _objects("<tool_call>", "</tool_call>")[::-1]
_DSML = _dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", " ")

CALL_FORMATS: dict[str, CallFormat] = {
    "qwen-xml": CallFormat(
        (_QWEN_XML, replace(_QWEN_XML, begin="", between="\n")), r"<tool_call>.{0,9}<function=", slips=_HERMES
    ),
    "seed-xml": CallFormat(
        (
            _each_between(
                "<seed:tool_call>\n",
                "\n</seed:tool_call>",
                _FUNCTION,
                arguments="tags",
                argument="<parameter={key}>{value}</parameter>\n",
            ),
        )
    ),
    "glm": CallFormat(
        (
            _tagged(
                "",
                "<tool_call>{name}\n{arguments}</tool_call>",
                "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
                "",
            ),
        ),
        "<arg_key>",
        slips=_HERMES,
    ),
    "hunyuan-tags": CallFormat((_hunyuan(":opensource"), _hunyuan(""))),
    "minimax-m2": CallFormat(
        (
            _tagged(
                "<minimax:tool_call>\n",
                '<invoke name="{name}">\n{arguments}</invoke>',
                '<parameter name="{key}">{value}</parameter>\n',
                "\n</minimax:tool_call>",
            ),
        )
    ),
    "minicpm": CallFormat(
        (
            replace(
                _tagged(
                    "", '<function name="{name}">{arguments}</function>', '<param name="{key}">{value}</param>', ""
                ),
                cdata=True,
            ),
        )
    ),
    "minimax-m3": CallFormat(
        (
            replace(
                _tagged(
                    f"{_M3}<tool_call>\n",
                    f'{_M3}<invoke name="{{name}}">{{arguments}}{_M3}</invoke>',
                    f"{_M3}<{{key}}>{{value}}{_M3}</{{key}}>",
                    f"\n{_M3}</tool_call>",
                ),
                nested=True,
            ),
        )
    ),
    "deepseek-dsml": CallFormat(_DSML, slips=tuple(map(_self_closing, _DSML))),
    "deepseek-v3": CallFormat(
        (_deepseek("function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"),), "<｜tool▁sep｜>.{0,200}```json"
    ),
    "deepseek-v3.1": CallFormat((_deepseek("{name}<｜tool▁sep｜>{arguments}"),), "<｜tool▁sep｜>"),
    "kimi-k2": CallFormat(
        (_kimi("functions.{name}:{any}"), _kimi("{name}:{any}")), "<.tool_call_argument_begin", "name and number"
    ),
    "kimi-k3": CallFormat(
        (
            _tagged(
                "<|open|>tools<|sep|>",
                '<|open|>call tool="{name}"{any}<|sep|>{arguments}<|close|>call<|sep|>',
                '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
                "<|close|>tools<|sep|>",
                between="",
            ),
        )
    ),
    "harmony": CallFormat(_harmony("functions.{name}"), slips=_harmony("{name}")),
    "muse": CallFormat(
        (
            replace(
                _tagged(
                    "",
                    ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n{arguments}'
                    "</atem:invoke>\n</atem:function_calls>",
                    '<atem:parameter name="{key}">{value}</atem:parameter>\n',
                    "",
                    between=f"<|eom|>{_HARMONY_JOINT}",
                ),
                at_start=True,
            ),
        )
    ),
    "inkling": CallFormat(
        (
            CallSyntax(
                call='{name}<|content_invoke_tool_json|>{"name":"{name}","args":{arguments}}<|end_message|>',
                between="<|message_model|>",
                at_start=True,
            ),
        )
    ),
    "solar": CallFormat(
        (
            CallSyntax(
                begin="<|tool_calls|>",
                call="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>{arguments}<|tool_call:end|>",
            ),
        )
    ),
    "gemma-4": CallFormat(
        (CallSyntax(call="<|tool_call>call:{name}{arguments}<tool_call|>", arguments="quoted", quote='<|"|>'),)
    ),
    "functiongemma": CallFormat(
        (
            CallSyntax(
                call="<start_function_call>call:{name}{arguments}<end_function_call>",
                arguments="quoted",
                quote="<escape>",
            ),
        ),
        "<start_function_call>",
    ),
    "mistral": CallFormat(
        (
            CallSyntax(call="[TOOL_CALLS]{name}[ARGS]{arguments}"),
            CallSyntax(call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
            _listed("[TOOL_CALLS] "),
            CallSyntax(begin="[TOOL_CALLS]", between=", "),
        ),
        r"\[TOOL_CALLS\]",
        "nine characters",
        slips=(CallSyntax(call="[TOOL_CALLS]{name}{arguments}"),),
    ),
    "cohere": CallFormat((_listed("<|START_ACTION|>", "<|END_ACTION|>", keys=("tool_name", "parameters")),)),
    "command-r": CallFormat(
        (_listed("Action:\n```json\n", "\n```", keys=("tool_name", "parameters")),), r"Action:.{0,9}```json"
    ),
    "granite-3": CallFormat((_listed("<|tool_call|>"), _listed("<tool_call>")), r"<\|tool_call\|>"),
    "nemotron": CallFormat((_listed("<TOOLCALL>", "</TOOLCALL>"),), "<TOOLCALL>"),
    "apertus": CallFormat((_listed("<|tools_prefix|>", "", '{"{name}": {arguments}}'),)),
    "phi-4": CallFormat((_listed("functools"),), r"functools\["),
    "phi-4-mini": CallFormat((_listed("<|tool_call|>", "<|/tool_call|>"),), r"<\|/tool\|>"),
    "tool-calls-list": CallFormat(_objects("<tool_calls>", "</tool_calls>"), "<tool_calls>"),
    "functionary-3.1": CallFormat((CallSyntax(call="<function={name}>{arguments}</function>"),)),
    "functionary-3.2": CallFormat(
        (
            CallSyntax(call="{name}\n{arguments}", between=">>>", at_start=True),
            CallSyntax(call=">>>{name}\n{arguments}"),
        ),
        ">>>all",
    ),
    "lfm2": CallFormat(
        (_listed("<|tool_call_start|>", "<|tool_call_end|>", **_PYTHON),), r"<\|tool_call_start\|>|List of tools: "
    ),
    "olmo-3": CallFormat(
        (CallSyntax(begin="<function_calls>", between="\n", end="</function_calls>", **_PYTHON),), "<function_calls>"
    ),
    "hermes": CallFormat(_HERMES, "<tool_call>", slips=(_QWEN_XML,)),
    "llama3": CallFormat(
        (_LLAMA, replace(_LLAMA, begin="<|python_tag|>", at_start=False)), r'\{"name": function name, "parameters":'
    ),
    "pythonic": CallFormat(
        (_listed("", at_start=True, **_PYTHON), _listed("<|python_start|>", "<|python_end|>", **_PYTHON)),
        r"\[func_name1\(",
    ),
}


def _tags(name: str, **more: Any) -> ReasoningFormat:
    return ReasoningFormat(opener=f"<{name}>", closer=f"</{name}>", **more)


# Each comes with the text that shows, in a template's source or in what it renders, that a model uses it.
REASONING_FORMATS: dict[str, tuple[str, ReasoningFormat]] = {
    "harmony": (
        "<|channel|>final",
        ReasoningFormat(
            opener="<|channel|>analysis<|message|>",
            closer="<|end|>",
            joint=_HARMONY_JOINT,
            answer_openers=tuple(
                f"<|channel|>{channel}<|message|>" for channel in ("final", "final <|constrain|>json", "commentary")
            ),
            answer_closers=("<|end|>",),
        ),
    ),
    "muse": (
        "to=self",
        ReasoningFormat(
            opener=" to=self<|message|>",
            closer="<|eom|>",
            joint=_HARMONY_JOINT,
            answer_openers=(" to=user<|message|>", "<|message|>"),
            answer_closers=("<|eom|>",),
        ),
    ),
    "inkling": (
        "<|content_thinking|>",
        ReasoningFormat(
            opener="<|content_thinking|>",
            closer="<|end_message|>",
            joint="<|message_model|>",
            answer_openers=("<|content_text|>",),
            answer_closers=("<|end_message|>",),
        ),
    ),
    "solar": (
        "<|begin|>assistant",
        ReasoningFormat(
            opener="<|think|>",
            closer="<|end|>",
            joint="<|begin|>assistant",
            answer_openers=("<|content|>",),
            answer_closers=("<|end|>",),
        ),
    ),
    "kimi-k3": (
        "<|open|>think",
        ReasoningFormat(
            opener="<|open|>think<|sep|>",
            closer="<|close|>think<|sep|>",
            answer_openers=("<|open|>response<|sep|>",),
            answer_closers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        ),
    ),
    "cohere": (
        "<|START_THINKING|>",
        ReasoningFormat(
            opener="<|START_THINKING|>",
            closer="<|END_THINKING|>",
            answer_openers=("<|START_RESPONSE|>", "<|START_TEXT|>"),
            answer_closers=("<|END_RESPONSE|>", "<|END_TEXT|>"),
        ),
    ),
    "gemma-4": ("<channel|>", ReasoningFormat(opener="<|channel>thought\n", closer="\n<channel|>")),
    "mistral": ("[THINK]", ReasoningFormat(opener="[THINK]", closer="[/THINK]")),
    "seed": ("<seed:think>", _tags("seed:think")),
    "minimax-m3": ("<mm:think>", _tags("mm:think")),
    "hunyuan": ("<think:opensource>", _tags("think:opensource")),
    "apertus": (
        "<|inner_prefix|>",
        ReasoningFormat(opener="<|inner_prefix|>", closer="<|inner_suffix|>", answer_closers=("<|tools_suffix|>",)),
    ),
    "apriel": (
        "[BEGIN FINAL RESPONSE]",
        ReasoningFormat(
            opener="Here are my reasoning steps:\n",
            closer="\n[BEGIN FINAL RESPONSE]\n",
            answer_closers=("[END FINAL RESPONSE]",),
        ),
    ),
    "thought": ("</thought>", _tags("thought")),
    "think-response": (
        "<response></response>",
        ReasoningFormat(answer_openers=("<response>",), answer_closers=("</response>",)),
    ),
    "think-answer": ("</answer>", ReasoningFormat(answer_openers=("<answer>\n",), answer_closers=("</answer>",))),
    "functionary-3.2": (">>>all", ReasoningFormat(answer_openers=("all\n",))),
    "think": ("think>", ReasoningFormat()),
}
