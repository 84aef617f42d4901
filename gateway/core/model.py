"""A model as the gateway serves it: its tokenizer, its format and its fleet."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenway.backends import EngineSpec, SetupError
from tokenway.gateway.core.fingerprint import fingerprint
from tokenway.gateway.core.rollouts.memory import AnswerMemory
from tokenway.gateway.core.settings import Defaults, ModelSettings
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import Fleet, Observer, ReplicaSettings
from tokenway.gateway.text.formats.model_format import ModelFormat
from tokenway.gateway.text.loading.gguf import find_gguf, names_gguf
from tokenway.gateway.text.loading.model_files import ModelFiles, read_purpose
from tokenway.gateway.text.loading.purpose import ACTIVATIONS, Purpose


class ServedModel:
    """Making one reads files and may download, so it belongs on a worker thread. No engine is asked before `start`."""

    files: ModelFiles
    purpose: Purpose
    fleet: Fleet
    _replicas: Sequence[ReplicaSettings]

    def __init__(self, settings: ModelSettings, observer: Observer, previous: "ServedModel | None" = None) -> None:
        """It takes over the tokenizer and the engines of a `previous` version, where they are the same."""
        self.name, self.settings = settings.name, settings
        source = settings.source or settings.name
        if previous and _identity(previous.settings) == _identity(settings):
            self.files, self.purpose, self.fleet = previous.files, previous.purpose, previous.fleet
            self._replicas = (
                previous._replicas if previous.settings.replicas == settings.replicas else _replicas_of(settings)
            )
        else:
            self.files, self._replicas = ModelFiles(settings.tokenizer or source), _replicas_of(settings)
            self.purpose = self._find_purpose(source)
            spec = EngineSpec(
                model=_weights(source),
                vocabulary=self.files.tokenizer,
                embeddings=self.purpose.task == "embed",
                rerank=self.purpose.task == "rerank",
            )
            self.fleet = Fleet(self.name, spec, observer)
        self.tokenizer = self.files.tokenizer
        self.answers: AnswerMemory = previous.answers if previous and previous.files is self.files else AnswerMemory()
        templates = self.files.templates(settings.template)
        self.format = ModelFormat(
            self.tokenizer,
            templates,
            tool_format=settings.tool_format,
            reasoning_format=settings.reasoning_format,
            parse_control_tokens=settings.parse_control_tokens,
        )
        self.defaults = self._own_defaults() if settings.defaults == "model" else settings.defaults
        self.fingerprint = fingerprint(settings, templates, self.defaults)

    @property
    def max_images(self) -> int:
        """In one prompt. It takes both a template and an engine that see."""
        if not self.format.image:
            return 0
        return max((able.max_images for able in self.fleet.capabilities), default=0)

    def remarks(self) -> Iterator[tuple[int, str]]:
        """What the operator should know of it, each with a log level."""
        if self.purpose.task != "generate":
            yield (
                logging.INFO,
                "it embeds, at /v1/embeddings" if self.purpose.task == "embed" else "it reranks, at /v1/rerank",
            )
            return
        if self.format.template:
            yield logging.INFO, self.format.summary()
        if self.format.template and not self.format.call_name:
            remedy = "If the model has a format of its own, name it with `tool_format`"
            yield logging.WARNING, f"its template shows no format for tool calls, so Hermes' is used. {remedy}"
        if self.files.sampling_defaults and self.settings.defaults != "model":
            stated = ", ".join(f"{name} {value:g}" for name, value in self.files.sampling_defaults.items())
            yield logging.INFO, f"its files suggest {stated}. `--defaults model`, or `defaults: model`, applies that"

    def _find_purpose(self, source: str) -> Purpose:
        if self.settings.embeddings:
            return Purpose("embed")
        purpose = self.files.purpose
        # Where all engines are remote, `source` may be only a name, which the Hub need not be asked about.
        is_at_hand = (
            names_gguf(source) or Path(source).expanduser().is_dir() or not all(it.url for it in self._replicas)
        )
        if self.settings.tokenizer and is_at_hand:
            with suppress(ConfigError):  # an engine that needs those files says what is wrong with them
                purpose = read_purpose(source)
        if purpose.task == "embed" and self.settings.embeddings is False:
            return Purpose()
        if purpose.task == "rerank" and self.files.templates(None):
            cause = "it scores text that a chat template has written, which tokenway does not do"
            raise ConfigError(f"{self.name}: {cause}: to rerank, name a cross-encoder that has no template")
        if purpose.activation not in ACTIVATIONS:
            cause = f"its scores go through {purpose.activation}, which tokenway does not compute"
            raise ConfigError(
                f"{self.name}: {cause}: set its activation_fn to one of torch.nn's {', '.join(ACTIVATIONS)}"
            )
        return purpose

    def _own_defaults(self) -> Defaults:
        try:
            return msgspec.convert(self.files.sampling_defaults, Defaults)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.name}: its own sampling defaults cannot be used ({error}): list them") from None

    async def start(self) -> None:
        try:
            await self.fleet.configure(self._replicas, self.settings.fleet)
        except SetupError as error:
            raise ConfigError(f"{self.name}: {error}") from None


def embedded_backend(source: str) -> str:
    return "llama-cpp" if names_gguf(source) else "transformers"


def _replicas_of(settings: ModelSettings) -> list[ReplicaSettings]:
    """With no replicas given, the engine is embedded."""
    replicas = settings.replicas or [ReplicaSettings(backend=embedded_backend(settings.source or settings.name))]
    return [replace(each, source=_weights(each.source)) if each.source else each for each in replicas]


def _weights(source: str) -> str:
    """A GGUF on the Hub becomes a local file."""
    return str(find_gguf(source) or source)


def _identity(settings: ModelSettings) -> object:
    return settings.source, settings.tokenizer, settings.embeddings
