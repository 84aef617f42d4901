"""Finds a model's chat templates among its files, in transformers' order."""

from pathlib import Path

from msgspec import Struct

from tokenway.gateway.text.loading.configs import NamedTemplate, TokenizerConfig, read_json, read_text


class _ProcessorTemplate(Struct):
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None


def read_templates(folder: Path, config: TokenizerConfig) -> dict[str, str]:
    """Jinja source by name. chat_template.json comes first, then the .jinja files, then tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths["default"] = folder / "chat_template.jinja"
    templates = {name: read_text(path) for name, path in paths.items() if path.is_file()}
    templates |= _by_name(read_json(folder / "chat_template.json", _ProcessorTemplate).chat_template)
    # A default in a file of its own replaces all of the config's templates, so that a stale tool_use is not left.
    return templates if "default" in templates else _by_name(config.chat_template) | templates


def _by_name(templates: str | list[NamedTemplate] | dict[str, str] | None) -> dict[str, str]:
    if not templates:
        return {}
    if isinstance(templates, str):
        return {"default": templates}
    return templates if isinstance(templates, dict) else {entry.name: entry.template for entry in templates}
