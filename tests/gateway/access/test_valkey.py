import asyncio
import logging
import subprocess
import sys

import pytest

from tokenway.gateway.access import KeySettings, valkey_ledger
from tokenway.gateway.errors import ApiError, ConfigError

pytestmark = pytest.mark.slow
ONE_AT_A_TIME = KeySettings(name="a", key="a", max_concurrency=1)


async def admitted(limiter, key=ONE_AT_A_TIME):
    try:
        return await limiter.admit(key)
    except ApiError:
        return None


async def eventually(attempt):
    async with asyncio.timeout(20):  # less than a permit lasts
        while not (result := await attempt()):
            await asyncio.sleep(0.02)
    return result


async def until_back(caplog, times=1):
    async def is_back():
        return caplog.text.count("is back") >= times

    await eventually(is_back)


async def test_gateways_share_one_budget(gateways):
    key = KeySettings(name="a", key="a", requests_per_minute=3)
    assert [bool(await admitted(gateways[turn % 2], key)) for turn in range(5)] == [True] * 3 + [False] * 2


async def test_a_permit_lasts_as_long_as_its_gateway_and_no_longer(gateways, monkeypatch):
    monkeypatch.setattr("tokenway.gateway.access.valkey.PERMIT_SECONDS", 2.0)
    assert await admitted(gateways[0])
    await asyncio.sleep(2.5)
    assert not await admitted(gateways[1])
    await gateways[0].close()  # with the grant never released, as in a crash
    await eventually(lambda: admitted(gateways[1]))


@pytest.mark.parametrize("fault", ["kill", "hang"])
async def test_limits_hold_in_process_while_the_server_is_out(gateways, valkey, monkeypatch, caplog, fault):
    caplog.set_level(logging.INFO)
    first, second = gateways
    before = await admitted(first)
    getattr(valkey, fault)()
    with monkeypatch.context() as patch:
        patch.setattr("tokenway.gateway.access.valkey.TIMEOUT", 0.1)
        assert not await admitted(first)
        await before.release(0)
        during = await admitted(first)
    assert during
    assert caplog.text.count("in this process alone") == 1
    assert "127.0.0.1" not in caplog.text

    valkey.start() if fault == "kill" else valkey.resume()
    await until_back(caplog)
    assert not await admitted(second)
    await during.release(0)
    assert await admitted(second)


async def test_a_gateway_starts_while_the_server_is_down(gateways, valkey, caplog):
    caplog.set_level(logging.INFO)
    valkey.kill()
    assert await admitted(gateways[0])
    valkey.start()
    await until_back(caplog)
    assert not await admitted(gateways[1])


async def test_a_cancelled_request_leaves_no_permit_behind(gateways):
    for turns in range(30):
        task = asyncio.create_task(admitted(gateways[0]))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled() and (grant := task.result()):
            release = asyncio.create_task(grant.release(0))
            await asyncio.sleep(0)
            release.cancel()
        await (await eventually(lambda: admitted(gateways[1]))).release(0)


def test_a_malformed_url_is_refused_without_showing_its_password():
    with pytest.raises(ConfigError) as raised:
        valkey_ledger("http://:sesame@127.0.0.1")
    assert "sesame" not in str(raised.value)


def test_the_client_library_is_loaded_only_when_needed():
    program = "import sys; from tokenway.gateway.access import Limiter; Limiter(None); print('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
