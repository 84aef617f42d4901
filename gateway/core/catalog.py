"""The models on offer, by name and alias. Each one follows its settings without waiting for the others."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence

from tokenway.gateway.core.model import ServedModel
from tokenway.gateway.core.settings import ModelSettings
from tokenway.gateway.errors import ConfigError, InvalidRequestError, NotFoundError
from tokenway.gateway.fleet import Fleet, Observer

log = logging.getLogger("tokenway.models")
Allowed = Collection[str] | None  # names or aliases of the models that a caller may use; None is all


class Catalog:
    def __init__(self, observer: Observer) -> None:
        self.created = int(time.time())
        self.models: dict[str, ServedModel] = {}
        self._observer = observer
        self._wanted: dict[str, ModelSettings] = {}
        self._names: dict[str, str] = {}  # from a name or an alias to a key of `models`
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return any(model.fleet.ready for model in self.models.values())

    def visible(self, allowed: Allowed = None) -> dict[str, ServedModel]:
        return {name: self.models[own] for name, own in self._names.items() if self._permits(allowed, own)}

    def find(self, name: str | None, allowed: Allowed = None) -> ServedModel:
        """No name stands for the only model that there is."""
        if (own := self._names.get(name or "")) and self._permits(allowed, own):
            return self.models[own]
        visible = self.visible(allowed)
        if name is None and len(set(visible.values())) == 1:
            return visible.popitem()[1]
        cause = "this field is required" if name is None else f"there is no model named {name!r:.200}"
        message = f"model: {cause}. Choose from: {', '.join(visible) or 'none, for this key'}"
        raise (InvalidRequestError if name is None else NotFoundError)(message, param="model", code="model_not_found")

    async def open(self, models: Sequence[ModelSettings]) -> None:
        """Start-up. Raises ConfigError if a model cannot be loaded, or if waiting would help none."""
        self._wanted = {settings.name: settings for settings in models}
        for settings in models:
            await self._open(settings)
        fleets = [model.fleet for model in self.models.values()]
        # A fresh engine can take long over its first request, and until then there would be only refusals to serve.
        while not self.ready and any(fleet.connecting for fleet in fleets):
            await asyncio.sleep(0.05)
        if all(fleet.setup_error for fleet in fleets):
            raise ConfigError(f"{fleets[0].model}: {fleets[0].setup_error}")

    async def update(self, models: Sequence[ModelSettings]) -> dict[str, BaseException]:
        """Returns why each model that could not be changed stays as it was. Cancelling this stops no loading."""
        before, self._wanted = self._wanted, {settings.name: settings for settings in models}
        for name, task in self._opening.items():
            if before.get(name) != self._wanted.get(name):
                task.cancel()
        tasks = self._opening = {
            name: asyncio.create_task(self._open(settings, after=self._opening.get(name)))
            for name, settings in self._wanted.items()
        }
        # A removed model may be what an added one replaces, so it serves until all of those do.
        if added := [task for name, task in tasks.items() if name not in self.models]:
            await asyncio.wait(added)
        if self._wanted.keys() <= self.models.keys():
            for name in self.models.keys() - self._wanted.keys():
                self._retire(self.models.pop(name).fleet)
            self._index()
        await asyncio.wait(tasks.values())
        return {name: error for name, task in tasks.items() if (error := task.exception())}

    async def close(self) -> None:
        """Let running requests finish, then free the engines. Cancel this to skip the wait."""
        for task in self._opening.values():
            task.cancel()
        await asyncio.gather(*self._opening.values(), return_exceptions=True)
        for model in self.models.values():
            self._retire(model.fleet)
        await asyncio.gather(*self._closing)

    async def _open(self, settings: ModelSettings, after: asyncio.Task[None] | None = None) -> None:
        if after:
            await asyncio.gather(after, return_exceptions=True)
        old = self.models.get(settings.name)
        model = await asyncio.to_thread(ServedModel, settings, self._observer, old)
        spare: Fleet | None = model.fleet
        try:
            await model.start()
            for level, remark in model.remarks() if old is None or [*old.remarks()] != [*model.remarks()] else ():
                log.log(level, "%s: %s", model.name, remark)
            self.models[model.name], spare = model, old.fleet if old else None
            self._index()
        finally:
            if spare and not (old and old.fleet is model.fleet):
                self._retire(spare)

    def _retire(self, fleet: Fleet) -> None:
        task = asyncio.create_task(fleet.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def _index(self) -> None:
        """A name that is meant for a model which is not open yet stays with the model that had it."""
        names: dict[str, str] = {}
        for own, settings in self._wanted.items():
            for name in settings.names:
                if (holder := own if own in self.models else self._names.get(name, "")) in self.models:
                    names[name] = holder
        removed = [model for own, model in self.models.items() if own not in self._wanted]
        self._names = {name: model.name for model in removed for name in model.settings.names} | names

    def _permits(self, allowed: Allowed, own: str) -> bool:
        return allowed is None or own in map(self._names.get, allowed)
