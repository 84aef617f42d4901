"""The models on offer: built from the config, and rebuilt around whatever a reload leaves unchanged."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from msgspec import Struct
from msgspec.structs import replace

from tokenway.backends import EngineSpec, SetupError
from tokenway.gateway.config import ModelSettings
from tokenway.gateway.core.model import Model
from tokenway.gateway.edge.access import KeySettings
from tokenway.gateway.errors import ApiError, ConfigError
from tokenway.gateway.fleet import Observer, Pool, ReplicaSettings
from tokenway.gateway.text.formats.chat_format import ChatFormat
from tokenway.gateway.text.loading.gguf import find_gguf, names_gguf
from tokenway.gateway.text.loading.model_files import ModelFiles


class Listing(Struct, frozen=True):
    settings: ModelSettings
    replicas: Sequence[ReplicaSettings]
    files: ModelFiles
    model: Model

    async def apply(self) -> None:
        try:
            await self.model.pool.configure(self.replicas, self.settings.fleet)
        except SetupError as error:
            raise ConfigError(f"{self.settings.name}: {error}") from None

    def open_to(self, key: KeySettings) -> bool:
        return key.models is None or any(name in key.models for name in (self.settings.name, *self.settings.aliases))


class Catalog:
    def __init__(self, listings: Sequence[Listing] = ()) -> None:
        self.created = int(time.time())
        self.models = [listing.model for listing in listings]
        self._by_name = {name: it for it in listings for name in (it.settings.name, *it.settings.aliases)}

    def visible(self, key: KeySettings) -> dict[str, Model]:
        """By name and by alias."""
        return {name: listing.model for name, listing in self._by_name.items() if listing.open_to(key)}

    def find(self, name: str | None, key: KeySettings) -> Model:
        """No name stands for the only model that there is."""
        if (listing := self._by_name.get(name or "")) and listing.open_to(key):
            return listing.model
        visible = self.visible(key)
        if name is None and len({model.name for model in visible.values()}) == 1:
            return next(iter(visible.values()))
        cause = "this field is required" if name is None else f"there is no model named {name!r:.200}"
        raise ApiError(
            f"model: {cause}. Choose from: {', '.join(visible) or 'none, for this key'}",
            status=400 if name is None else 404,
            param="model",
            code="model_not_found",
        )

    async def updated(self, models: Sequence[ModelSettings], observer: Observer) -> "Catalog":
        """A new catalog that keeps this one's engines where it can. If it raises, nothing has changed."""
        previous = [self._by_name.get(settings.name) for settings in models]
        listings = [
            await asyncio.to_thread(_listing, settings, old, observer)
            for settings, old in zip(models, previous, strict=True)
        ]
        async with AsyncExitStack() as undo:
            for listing, old in zip(listings, previous, strict=True):
                await listing.apply()
                undo.push_async_callback(
                    old.apply if old and old.model.pool is listing.model.pool else listing.model.pool.close
                )
            undo.pop_all()
        return Catalog(listings)


def embedded_backend(source: str) -> str:
    return "llama-cpp" if names_gguf(source) else "transformers"


def replicas_of(settings: ModelSettings) -> list[ReplicaSettings]:
    """With none given, the engine is embedded. A GGUF on the Hub becomes a local file."""
    source = settings.source or settings.name
    replicas = settings.replicas or [ReplicaSettings(backend=embedded_backend(source))]
    return [replace(each, source=_weights(each.source)) if each.source else each for each in replicas]


def _weights(source: str) -> str:
    return str(find_gguf(source) or source)


def _identity(settings: ModelSettings) -> object:
    return settings.name, settings.source, settings.tokenizer, settings.embeddings


def _listing(settings: ModelSettings, old: Listing | None, observer: Observer) -> Listing:
    source = settings.source or settings.name
    if old and _identity(old.settings) == _identity(settings):
        files, pool = old.files, old.model.pool
        replicas = old.replicas if old.settings.replicas == settings.replicas else replicas_of(settings)
    else:
        files, replicas = ModelFiles(settings.tokenizer or source), replicas_of(settings)
        spec = EngineSpec(model=_weights(source), vocabulary=files.tokenizer, embeddings=settings.embeddings)
        pool = Pool(settings.name, spec, observer)
    chat = ChatFormat(
        files.tokenizer,
        files.templates(settings.template),
        tool_format=settings.tool_format,
        parse_control_tokens=settings.parse_control_tokens,
    )
    model = Model(
        name=settings.name,
        tokenizer=files.tokenizer,
        chat=chat,
        pool=pool,
        defaults=settings.defaults,
        default_max_tokens=settings.defaults.max_tokens,
        splits_reasoning=settings.reasoning,
        embeddings=settings.embeddings,
    )
    return Listing(settings, replicas, files, model)
