"""The models on offer, by name and alias, and how a reload changes them."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence

from tokenway.gateway.core.models.model import ServedModel
from tokenway.gateway.core.models.settings import ModelSettings
from tokenway.gateway.errors import ConfigError, InvalidRequestError, NotFoundError
from tokenway.gateway.fleet import Fleet, Observer

log = logging.getLogger("tokenway.models")
Allowed = Collection[str] | None  # names or aliases of the models that a caller may use; None is all


class Catalog:
    """The models that are being served. They follow the config, but loading takes time, so they may lag behind it."""

    def __init__(self, observer: Observer) -> None:
        self.created = int(time.time())
        self.models: dict[str, ServedModel] = {}  # by each one's own name
        self._observer = observer
        self._wanted: dict[str, ModelSettings] = {}  # as the config has them
        self._own_names: dict[str, str] = {}  # from any name or alias to a model's own name
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._closing: dict[asyncio.Task[None], Fleet] = {}

    @property
    def ready(self) -> bool:
        return any(model.fleet.ready for model in self.models.values())

    @property
    def removed_fleets(self) -> list[Fleet]:
        """Those of models that a reload has removed or replaced, and that still have requests."""
        serving = [model.fleet for model in self.models.values()]
        return [fleet for fleet in self._closing.values() if fleet.is_in_use and fleet not in serving]

    def visible(self, allowed: Allowed = None) -> dict[str, ServedModel]:
        """The models that a caller may use, under each of their names and aliases."""
        return {name: self.models[own] for name, own in self._own_names.items() if self._is_allowed(allowed, own)}

    def find(self, name: str | None, allowed: Allowed = None) -> ServedModel:
        """Gives the model of that name or alias, or raises. With no name, it is the only model that there is."""
        own_name = self._own_names.get(name or "")
        if own_name and self._is_allowed(allowed, own_name):
            return self.models[own_name]
        visible = self.visible(allowed)
        if name is None and len(set(visible.values())) == 1:
            return next(iter(visible.values()))
        remedy = f"Choose from: {', '.join(visible) or 'none, for this key'}"
        if name is None:
            raise InvalidRequestError(f"model: this field is required. {remedy}", param="model", code="model_not_found")
        message = f"model: there is no model named {name!r:.200}. {remedy}"
        raise NotFoundError(message, param="model", code="model_not_found")

    async def open(self, models: Sequence[ModelSettings]) -> None:
        """Loads the models at start-up. It returns once any model is ready, or all have tried to connect.

        Raises ConfigError if a model cannot be loaded, or if the engines of every model are set up wrongly.
        """
        self._wanted = {settings.name: settings for settings in models}
        for settings in models:
            await self._open(settings)
        fleets = [model.fleet for model in self.models.values()]
        # A fresh engine can take long over its first request. Until one is up, the gateway could only refuse requests.
        while not self.ready and any(fleet.connecting for fleet in fleets):
            await asyncio.sleep(0.05)
        if all(fleet.setup_error for fleet in fleets):
            raise ConfigError(f"{fleets[0].model}: {fleets[0].setup_error}")

    async def update(self, models: Sequence[ModelSettings]) -> dict[str, BaseException]:
        """Brings the models in line with a new config, side by side. Returns the errors of those that failed to load.

        Every model is opened again. That is quick for an unchanged one, which takes over its old version's fleet. An
        old version serves until the new one is open. Cancelling this call leaves the loads running.
        """
        wanted_before = self._wanted
        self._wanted = {settings.name: settings for settings in models}
        for name, task in self._opening.items():
            if wanted_before.get(name) != self._wanted.get(name):
                task.cancel()  # it is loading settings that are out of date
        tasks = {
            name: asyncio.create_task(self._open(settings, after=self._opening.get(name)))
            for name, settings in self._wanted.items()
        }
        self._opening = tasks

        # An added model may be a removed one's replacement. So the removed models serve until every wanted one is open,
        # and if one fails to load, until a later reload succeeds.
        if adding := [task for name, task in tasks.items() if name not in self.models]:
            await asyncio.wait(adding)
        all_wanted_are_open = self._wanted.keys() <= self.models.keys()
        if all_wanted_are_open:
            for name in self.models.keys() - self._wanted.keys():
                self._retire(self.models.pop(name).fleet)
            self._index_names()
        await asyncio.wait(tasks.values())
        return {name: error for name, task in tasks.items() if (error := task.exception())}

    async def close(self) -> None:
        """Lets running requests finish, then frees the engines. Cancel this to skip the wait."""
        for task in self._opening.values():
            task.cancel()
        await asyncio.gather(*self._opening.values(), return_exceptions=True)
        for model in self.models.values():
            self._retire(model.fleet)
        await asyncio.gather(*self._closing)

    async def _open(self, settings: ModelSettings, after: asyncio.Task[None] | None = None) -> None:
        """Loads a model and puts it in place of its old version, once the task `after` has ended."""
        if after:
            await asyncio.gather(after, return_exceptions=True)
        old = self.models.get(settings.name)
        model = await asyncio.to_thread(ServedModel, settings, self._observer, old)
        has_new_fleet = old is None or model.fleet is not old.fleet
        try:
            await model.start()
        except BaseException:
            if has_new_fleet:
                self._retire(model.fleet)
            raise

        remarks = list(model.remarks())  # lines for the operator, such as the format of its tool calls
        if old is None or remarks != list(old.remarks()):
            for level, remark in remarks:
                log.log(level, "%s: %s", model.name, remark)
        self.models[model.name] = model
        self._index_names()
        if old and has_new_fleet:
            self._retire(old.fleet)

    def _retire(self, fleet: Fleet) -> None:
        """Closes a fleet in the background, once its requests have finished."""
        task = asyncio.create_task(fleet.close())
        self._closing[task] = fleet
        task.add_done_callback(self._closing.pop)

    def _index_names(self) -> None:
        """Points every name and alias at an open model.

        Say that a reload moves the alias "chat" from the model A to B, which is still loading. "chat" then goes on
        pointing at A, until B is open and this runs again.
        """
        own_names: dict[str, str] = {}
        for own_name, model in self.models.items():
            if own_name not in self._wanted:  # removed, and still serving
                own_names |= dict.fromkeys(model.settings.names, own_name)
        for own_name, settings in self._wanted.items():
            for name in settings.names:
                target = own_name if own_name in self.models else self._own_names.get(name)
                if target in self.models:
                    own_names[name] = target
        self._own_names = own_names

    def _is_allowed(self, allowed: Allowed, own_name: str) -> bool:
        return allowed is None or any(self._own_names.get(name) == own_name for name in allowed)
