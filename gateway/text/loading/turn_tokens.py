"""Some tokenizers do not call their turn markers special, as DeepSeek's does not `<｜Assistant｜>`."""

import re
from contextlib import suppress

from tokenizers import AddedToken

from tokenway.gateway.text.formats.families import REASONING_FORMATS
from tokenway.gateway.text.formats.template import ChatTemplate
from tokenway.gateway.text.model_text import ModelText

_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
_BRACKETED = re.compile(r"[<\[\]].{2,}")
_CHAT = [{"role": role, "content": "?"} for role in ("system", "user", "assistant", "user")]
# Clients send earlier reasoning back inside a message's content, markers and all.
_OF_REASONING = "".join(format.opener + format.closer for _, format in REASONING_FORMATS.values())


def mark_turn_tokens(text: ModelText) -> None:
    """Make them special, so that a user who types one cannot forge a turn. The ids of other text do not change."""
    ordinary = [
        token
        for token in text.tokenizer.get_added_tokens_decoder().values()
        if not token.special and _BRACKETED.fullmatch(token.content) and token.content not in _OF_REASONING
    ]
    if not ordinary:
        return
    sources, rendered = "".join(text.templates.values()), ""
    for messages in (_CHAT, _CHAT[1:]):
        with suppress(Exception):  # a template is a program, and may refuse
            variables = {**text.special_tokens, "messages": messages, "add_generation_prompt": True}
            rendered += ChatTemplate(text.templates["default"]).render(variables)
    text.tokenizer.add_special_tokens(
        [
            AddedToken(it.content, lstrip=it.lstrip, rstrip=it.rstrip, normalized=it.normalized, special=True)
            for it in ordinary
            if it.content in rendered or (it.content in sources and _BETWEEN_BARS.fullmatch(it.content))
        ]
    )
