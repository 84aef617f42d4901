"""A GGUF file as the source of a model's tokenizer, templates and end-of-turn ids."""

from tokenway.gateway.text.loading.gguf.files import find_gguf, names_gguf
from tokenway.gateway.text.loading.gguf.metadata import read_metadata
from tokenway.gateway.text.loading.gguf.vocabulary import read_model_text

__all__ = ["find_gguf", "names_gguf", "read_metadata", "read_model_text"]
