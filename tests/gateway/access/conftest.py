import pytest

from tests.gateway.access.valkey_server import valkey_server
from tokenway.gateway.access import Limiter, valkey_ledger


@pytest.fixture
def valkey(monkeypatch):
    monkeypatch.setattr("tokenway.gateway.access.valkey.TIMEOUT", 30)  # a busy machine is not an outage
    monkeypatch.setattr("tokenway.gateway.access.valkey.RECHECK", 0.02)
    with valkey_server() as server:
        yield server


@pytest.fixture
async def gateways(valkey):
    """The limiters of two gateway processes."""
    limiters = [Limiter(valkey_ledger(valkey.url)) for _ in range(2)]
    yield limiters
    for limiter in limiters:
        await limiter.close()
