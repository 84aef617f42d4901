"""Writes a process's usage, each batch exactly once, and reads what all have spent."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Executable, Table, bindparam, delete, select

from tokenway.gateway.access.access import RunningRequest
from tokenway.gateway.access.meter import DAY, HOUR, Batch, Purse, Totals, UsageRow
from tokenway.gateway.database.connecting import next_revision, upsert_into
from tokenway.gateway.database.tables import counters, processes, spending, usage

_ALIVE_SECONDS = 10  # a process that has not written for longer has no running requests to show
_FORGET_AFTER = 90 * DAY  # far longer than any process would go on sending one batch

_REVISION = select(counters.c.revision).where(counters.c.name == "usage")
_LAST_BATCH = select(processes.c.batch).where(processes.c.id == bindparam("id"))
_SPENT = select(spending.c.spender, spending.c.period, spending.c.start, spending.c.tokens).where(
    spending.c.revision > bindparam("known"), spending.c.start > bindparam("long_ago")
)


class Delivery(Struct, frozen=True):
    """What a process writes in one transaction."""

    process: str
    number: int  # of the batch. One that is sent again, because its first fate is unknown, has the same
    batch: Batch | None
    running: Sequence[RunningRequest]


def deliver(connection: Connection, delivery: Delivery) -> None:
    revision = next_revision(connection, "usage")
    counted = connection.scalar(_LAST_BATCH, {"id": delivery.process}) or 0
    if delivery.batch and delivery.number > counted:
        _add(connection, usage, _usage_rows(delivery.batch.usage), added=Totals.__struct_fields__)
        spent = [{**purse._asdict(), "tokens": it, "revision": revision} for purse, it in delivery.batch.spent.items()]
        _add(connection, spending, spent, added=("tokens",))
    running = msgspec.json.encode(delivery.running).decode()
    own = {"id": delivery.process, "batch": max(counted, delivery.number), "running": running}
    _add(connection, processes, [own | {"seen_at": int(time.time())}])


def read_spending(connection: Connection, known: int) -> tuple[int, dict[Purse, float]]:
    """The latest revision, and the totals that have changed since the `known` one."""
    revision: int = connection.execute(_REVISION).scalar_one()
    if revision == known:
        return revision, {}
    bounds = {"known": known if known < revision else -1, "long_ago": int(time.time()) - 32 * DAY}
    return revision, {Purse(*purse): tokens for *purse, tokens in connection.execute(_SPENT, bounds)}


def read_running(connection: Connection, but_of: str) -> list[RunningRequest]:
    """The running requests of the other processes, as they last wrote them."""
    is_alive = processes.c.seen_at > time.time() - _ALIVE_SECONDS
    lists = connection.scalars(select(processes.c.running).where(is_alive, processes.c.id != but_of))
    return [request for each in lists for request in msgspec.json.decode(each, type=list[RunningRequest])]


def forget_old_processes(connection: Connection) -> None:
    connection.execute(delete(processes).where(processes.c.seen_at < time.time() - _FORGET_AFTER))


def _usage_rows(hours: Mapping[UsageRow, Totals]) -> list[dict[str, object]]:
    days: defaultdict[UsageRow, Totals] = defaultdict(Totals)
    for row, totals in hours.items():
        days[row._replace(start=row.start - row.start % DAY)].add(totals, totals.requests)
    return [
        {"seconds": seconds, **row._asdict(), **msgspec.structs.asdict(totals)}
        for seconds, rows in ((HOUR, hours), (DAY, days))
        for row, totals in rows.items()
    ]


def _add(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, object]], added: tuple[str, ...] = ()
) -> None:
    """Inserts the rows. Where one exists, the `added` columns are summed, and the others replaced."""
    if rows:
        connection.execute(_upsert(table, connection.dialect.name, added), rows)


@cache
def _upsert(table: Table, dialect: str, added: tuple[str, ...]) -> Executable:
    insert = upsert_into(table, dialect)
    changes = {
        column.name: column + insert.excluded[column.name] if column.name in added else insert.excluded[column.name]
        for column in table.columns
        if not column.primary_key
    }
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
