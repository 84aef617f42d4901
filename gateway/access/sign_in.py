"""Checks the tokens of OpenID Connect issuers."""

import asyncio
import logging
import ssl
import time
from collections.abc import Iterable, Mapping
from typing import Any

import aiohttp
import jwt
import msgspec
from cachetools import LRUCache
from msgspec import Struct

from tokenway.gateway.access.identity import SignedIn, unauthorized
from tokenway.gateway.access.settings import ClaimPath, IssuerSettings, digest_of, is_safe_to_fetch
from tokenway.gateway.errors import UnavailableError

log = logging.getLogger("tokenway.access")

REFRESH_SECONDS = 300.0
RETRY_SECONDS = 2.0  # between fetches, so that tokens with made-up key ids cannot have the issuer flooded
CLOCK_SKEW = 30  # seconds by which a token may seem to come from the future. An expired one gets none
_FETCH_SECONDS = 5.0
_MOST_DOCUMENT_BYTES = 1 << 20
_MOST_REMEMBERED = 10_000  # tokens


class _Discovery(Struct):
    issuer: str
    jwks_uri: str


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class SignIn:
    """The issuers of one config."""

    def __init__(self, settings: Iterable[IssuerSettings], previous: "SignIn | None" = None) -> None:
        """An issuer that is as in the `previous` config keeps its keys, which it may not be able to fetch again."""
        known = previous._issuers if previous else {}
        self._issuers: dict[str, _Issuer] = {}
        for each in settings:
            old = known.get(each.issuer)
            self._issuers[each.issuer] = old if old and old.settings == each else _Issuer(each, old)

    async def check(self, token: str) -> SignedIn:
        """Raises UnauthorizedError unless an issuer has signed the token for this server, and it has not expired."""
        digest = digest_of(token)
        for issuer in self._issuers.values():
            if (known := issuer.checked.get(digest)) and known.expiry > time.time():
                issuer.refresh_if_due()
                return known
        try:
            unchecked = jwt.decode_complete(token, options={"verify_signature": False})
            issuer_url = unchecked["payload"].get("iss")
            if not isinstance(issuer_url, str) or issuer_url not in self._issuers:
                raise jwt.InvalidIssuerError("its issuer is not one that this server trusts")
            issuer = self._issuers[issuer_url]
            signed_in = issuer.checked[digest] = await issuer.check(token, unchecked["header"])
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            cause = str(error) if isinstance(error, jwt.PyJWTError) else "it is malformed"
            raise unauthorized(f"the token is not valid: {cause:.200}") from None
        return signed_in


