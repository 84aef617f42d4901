"""Gateways that have a database, as a company would run them."""

import time

from tests.support.gateway import model_on

ADMIN = "secret-of-root"
HI = [{"role": "user", "content": "Hi"}]


def company_config(engine, database_url, **sections):
    models = [model_on(engine.url, name="m", aliases=["em"]), model_on(engine.url, name="big", budget_weight=10)]
    models.append(model_on(engine.url, name="e", embeddings=True))
    server = {"database_url": database_url, "drain_delay": 0}
    return {"server": server, "models": models, "keys": [{"name": "root", "key": ADMIN, "admin": True}], **sections}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def as_admin(server, method, path, body=None):
    return server.http.request(method, path, json=body, headers=bearer(ADMIN))


def issue(server, name, **terms):
    return as_admin(server, "POST", "/admin/keys", {"name": name, **terms}).raise_for_status().json()["key"]


def chat(server, key, **fields):
    body = {"model": "m", "messages": HI, "max_tokens": 3} | fields
    return server.http.post("/v1/chat/completions", json=body, headers=bearer(key))


def usage_of(server, key=ADMIN, kind="completions", **parameters):
    """The results of the last two days."""
    parameters = {"start_time": int(time.time()) - 86_400} | parameters
    reply = server.http.get(f"/v1/organization/usage/{kind}", params=parameters, headers=bearer(key))
    return [result for bucket in reply.raise_for_status().json()["data"] for result in bucket["results"]]


def total(results, field="input_tokens"):
    return sum(result[field] for result in results)
