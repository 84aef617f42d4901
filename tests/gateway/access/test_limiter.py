"""The same rules hold in process and in Valkey."""

import asyncio

import pytest

from tokenway.gateway.access import KeySettings, Limiter
from tokenway.gateway.edge.api.rate_headers import rate_headers
from tokenway.gateway.errors import ApiError
from tokenway.gateway.http_errors import as_http


@pytest.fixture(params=["local", pytest.param("valkey", marks=pytest.mark.slow)])
def limiter(request):
    return Limiter(None) if request.param == "local" else request.getfixturevalue("gateways")[0]


def key(name="a", **limits):
    return KeySettings(name=name, key=name, **limits)


def headers(grant_or_error):
    """Those that the HTTP door sends."""
    own = as_http(grant_or_error).headers if isinstance(grant_or_error, ApiError) else {}
    return own | rate_headers(grant_or_error.allowances)


async def refusal(attempt):
    with pytest.raises(ApiError) as raised:
        await attempt
    assert (as_http(raised.value).status, raised.value.code) == (429, "rate_limit_exceeded")
    return raised.value


async def test_a_key_without_limits_has_no_headers(limiter):
    grant = await limiter.admit(key())
    await grant.reserve(10**9)
    await grant.release(10**9)
    assert headers(grant) == {}


async def test_requests_are_counted_for_each_key(limiter):
    first = await limiter.admit(key(requests_per_minute=2))
    assert headers(first) == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "30s",
    }
    await limiter.admit(key(requests_per_minute=2))
    error = await refusal(limiter.admit(key(requests_per_minute=2)))
    assert "2 requests per minute" in str(error)
    assert headers(error)["x-ratelimit-remaining-requests"] == "0"
    assert 20 < int(headers(error)["retry-after"]) <= 30
    await limiter.admit(key("b", requests_per_minute=2))


async def test_a_burst_gets_exactly_the_permits_there_are(limiter):
    limited = key(max_concurrency=5)
    results = await asyncio.gather(*[limiter.admit(limited) for _ in range(200)], return_exceptions=True)
    grants = [result for result in results if not isinstance(result, ApiError)]
    assert len(grants) == 5
    await grants[0].release(0)
    await limiter.admit(limited)
    assert "5 requests at once" in str(await refusal(limiter.admit(limited)))


async def test_a_refused_request_is_not_counted(limiter):
    limited = key(requests_per_minute=2, max_concurrency=1)
    grant = await limiter.admit(limited)
    for _ in range(3):
        await refusal(limiter.admit(limited))
    await grant.release(0)
    await limiter.admit(limited)


async def test_the_prompt_is_charged_first_and_refunded_if_unused(limiter):
    limited = key(tokens_per_minute=10)
    first, second = await limiter.admit(limited), await limiter.admit(limited)
    await first.reserve(8)
    assert headers(first)["x-ratelimit-remaining-tokens"] == "2"
    await refusal(second.reserve(8))
    await first.release(0)
    await second.reserve(8)


async def test_a_long_answer_runs_up_a_debt(limiter):
    limited = key(tokens_per_minute=10)
    grant = await limiter.admit(limited)
    await grant.reserve(5)
    await grant.release(29)
    error = await refusal(limiter.admit(limited))
    assert 110 < int(headers(error)["retry-after"]) <= 120
    assert headers(error)["x-ratelimit-reset-tokens"].startswith("2m")


async def test_the_budget_comes_back_with_time(limiter):
    limited = key(tokens_per_minute=60_000)
    await (await limiter.admit(limited)).release(60_000)
    await asyncio.sleep(0.11)
    grant = await limiter.admit(limited)
    await grant.reserve(100)
    assert 0 <= int(headers(grant)["x-ratelimit-remaining-tokens"]) < 30_000


async def test_a_prompt_that_can_never_fit_says_so(limiter):
    error = await refusal((await limiter.admit(key(tokens_per_minute=10))).reserve(11))
    assert "11 tokens" in str(error)
    assert headers(error)["x-should-retry"] == "false"
