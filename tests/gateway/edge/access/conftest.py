import pytest

from tests.gateway.edge.access.valkey import valkey_server
from tokenway.gateway.edge.access import Limiter, shared, valkey_ledger


@pytest.fixture
def valkey(monkeypatch):
    monkeypatch.setattr(shared, "TIMEOUT", 30)  # a busy machine is not an outage
    monkeypatch.setattr(shared, "RECHECK", 0.02)
    with valkey_server() as server:
        yield server


@pytest.fixture
async def gateways(valkey):
    """The limiters of two gateway processes."""
    limiters = [Limiter(valkey_ledger(valkey.url)) for _ in range(2)]
    yield limiters
    for limiter in limiters:
        await limiter.close()
