"""Reads from vLLM's metrics how many ranks it has, and the load of each."""

import re

from tokenway.backends.interface import EngineError, Load
from tokenway.backends.remote.client import read_whole
from tokenway.backends.remote.engine import RemoteEngine

RANK_HEADER = "x-data-parallel-rank"
_GAUGE = re.compile(rb'\nvllm:num_requests_(running|waiting)\{(?:[^\n]*?,)?engine="(\d+)"[^\n]*\} (\d+)')


async def read_loads(engine: RemoteEngine) -> list[Load]:
    """One for each rank, in the order that the header counts them. Raises EngineError if the metrics have none."""
    loads = loads_in(await read_whole(await engine.open("/metrics", None)))
    if not loads:
        raise EngineError("/metrics has no count of requests")
    return loads


def loads_in(metrics: bytes | bytearray) -> list[Load]:
    """The labels number all of a deployment's ranks, and one server may have only some of those."""
    counts = {(kind.decode(), int(rank)): int(count) for kind, rank, count in _GAUGE.findall(metrics)}
    ranks = sorted({rank for _, rank in counts})
    return [Load(counts.get(("running", rank), 0), counts.get(("waiting", rank), 0)) for rank in ranks]
