"""Gathers a model's tokenizer and templates from wherever the operator said they are."""

from tokenway.gateway.text.formats.template import ChatTemplate, load_template
from tokenway.gateway.text.loading.folders import find_folder, load_model_text
from tokenway.gateway.text.loading.gguf import find_gguf, read_metadata, read_model_text
from tokenway.gateway.text.loading.purpose import Purpose, purpose_of_folder, purpose_of_gguf
from tokenway.gateway.text.loading.turn_tokens import mark_turn_tokens
from tokenway.gateway.text.tokens.tokenizer import Tokenizer


class ModelFiles:
    """`source` is a Hub id, a folder, a GGUF file, or a GGUF on the Hub as org/repo:Q4_K_M."""

    def __init__(self, source: str) -> None:
        if gguf := find_gguf(source):
            metadata = read_metadata(gguf)
            text, self.purpose = read_model_text(gguf, metadata), purpose_of_gguf(metadata)
        else:
            folder = find_folder(source)
            text, self.purpose = load_model_text(source, folder), purpose_of_folder(folder)
        mark_turn_tokens(text)
        self.tokenizer = Tokenizer(text)
        self.sampling_defaults = text.sampling_defaults
        self._sources = text.templates

    def templates(self, override: str | None) -> dict[str, ChatTemplate]:
        if override:
            return {"default": load_template(override)}
        return {name: ChatTemplate(self._sources[name]) for name in ("default", "tool_use") if name in self._sources}


def read_purpose(source: str) -> Purpose:
    """For a model whose tokenizer comes from elsewhere."""
    gguf = find_gguf(source)
    return purpose_of_gguf(read_metadata(gguf)) if gguf else purpose_of_folder(find_folder(source))
