"""Finds what is wrong with a config's models, as far as that needs no engine and no download."""

from collections.abc import Sequence

from tokenway.backends import SetupError
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.core.models.model import embedded_backend
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import ReplicaSettings, check_names, check_replicas
from tokenway.gateway.text.formats.template import load_template


def check_models(models: Sequence[ModelSettings]) -> None:
    """Raises for a template, a replica's name or a backend's name that is wrong."""
    for i, model in enumerate(models):
        try:
            if model.template:
                load_template(model.template)
            check_names(model.replicas)
        except ConfigError as error:
            raise ConfigError(f"models[{i}].template: {error}") from None
        except SetupError as error:
            raise ConfigError(f"models[{i}].{error}") from None


def check_adapters(models: Sequence[ModelSettings]) -> list[str]:
    """Builds each adapter over a stand-in vocabulary. Returns a message for each engine that is not installed."""
    not_installed = []
    for i, model in enumerate(models):
        source = model.source or model.name
        replicas = model.replicas or [ReplicaSettings(backend=embedded_backend(source))]
        try:
            messages = check_replicas(replicas, source, embeddings=bool(model.embeddings))
        except SetupError as error:
            raise ConfigError(f"models[{i}].{error}") from None
        not_installed += [f"models[{i}]: {message}" for message in messages]
    return not_installed
