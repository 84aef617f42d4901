"""An operator's gateway: two replicas, of which `b` starts with the wrong key."""

from contextlib import contextmanager
from types import SimpleNamespace

from tests.gateway.edge.telemetry.watching import KEYS, config, engine
from tests.support.gateway import gateway, wait_for

ADMIN_KEY, ENGINE_KEY = "secret-of-root", "secret-of-the-engines"
RIGHT_KEY = {"api_key": ENGINE_KEY}


@contextmanager
def two_replicas():
    with engine(api_key=ENGINE_KEY) as a, engine(api_key=ENGINE_KEY) as b:

        def configured(model=None, **replicas):
            """Each replica that is named, with these settings added."""
            whole = config({name: {"a": a, "b": b}[name] for name in replicas}, max_concurrency=2)
            for replica in whole["models"][0]["replicas"]:
                replica |= RIGHT_KEY | replicas[replica["name"]]
            whole["models"][0] |= model or {}
            return whole | {"keys": [*KEYS, {"name": "root", "key": ADMIN_KEY, "admin": True}]}

        def status():
            return server.http.get("/status", headers={"x-api-key": ADMIN_KEY}).raise_for_status().json()

        def states():
            return [
                (it["name"], it["state"], it["running"]) for model in status()["models"] for it in model["replicas"]
            ]

        def reach(*wanted):
            wait_for(lambda: states() == list(wanted), f"the states {wanted}", 60)

        def reload(model=None, **replicas):
            before = server.output.count("reloaded ")
            server.rewrite(configured(model, **replicas))
            wait_for(lambda: server.output.count("reloaded ") > before, "the reload", 60)

        with gateway(config=configured(a={}, b={"api_key": "secret-but-wrong"})) as server:
            yield SimpleNamespace(server=server, a=a, b=b, status=status, reach=reach, reload=reload)