class _Issuer:
    """One issuer's signing keys, which are fetched when they are old, or when a token names another."""

    def __init__(self, settings: IssuerSettings, old: "_Issuer | None") -> None:
        self.settings = settings
        self.checked: LRUCache[bytes, SignedIn] = LRUCache(_MOST_REMEMBERED)  # by the token's SHA-256
        is_same_source = old is not None and old.settings.jwks_url == settings.jwks_url
        self._keys: list[dict[str, Any]] | None = old._keys if old and is_same_source else None
        self._tried_at = -REFRESH_SECONDS
        self._has_failed = False
        self._fetching: asyncio.Task[None] | None = None

    async def check(self, token: str, header: Mapping[str, Any]) -> SignedIn:
        settings = self.settings
        if header.get("alg") not in settings.algorithms:
            raise jwt.InvalidAlgorithmError(f"it must be signed with {' or '.join(settings.algorithms)}")
        claims = jwt.decode(
            token,
            jwt.PyJWK(await self._key_for(header), header["alg"]).key,
            algorithms=list(settings.algorithms),
            audience=settings.audience,
            issuer=settings.issuer,
            leeway=CLOCK_SKEW,
            options={"require": ["exp", "iss", "aud", "sub"]},
        )
        if float(claims["exp"]) <= time.time():
            raise jwt.ExpiredSignatureError("Signature has expired")
        user = _claim(claims, settings.user_claim)
        if not (isinstance(user, str) and user):
            raise jwt.InvalidTokenError("it lacks the claim that names the user")
        groups = _claim(claims, settings.team_claim)
        names = tuple(name for name in (groups if isinstance(groups, list) else [groups]) if isinstance(name, str))
        return SignedIn(settings.name, claims["sub"], user, names, float(claims["exp"]))

    def refresh_if_due(self) -> None:
        """No request waits for this."""
        self._fetch_unless_tried_within(RETRY_SECONDS if self._has_failed else REFRESH_SECONDS)

    async def _key_for(self, header: Mapping[str, Any]) -> dict[str, Any]:
        self.refresh_if_due()
        if key := self._find(header):
            return key
        if not self._fetching:
            # The issuer may have begun to sign with a new key just after the last fetch.
            await asyncio.sleep(self._tried_at + RETRY_SECONDS - time.monotonic())
            self._fetch_unless_tried_within(RETRY_SECONDS / 2)
        if self._fetching:
            await asyncio.shield(self._fetching)
        if key := self._find(header):
            return key
        if self._has_failed:
            raise UnavailableError("the token's issuer cannot be reached", code="issuer_unavailable", retry_after=2)
        raise jwt.InvalidSignatureError("its issuer has no such signing key")

    def _find(self, header: Mapping[str, Any]) -> dict[str, Any] | None:
        """A token may leave out the id of a key that is the only one."""
        keys = self._keys or []
        if "kid" not in header:
            return keys[0] if len(keys) == 1 else None
        return next((key for key in keys if key.get("kid") == header["kid"]), None)

    def _fetch_unless_tried_within(self, seconds: float) -> None:
        if not self._fetching and time.monotonic() - self._tried_at >= seconds:
            self._fetching = asyncio.create_task(self._fetch())

    async def _fetch(self) -> None:
        """If it fails, the last keys stay in use."""
        try:
            keys = [key for key in await _fetch_keys(self.settings) if key.get("use", "sig") == "sig"]
        except (aiohttp.ClientError, OSError, TimeoutError, ValueError) as error:
            if not self._has_failed:
                cause = str(error) or "timed out"
                log.warning("the signing keys of the issuer %s cannot be fetched: %.200s", self.settings.name, cause)
            self._has_failed = True
        else:
            if keys != self._keys:
                self.checked.clear()
            self._keys = keys
            self._has_failed = False
        finally:
            self._tried_at = time.monotonic()
            self._fetching = None


async def _fetch_keys(settings: IssuerSettings) -> list[dict[str, Any]]:
    headers = {"authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
    tls = await asyncio.to_thread(ssl.create_default_context, cafile=settings.ca_file)
    timeout = aiohttp.ClientTimeout(_FETCH_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as http:

        async def get(url: str) -> bytearray:
            body = bytearray()
            async with http.get(url, ssl=tls, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise ValueError(f"{reply.url.path} answered {reply.status}")
                async for piece in reply.content.iter_any():
                    body += piece
                    if len(body) > _MOST_DOCUMENT_BYTES:
                        raise ValueError(f"{reply.url.path} is longer than {_MOST_DOCUMENT_BYTES} bytes")
            return body

        url = settings.jwks_url
        if not url:
            document = await get(f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration")
            discovery = msgspec.json.decode(document, type=_Discovery)
            if discovery.issuer != settings.issuer:
                raise ValueError(f"it calls itself {discovery.issuer!r}: write `issuer` so")
            if not is_safe_to_fetch(url := discovery.jwks_uri):
                raise ValueError("its keys are not served over https")
        return msgspec.json.decode(await get(url), type=_KeySet).keys


def _claim(claims: Mapping[str, Any], path: ClaimPath) -> object:
    value: object = claims
    for name in [path] if isinstance(path, str) else path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
