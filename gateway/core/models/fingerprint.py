"""A hash of what decides a model's answers, as far as its settings and templates show.

Batch outputs store it. So it covers no path or address, and no setting that is at its default.
"""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath

import msgspec

from tokenway.gateway.core.models.settings import Defaults, ModelSettings
from tokenway.gateway.text.formats.template import ChatTemplate


def fingerprint(settings: ModelSettings, templates: Mapping[str, ChatTemplate], defaults: Defaults) -> str:
    facts = {
        "source": _last_part(settings.source or settings.name),
        "tokenizer": _last_part(settings.tokenizer),
        "templates": {name: template.source for name, template in templates.items()},
        "tool_format": settings.tool_format,
        "reasoning_format": settings.reasoning_format,
        "hides_reasoning": not settings.reasoning,
        "keeps_thought_loops": not settings.end_thought_loops,
        "logprobs_mode": settings.logprobs_mode != "raw_logprobs" and settings.logprobs_mode,
        "prompts": settings.prompts,
        "truncate_inputs": settings.truncate_inputs,
        "parse_control_tokens": settings.parse_control_tokens,
        "defaults": {name: value for name, value in msgspec.structs.asdict(defaults).items() if value is not None},
        "weights": sorted(set(_marks_of_weights(settings))),
    }
    stated = {name: value for name, value in facts.items() if value}
    return hashlib.sha256(msgspec.json.encode(stated, order="sorted")).hexdigest()[:16]


def _marks_of_weights(settings: ModelSettings) -> Iterator[tuple[str, str]]:
    """What tells the replicas' weights apart. One more replica of the same weights adds nothing."""
    for replica in settings.replicas:
        marks = {
            "checkpoint": replica.checkpoint,
            "source": _last_part(replica.source),
            "served_name": replica.served_name,
            "lora": _last_part(replica.options.get("lora")),
            "dtype": replica.options.get("dtype"),
        }
        yield from ((name, str(value)) for name, value in marks.items() if value)


def _last_part(path: object) -> str:
    return PurePath(str(path)).name if path else ""
