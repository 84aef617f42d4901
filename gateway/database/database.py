"""Keeps one process in step with the database. Only admins' changes and reports ever wait for it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import TypeVar

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from tokenway.gateway.access import Access
from tokenway.gateway.access.access import RunningRequest
from tokenway.gateway.access.meter import Meter, Purse
from tokenway.gateway.access.reports import UsageQuery, UsageSum
from tokenway.gateway.database import counting, records
from tokenway.gateway.database.connecting import PATIENCE_SECONDS, open_engine
from tokenway.gateway.database.migrations import migrate
from tokenway.gateway.database.summing import sum_usage
from tokenway.gateway.errors import ConfigError, UnavailableError

log = logging.getLogger("tokenway.database")

T = TypeVar("T")
ROUND_SECONDS = 1.0  # between readings of the keys, and between writings of usage
_START_SECONDS = 5.0  # that a start waits for the first reading
_REPORTS_AT_ONCE = 2


class Database:
    """The database of one gateway process. Make it, `open` it, and `close` it."""

    def __init__(self, address: str, access: Access, meter: Meter) -> None:
        self._engine = open_engine(address)
        self._access = access
        self._meter = meter
        self._is_migrated = asyncio.Event()
        self._failing: set[str] = {"opening"}  # the duties whose last round failed
        self._has_warned = False
        self._place = records.Place()
        self._reading = asyncio.Lock()
        self._spending_revision = -1
        self._batches = 0  # that the database is known to have
        self._had_running = False
        self._reports = asyncio.Semaphore(_REPORTS_AT_ONCE)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by account
        self._following: list[asyncio.Task[None]] = []

    @property
    def is_up(self) -> bool:
        return not self._failing

    async def open(self) -> None:
        """Raises ConfigError if waiting will not help. A server that is down is tried again in the background."""
        opening = asyncio.create_task(self._open())
        self._following.append(opening)
        await asyncio.wait([opening], timeout=_START_SECONDS)
        if opening.done():
            opening.result()
        else:
            opening.add_done_callback(_log_failure)

    async def close(self, patience: float) -> None:
        """Writes the last usage, for which it waits up to `patience` seconds. What is left then goes to the log."""
        meter = self._meter
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(patience, _START_SECONDS)):
                    await self._write_the_rest()
        finally:
            for task in self._following:
                task.cancel()
            for batch in filter(None, (meter.being_written, meter.unwritten)):
                for row, totals in batch.usage.items():
                    fields = row._asdict() | msgspec.structs.asdict(totals)
                    log.error("usage that may not be in the database: %s", msgspec.json.encode(fields).decode())
            await asyncio.gather(*self._following, return_exceptions=True)
            self._engine.dispose()

    async def change(
        self, kind: records.RecordKind, name: str, shape: type[T], change: Callable[[T | None], T | None]
    ) -> None:
        """Changes a record, and puts that in force here. See `change_record`. Raises ApiError."""
        await self._for_caller(lambda connection: records.change_record(connection, kind, name, shape, change))
        with suppress(UnavailableError):  # it is stored, and the next round reads it
            await self.catch_up()

    async def catch_up(self) -> None:
        """Reads the changes of other gateways now, and not in the next round. Raises UnavailableError."""
        await self._unless_down(self._read_records)

    async def report(self, query: UsageQuery, account: str) -> list[UsageSum]:
        """An account's reports are made one after another, so that it cannot keep others from theirs."""
        async with self._turns[account], self._reports:
            return await self._for_caller(lambda connection: sum_usage(connection, query))

    async def running_elsewhere(self) -> list[RunningRequest]:
        return await self._for_caller(lambda connection: counting.read_running(connection, self._access.process_id))

    async def _open(self) -> None:
        while not await self._passes("opening", self._prepare):
            await asyncio.sleep(ROUND_SECONDS / 4)
        self._is_migrated.set()
        for duty in self._read_records, self._write_usage:
            self._following.append(asyncio.create_task(self._repeat(duty)))

    async def _prepare(self) -> None:
        try:
            await _on_thread(partial(migrate, self._engine))
        except DBAPIError as error:
            # A server may come, and a file's lock may be freed. Nothing else will pass.
            is_file = self._engine.dialect.name == "sqlite"
            if isinstance(error, OperationalError) and (not is_file or "locked" in str(error)):
                raise
            raise ConfigError(f"server.database_url: it cannot be used: {_cause(error)}") from None
        await self._transact(counting.forget_old_processes)
        await self._write_usage()  # so that budgets are known before any key is
        await self._read_records()

    async def _repeat(self, duty: Callable[[], Awaitable[None]]) -> None:
        while True:
            began = time.monotonic()
            await self._passes(duty.__name__, duty)
            await asyncio.sleep(began + ROUND_SECONDS - time.monotonic())

    async def _passes(self, name: str, duty: Callable[[], Awaitable[None]]) -> bool:
        try:
            await duty()
        except ConfigError:
            raise
        except Exception as error:  # whatever it is, revocations must go on arriving
            if not self._has_warned:
                log.warning("the database failed, so known keys go on, and usage is kept for later: %s", _cause(error))
            self._has_warned = True
            self._failing.add(name)
            return False
        self._failing.discard(name)
        if self._has_warned and self.is_up:
            self._has_warned = False
            log.info("the database is back")
        return True

    async def _read_records(self) -> None:
        async with self._reading:
            known = self._place
            if found := await self._transact(lambda connection: records.read_changes(connection, known)):
                self._place, changes = found
                self._access.apply(changes)

    async def _write_usage(self) -> None:
        batch = self._meter.next_batch()
        running = self._access.running()
        delivery = counting.Delivery(self._access.process_id, self._batches + bool(batch), batch, running)
        has_news = batch or running or self._had_running
        known = self._spending_revision

        def exchange(connection: Connection) -> tuple[int, dict[Purse, float]]:
            if has_news:
                counting.deliver(connection, delivery)
            return counting.read_spending(connection, known)

        self._spending_revision, spent = await self._transact(exchange)
        self._batches = delivery.number
        self._had_running = bool(running)
        self._meter.note_written(spent)

    async def _write_the_rest(self) -> None:
        if not self._meter.count_unwritten:
            return
        await self._is_migrated.wait()
        for task in self._following:  # a round that this breaks off is sent again
            task.cancel()
        while self._meter.count_unwritten:
            if not await self._passes("_write_usage", self._write_usage):
                await asyncio.sleep(ROUND_SECONDS / 4)

    async def _for_caller(self, work: Callable[[Connection], T]) -> T:
        return await self._unless_down(partial(self._transact, work))

    async def _unless_down(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._is_migrated.is_set():
            try:
                return await work()
            except (SQLAlchemyError, TimeoutError) as error:
                log.warning("the database failed a request: %s", _cause(error))
        raise UnavailableError("the database cannot be reached", code="database_unavailable", retry_after=1)

    async def _transact(self, work: Callable[[Connection], T]) -> T:
        def run() -> T:
            with self._engine.begin() as connection:
                return work(connection)

        async with asyncio.timeout(PATIENCE_SECONDS + 5):
            return await _on_thread(run)


async def _on_thread(work: Callable[[], T]) -> T:
    """Runs it on a daemon thread. One of a pool's would keep the process from ending while the server hangs."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, name="tokenway-database", daemon=True).start()
    return await asyncio.wrap_future(result)


def _log_failure(opening: asyncio.Task[None]) -> None:
    if not opening.cancelled() and (error := opening.exception()):
        log.error("this gateway will not become ready: %s", error)


def _cause(error: Exception) -> str:
    """The driver's own first line, which has no statement and no password."""
    own = error.orig if isinstance(error, DBAPIError) else error
    return str(own).strip().partition("\n")[0] or "timed out"
