"""The gateway's own lag and lack of descriptors are not taken for an engine's fault."""

import asyncio
import resource
import time

import pytest

from tests.backends.remote.scripted import scripted, spec_for, whole
from tests.support.engines import free_port
from tokenway.backends import OverloadedError, UnreachableError
from tokenway.backends.overload import lag_free_timeout
from tokenway.backends.remote.client import Client, read_whole


async def test_a_lag_free_timeout_still_expires():
    with pytest.raises(TimeoutError):
        async with lag_free_timeout(0.01):
            await asyncio.Event().wait()


async def test_a_connection_is_made_however_long_the_event_loop_is_held_up():
    async with scripted(whole(b"ok")) as server:
        client = Client(spec_for(server.url, connect_timeout=0.2))
        asyncio.get_running_loop().call_soon(time.sleep, 0.4)
        assert await read_whole(await client.send("/")) == b"ok"
        client.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_lack_of_descriptors_is_overload(host):
    async with scripted() as server:
        client = Client(spec_for(server.url.replace("127.0.0.1", host)))
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
        try:
            [error] = await asyncio.gather(client.send("/"), return_exceptions=True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert isinstance(error, OverloadedError)


async def test_a_closed_port_is_the_engines_fault():
    with pytest.raises(UnreachableError):
        await Client(spec_for(f"http://127.0.0.1:{free_port()}")).send("/")
