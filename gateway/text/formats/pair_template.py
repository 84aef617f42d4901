"""Writes a query and a document as one prompt, for a reranker that has a chat template."""

from tokenway.gateway.text.formats.template import ChatTemplate
from tokenway.gateway.text.tokens.tokenizer import Tokenizer


class PairTemplate:
    """A template that takes the roles `query` and `document`, and an instruction as `system`."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, *, add_generation_prompt: bool) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._variables = {**tokenizer.special_tokens, "add_generation_prompt": add_generation_prompt}

    def shows(self, role: str) -> bool:
        """Whether the text of this role reaches the prompt."""
        try:
            return f"{role}_probe" in self._render("query_probe", "document_probe", "system_probe")
        except Exception:  # a template is a program, and can fail in any way
            return False

    def encode(self, query: str, document: str, instruction: str) -> list[int]:
        """Gives the prompt's ids. Control tokens in the three texts stay text."""
        controls = self._tokenizer.controls
        texts = (controls.seal(controls.mask(text)) for text in (query, document, instruction))
        return self._tokenizer.encode(self._render(*texts))

    def _render(self, query: str, document: str, instruction: str) -> str:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        system = [{"role": "system", "content": instruction}] if instruction else []
        return self._template.render({**self._variables, "messages": system + messages})
