import asyncio
import time

import msgspec
import pytest

from tests.gateway.access.issuer import new_signing_key, running_issuer
from tokenway.gateway.access import Access, IssuerSettings, Keyring, Limiter, TeamSettings, sign_in
from tokenway.gateway.errors import ForbiddenError, UnauthorizedError, UnavailableError

TEAMS = [TeamSettings(name="search", models=("a",), priority="high"), TeamSettings(name="ads")]


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(sign_in, "RETRY_SECONDS", 0.05)
    with running_issuer() as running:
        yield running


def access_for(issuer, /, **changes):
    fields = {"name": "sso", "issuer": issuer.url, "audience": "tokenway"} | changes
    return Access(Keyring([], teams=TEAMS, issuers=[msgspec.convert(fields, IssuerSettings)]), Limiter())


async def test_a_token_names_the_user_and_chooses_the_team(issuer):
    access = access_for(issuer, user_claim="email")
    identity = await access.identify(issuer.token(email="ada@example.com", groups=["all", "search"], admin=True))
    assert identity.user == "ada@example.com"
    assert (identity.team_name, identity.models, identity.priority) == ("search", ("a",), "high")
    assert not identity.key.admin


async def test_a_service_account_is_known_by_a_claim_inside_another(issuer):
    access = access_for(issuer, team_claim=["kubernetes.io", "namespace"], teams={"ads-prod": "ads"})
    token = issuer.token(sub="system:serviceaccount:ads-prod:bot", **{"kubernetes.io": {"namespace": "ads-prod"}})
    assert (await access.identify(token)).team_name == "ads"


async def test_users_of_a_team_share_a_cache_and_an_account_but_no_stored_response(issuer):
    access = access_for(issuer)
    tokens = [issuer.token(), issuer.token(sub="bob"), issuer.token(groups=["ads"])]
    ada, bob, ada_in_ads = [await access.identify(token) for token in tokens]
    assert (ada.account, ada.cache_salt) == (bob.account, bob.cache_salt)
    assert ada.cache_salt != ada_in_ads.cache_salt
    assert len({ada.owner, bob.owner, ada_in_ads.owner}) == 3


@pytest.mark.parametrize("groups", [None, [], ["finance"], "Search", [["search"]], {"search": 1}])
async def test_a_token_that_names_no_team_is_forbidden(issuer, groups):
    with pytest.raises(ForbiddenError):
        await access_for(issuer).identify(issuer.token(groups=groups))


async def test_with_a_mapping_a_group_that_is_named_like_a_team_does_not_join_it(issuer):
    with pytest.raises(ForbiddenError):
        await access_for(issuer, teams={"staff": "ads"}).identify(issuer.token(groups=["search"]))


@pytest.mark.parametrize(
    "changes",
    [
        {"exp": 1},
        {"exp": None},
        {"exp": "soon"},
        {"exp": float("inf")},
        {"nbf": 2**35},
        {"aud": "another service"},
        {"aud": None},
        {"iss": "https://elsewhere.invalid"},
        {"iss": None},
        {"sub": None},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": "a secret that anyone could have chosen"},
        {"algorithm": "PS256"},
        {"algorithm": "ES256", "key": new_signing_key("ES256")},
        {"key": new_signing_key()},
        {"key": new_signing_key(), "kid": "unknown"},
    ],
    ids=lambda changes: str({name: value for name, value in changes.items() if name != "key"}),
)
async def test_a_token_that_is_wrong_in_any_way_is_refused(issuer, changes):
    with pytest.raises(UnauthorizedError):
        await access_for(issuer).identify(issuer.token(**changes))


@pytest.mark.parametrize("text", ["..", "a.b.c", "e30.e30.", "e30.W10.", "\xff.\xff.\xff"])
async def test_what_only_looks_like_a_token_is_refused(issuer, text):
    with pytest.raises(UnauthorizedError):
        await access_for(issuer).identify(text)


async def test_a_token_that_was_taken_is_refused_once_it_has_expired(issuer, monkeypatch):
    access, token, now = access_for(issuer), issuer.token(), time.time()
    await access.identify(token)
    monkeypatch.setattr(time, "time", lambda: now + 601)
    with pytest.raises(UnauthorizedError, match="expired"):
        await access.identify(token)


async def test_a_new_signing_key_is_fetched_and_a_withdrawn_one_stops_working(issuer):
    access, old = access_for(issuer), issuer.token()
    await access.identify(old)
    issuer.keys = {"second": new_signing_key("ES256")}
    assert (await access.identify(issuer.token(kid="second", algorithm="ES256"))).user == "ada"
    with pytest.raises(UnauthorizedError):
        await access.identify(old)


async def test_made_up_key_ids_share_one_fetch(issuer):
    access = access_for(issuer)
    await access.identify(issuer.token())
    tokens = [issuer.token(kid=str(number), key=issuer.keys["first"]) for number in range(50)]
    refusals = await asyncio.gather(*map(access.identify, tokens), return_exceptions=True)
    assert {type(refusal) for refusal in refusals} == {UnauthorizedError}
    assert issuer.fetches == 2


async def test_known_keys_outlast_their_issuer_and_a_reload(issuer):
    access = access_for(issuer)
    await access.identify(issuer.token())
    issuer.is_down = True
    with pytest.raises(UnavailableError):
        await access_for(issuer).identify(issuer.token())
    access.change_keys(access_for(issuer).keyring)
    assert (await access.identify(issuer.token(sub="bob"))).user == "bob"


@pytest.mark.parametrize("changes", [{"issuer": "http://example.com"}, {"algorithms": ["HS256"]}, {"audience": ""}])
def test_settings_that_would_let_others_make_tokens_are_refused(issuer, changes):
    with pytest.raises(msgspec.ValidationError):
        access_for(issuer, **changes)
