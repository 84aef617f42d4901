"""Finds what is wrong with a config's models, as far as that needs no engine and no download."""

from collections.abc import Sequence

from tokenway.backends import SetupError
from tokenway.gateway.core import ModelSettings
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.fleet import check_names, check_replicas
from tokenway.gateway.text.formats.template import load_template


def check_models(models: Sequence[ModelSettings], *, thorough: bool) -> None:
    """A `thorough` check also builds each adapter over a stand-in vocabulary, which a plug-in may not expect."""
    for i, model in enumerate(models):
        try:
            if model.template:
                load_template(model.template)
            check_names(model.replicas)
            if thorough:
                check_replicas(model.replicas, model.source or model.name, embeddings=bool(model.embeddings))
        except ConfigError as error:
            raise ConfigError(f"models[{i}].template: {error}") from None
        except SetupError as error:
            raise ConfigError(f"models[{i}].{error}") from None
