"""Each model follows its own settings, whatever becomes of the others."""

import asyncio

import pytest

from tests.gateway.core.lab import Engine, catalog_of, chat, replica, settings
from tests.gateway.fleet.fakes import until
from tokenway.gateway.errors import NotFoundError


def model(name, url, **fields):
    return {"name": name, "replicas": [replica(url)], **fields}


def loading(text):
    engine = Engine(text)
    engine.in_process = True
    engine.gate.clear()
    return engine


async def says(catalog, name):
    return (await chat(catalog, model=name)).choices[0].message.content


async def test_a_slow_model_holds_up_no_other_and_survives_a_later_edit(monkeypatch):
    engines = {"a": Engine("a"), "b": Engine("b"), "big": loading("big")}
    async with catalog_of(monkeypatch, engines, model("m", "a")) as catalog:
        first = asyncio.create_task(catalog.update(settings(model("big", "big"), model("m", "b"))))
        await until(lambda: engines["a"].closed)
        assert await says(catalog, "m") == "b"
        first.cancel()
        second = asyncio.create_task(catalog.update(settings(model("big", "big"), model("m", "b", aliases=["x"]))))
        await until(lambda: "x" in catalog.visible())
        engines["big"].gate.set()
        assert (await second, await says(catalog, "big"), engines["big"].closed) == ({}, "big", False)


@pytest.mark.parametrize("kept", [[], [model("old", "a")]], ids=["removed", "kept"])
async def test_an_alias_is_served_all_the_while_that_it_moves(monkeypatch, kept):
    engines = {"a": Engine("a"), "big": loading("big")}
    async with catalog_of(monkeypatch, engines, model("old", "a", aliases=["chat"])) as catalog:
        update = asyncio.create_task(catalog.update(settings(*kept, model("new", "big", aliases=["chat"]))))
        await until(lambda: not kept or not catalog.find("old").settings.aliases)
        assert await says(catalog, "chat") == "a"
        engines["big"].gate.set()
        await update
        assert (await says(catalog, "chat"), "old" in catalog.visible()) == ("big", bool(kept))


async def test_a_model_that_cannot_be_had_changes_nothing_else_and_removes_nothing(monkeypatch, tmp_path):
    engines = {name: Engine(name) for name in "abc"}
    async with catalog_of(monkeypatch, engines, model("m", "a"), model("old", "c")) as catalog:
        failures = await catalog.update(settings(model("m", "b"), model("typo", "c", source=str(tmp_path))))
        assert (list(failures), await says(catalog, "m"), await says(catalog, "old")) == (["typo"], "b", "c")
        assert await catalog.update(settings(model("m", "b"))) == {}
        with pytest.raises(NotFoundError):
            catalog.find("old")
        await until(lambda: engines["c"].closed)


async def test_a_model_that_is_removed_while_it_loads_is_freed(monkeypatch):
    engines = {"a": Engine("a"), "big": loading("big")}
    connects = asyncio.Event()
    engines["big"].connect = lambda: (connects.set(), engines["big"].gate.wait())[1]
    async with catalog_of(monkeypatch, engines, model("m", "a")) as catalog:
        first = asyncio.create_task(catalog.update(settings(model("m", "a"), model("big", "big"))))
        await connects.wait()
        first.cancel()
        assert await catalog.update(settings(model("m", "a"))) == {}
        await until(lambda: engines["big"].closed)
        assert list(catalog.visible()) == ["m"]
