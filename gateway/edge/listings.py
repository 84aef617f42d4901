"""The routes that only look something up."""

from collections.abc import Callable, Mapping

from tokenway.gateway.config import KeySettings
from tokenway.gateway.core import Catalog, ServedModel
from tokenway.gateway.dialects.models import ModelCard, ModelList

Listing = Callable[[Catalog, KeySettings, Mapping[str, str]], object]  # the last holds the path's parameters


def list_models(catalog: Catalog, key: KeySettings, _: Mapping[str, str]) -> ModelList:
    return ModelList([_card(catalog, name, model) for name, model in catalog.visible(key.models).items()])


def show_model(catalog: Catalog, key: KeySettings, path: Mapping[str, str]) -> ModelCard:
    return _card(catalog, path["model"], catalog.find(path["model"], key.models))


def _card(catalog: Catalog, name: str, model: ServedModel) -> ModelCard:
    return ModelCard(name, catalog.created, model.name, model.fleet.context_length)
