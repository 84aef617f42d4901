"""The tables, on SQLite and on a real PostgreSQL."""

import random
import subprocess
import sys
from collections import Counter

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tests.gateway.access.postgresql import postgresql_server
from tokenway.gateway.access.issued import IssuedKey
from tokenway.gateway.access.meter import DAY, HOUR, Batch, Purse, Totals, UsageRow
from tokenway.gateway.access.reports import UsageQuery
from tokenway.gateway.database import counting, records
from tokenway.gateway.database.connecting import open_engine
from tokenway.gateway.database.migrations import migrate
from tokenway.gateway.database.summing import sum_usage
from tokenway.gateway.database.tables import metadata
from tokenway.gateway.errors import ConfigError


@pytest.fixture(scope="module")
def postgresql():
    with postgresql_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def address(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "tokenway.db")
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def engine(address):
    engine = open_engine(address)
    migrate(engine)
    yield engine
    engine.dispose()


def test_the_migrations_make_the_tables_that_the_code_expects(engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "tokenway_version"})
        assert compare_metadata(context, metadata) == []


@pytest.mark.slow
def test_gateways_that_start_at_once_all_open_it(address):
    program = """
import asyncio, sys
from tokenway.gateway.access import Access, Keyring, Limiter
from tokenway.gateway.access.meter import Meter
from tokenway.gateway.database import Database
async def main():
    access = Access(Keyring([]), Limiter())
    database = Database(sys.argv[1], access, Meter())
    print(flush=True), sys.stdin.readline()
    await database.open()
    while not database.is_up:
        await asyncio.sleep(0.05)
    print(access.keyring.issued.root_secret)
    await database.close(0)
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program, address], **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    [secret] = {process.communicate(timeout=120)[0].strip() for process in processes}
    assert len(secret) == 64


def test_tables_of_a_later_release_are_refused(engine):
    with engine.begin() as connection:
        connection.execute(text("UPDATE tokenway_version SET version_num = 'later'"))
    with pytest.raises(ConfigError, match="a later release"):
        migrate(engine)


def test_a_key_as_the_first_tables_stored_it_is_read_and_a_damaged_one_is_left_out(engine, caplog):
    body = """{"terms": {"name": "web", "team": "t", "tokens_per_day": 5, "expires_at": 2000000000}, "id": "ab",
        "created_at": 1, "secrets": [{"sha256": "00", "created_at": 1, "expires_at": null}]}"""
    with engine.begin() as connection:
        rows = [{"name": "web", "body": body}, {"name": "broken", "body": "{"}]
        connection.execute(text("INSERT INTO tokenway_records VALUES ('key', :name, 0, :body)"), rows)
        _, changes = records.read_changes(connection, records.Place())
    assert isinstance(changes.keys["web"], IssuedKey)
    assert changes.keys["web"].terms.expiry == 2_000_000_000
    assert changes.keys["broken"] is None
    assert "broken" in caplog.text


def test_a_batch_that_is_sent_again_counts_once(engine):
    row, purse = UsageRow(0, "completions", "t", "k", "u", "m"), Purse("k", "day", 2**35)
    batch = Batch({row: Totals(1, 2**40, 3, 4)}, {purse: 1.5})
    for process, number in [("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", 1)]:
        with engine.begin() as connection:
            counting.deliver(connection, counting.Delivery(process, number, batch, []))
    with engine.begin() as connection:
        [found] = sum_usage(connection, UsageQuery(kind="completions", start=0, end=DAY, bucket_seconds=DAY))
        assert counting.read_spending(connection, -1)[1] == {purse: 4.5}
    assert found[-4:] == (3, 3 * 2**40, 9, 12)


def test_any_report_is_the_sum_of_its_hours(engine):
    dice, batch = random.Random(0), Batch()
    for _ in range(600):
        names = [dice.choice(choices) for choices in (["completions", "embeddings"], "xy", "abc", ["", "u"], "mn")]
        batch.usage[UsageRow(HOUR * dice.randrange(24 * 5), *names)].add(Totals(0, dice.randrange(1, 999)), 1)
    with engine.begin() as connection:
        counting.deliver(connection, counting.Delivery("a", 1, batch, []))
        for _ in range(60):
            start, end = sorted(dice.choice([HOUR, DAY // 2]) * hour for hour in dice.sample(range(30), 2))
            seconds = dice.choice([HOUR, DAY])
            query = UsageQuery(
                kind="completions", start=start, end=end, bucket_seconds=seconds, group_by=["key"], only={"team": ["x"]}
            )
            expected = Counter()
            for row, totals in batch.usage.items():
                if start <= row.start < end and (row.kind, row.team) == ("completions", "x"):
                    expected[row.start - row.start % seconds, row.key] += totals.prompt_tokens
            found = [((each.bucket, each.key), each.prompt_tokens) for each in sum_usage(connection, query)]
            assert found == sorted(expected.items())


@pytest.mark.parametrize(
    "wrong",
    ["mysql://host/name", "sqlite://", "sqlite:///:memory:", "://", "postgresql://u:p@ss@db/x", "/no/such/folder/db"],
)
def test_an_address_that_cannot_last_is_refused(wrong):
    with pytest.raises(ConfigError, match="database_url"):
        open_engine(wrong)
