import asyncio

import pytest

from tokenway.backends.remote.client import Client


@pytest.fixture
async def closing_clients(monkeypatch):
    """Closes the connections of every adapter that a test makes, as a gateway would at its end."""
    clients, initialize = [], Client.__init__

    def recording(client, spec):
        initialize(client, spec)
        clients.append(client)

    monkeypatch.setattr(Client, "__init__", recording)
    yield
    for client in clients:
        client.close()
    await asyncio.sleep(0)  # a transport closes its socket on the loop's next turn
