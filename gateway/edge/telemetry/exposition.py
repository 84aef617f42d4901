"""The /metrics page, for one process or for all the workers."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import prometheus_client
from prometheus_client import Metric, multiprocess, values
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from tokenway.gateway.edge.telemetry.metrics import GONE, Metrics

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def shared_between_workers() -> Iterator[Callable[[int], None]]:
    """Workers forked in this block count into files, which outlive them. Yields what to call with a dead one's pid."""
    with tempfile.TemporaryDirectory(prefix="tokenway-metrics-") as folder:
        os.environ[_FOLDER] = folder
        pid = cache(os.getpid)  # it is asked for on every increment
        os.register_at_fork(after_in_child=pid.cache_clear)
        values.ValueClass = values.MultiProcessValue(pid)  # type: ignore[no-untyped-call]  # the import chose another
        yield multiprocess.mark_process_dead


def metrics_page(metrics: Metrics, *, workers: int) -> Callable[[Request], Awaitable[Response]]:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    source = multiprocess.MultiProcessCollector(None) if workers > 1 else metrics.registry  # type: ignore[no-untyped-call]
    page = _WithoutTheDeparted(source.collect)

    async def scrape(_: Request) -> Response:
        metrics.sample()
        text = await asyncio.to_thread(prometheus_client.generate_latest, page)
        return Response(text, media_type="text/plain; version=0.0.4")

    return scrape


class _WithoutTheDeparted(Collector):
    """Discovered replicas come and go for ever, and a series cannot be taken out of a worker's file."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> list[Metric]:
        families = list(self._collect())
        present = {
            (sample.labels["model"], sample.labels["replica"])
            for family in families
            if family.name == "tokenway_replica_capacity"
            for sample in family.samples
            if sample.value
        }
        for family in families:
            if family.name.startswith("tokenway_replica_"):
                family.samples = [it for it in family.samples if (it.labels["model"], it.labels["replica"]) in present]
            elif family.name == "tokenway_model_up":
                family.samples = [it for it in family.samples if it.value != GONE]
        return families
