"""What a database costs a request, and how long a report takes from a large one."""

import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
from sqlalchemy import insert, text

from benchmarks.contest import Settings, contest, samples, stations
from benchmarks.figures import OURS, Comparison, Target
from benchmarks.gateways import MOST_STREAMS, Launch, configured, tokenway
from benchmarks.load import API_KEY, Load, session
from benchmarks.upstream import Pace
from tests.support.engines import MODEL
from tokenway.gateway.access import new_key
from tokenway.gateway.access.issued import IssuedKey
from tokenway.gateway.access.meter import DAY, HOUR
from tokenway.gateway.access.settings import IssuedTerms, digest_of
from tokenway.gateway.database.connecting import open_engine
from tokenway.gateway.database.migrations import migrate
from tokenway.gateway.database.tables import records

WITHOUT = "no database"
_FILL = """
WITH RECURSIVE
    starts(at) AS (SELECT CAST(:first AS BIGINT) UNION ALL SELECT at + :seconds FROM starts WHERE at + :seconds < :end),
    keys(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM keys WHERE n < :keys)
INSERT INTO tokenway_usage
SELECT :seconds, at, 'completions', 'team-' || (n % 30), 'key-' || n, '', 'model', :hours, 90 * :hours, 0, 10 * :hours
FROM starts CROSS JOIN keys
"""


async def database(settings: Settings) -> list[Comparison]:
    # A turn lasts several seconds, so that it has its share of what is done once a second.
    chats = Load(clients=8, requests=settings.sized(600), tokens=16, pace=Pace(0.005), stream=False)
    today = int(time.time()) // DAY * DAY
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/tokenway.db"
        fill(address, today, keys=settings.sized(10_000), used_keys=settings.sized(1000))
        async with stations({OURS: partial(_recipe, address), WITHOUT: tokenway}) as running:
            entries = {name: (station, chats) for name, station in running.items()}
            outcomes = await contest(entries, settings.rounds)
            seconds = [await _time_report(running[OURS].url, today) for _ in range(settings.repeats)]
    cpu = samples(outcomes, lambda outcome: 1e6 * outcome.cpu_seconds / chats.requests)
    return [
        Comparison("Short chat with a database", "µs of CPU per request", cpu, [Target(WITHOUT, 1.05)], paired=True),
        Comparison("A month's usage by key and day", "seconds", {OURS: seconds}, [Target(None, 1)]),
    ]


def fill(address: str, today: int, keys: int, used_keys: int) -> None:
    """The first key is the load's own. Some of the others have usage in every hour of the last year."""
    terms = [IssuedTerms(name="load", team="load", admin=True)]
    terms += [IssuedTerms(name=f"key-{number}", team=f"team-{number % 30}") for number in range(1, keys)]
    digests = [digest_of(API_KEY).hex(), *(new_key()[1] for _ in range(1, keys))]
    issued = map(IssuedKey.new, terms, digests)
    rows = [{"name": key.terms.name, "body": msgspec.json.encode(key).decode()} for key in issued]
    engine = open_engine(address)
    migrate(engine)
    with engine.begin() as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(text("SET LOCAL statement_timeout = 0"))
        connection.execute(insert(records).values(kind="key", revision=0), rows)
        for seconds in HOUR, DAY:
            span = {"first": today - 365 * DAY, "end": today, "seconds": seconds, "hours": seconds // HOUR}
            connection.execute(text(_FILL), span | {"keys": used_keys})
    engine.dispose()


def _recipe(address: str, port: int, upstream: str, folder: Path) -> Launch:
    models = [{"name": MODEL, "replicas": [{"backend": "vllm", "url": upstream, "max_concurrency": MOST_STREAMS}]}]
    teams = [{"name": "load", "tokens_per_month": 10**12}]
    return configured(port, folder, models, keys=[], teams=teams, server={"database_url": address})


async def _time_report(url: str, today: int) -> float:
    query = {"start_time": today - 31 * DAY, "end_time": today, "limit": 31, "group_by": "api_key_id"}
    async with session() as http:
        began = time.monotonic()
        async with http.get(f"{url}/v1/organization/usage/completions", params=query, raise_for_status=True) as reply:
            body = await reply.read()
        seconds = time.monotonic() - began
    if {result["num_model_requests"] for day in msgspec.json.decode(body)["data"] for result in day["results"]} != {24}:
        raise RuntimeError("the report does not have every key's 24 requests a day")
    return seconds
