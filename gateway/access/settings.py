"""Keys, teams and issuers of sign-in tokens, as the operator describes them. docs/config.md has each field."""

import hashlib
from datetime import UTC, datetime
from ipaddress import ip_address
from math import inf
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from tokenway.gateway.schema import Priority

Limit = Annotated[int, Meta(ge=1, le=10**12)]
Label = Annotated[str, Meta(min_length=1, max_length=128)]
PlainName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,127}$(?!\n)")]  # fit for a path and a header
_LAST_MOMENT = 253_402_300_799  # the end of the year 9999
Moment = Annotated[int, Meta(ge=0, le=_LAST_MOMENT)] | datetime  # Unix seconds, or as RFC 3339 writes it
ClaimPath = str | tuple[str, ...]  # a claim, or the way to one inside others
# Only those with a public key: with a shared secret, whoever can check a token can also make one.
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a key or a team allows. A request must be within both its key's and its team's."""

    name: Label
    models: tuple[str, ...] | None = None
    priority: Priority | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrency: Limit | None = None
    tokens_per_day: Limit | None = None
    tokens_per_month: Limit | None = None

    @property
    def has_limits(self) -> bool:
        """Whether it has any but a budget."""
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrency)

    @property
    def has_budget(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def ledger_name(self) -> str:
        """What its use is counted under."""
        return self.name

    @property
    def subject(self) -> str:
        """What a refusal calls it."""
        return "this key"


class TeamSettings(Limits, frozen=True, kw_only=True):
    """What the keys and the signed-in users of one team share."""

    name: PlainName

    @property
    def ledger_name(self) -> str:
        return f"team {self.name}"

    @property
    def subject(self) -> str:
        return f"the team {self.name}"


class KeyTerms(Limits, frozen=True, kw_only=True):
    """All of a key but its secret."""

    team: PlainName | None = None
    admin: bool = False
    cache_group: Label | None = None
    expires_at: Moment | None = None

    def __post_init__(self) -> None:
        if isinstance(moment := self.expires_at, datetime):
            seconds = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
            force_setattr(self, "expires_at", min(max(0, seconds), _LAST_MOMENT))

    @property
    def expiry(self) -> float:
        return self.expires_at if isinstance(self.expires_at, int) else inf


class IssuedTerms(KeyTerms, frozen=True, kw_only=True):
    """Those of a key that is issued at run time."""

    name: PlainName


class KeySettings(KeyTerms, frozen=True, kw_only=True):
    """A key in the config file."""

    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")] | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.sha256 is None) == (self.key is None):
            raise ValueError("give either `sha256` or `key`")
        if self.key is not None and not self.key.strip():
            raise ValueError("`key` is empty")

    def __repr__(self) -> str:
        return f"KeySettings(name={self.name!r})"

    @property
    def digest(self) -> bytes:
        """The SHA-256 of its secret, however the config gives that."""
        return bytes.fromhex(self.sha256) if self.sha256 else digest_of((self.key or "").strip())


class IssuerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An OpenID Connect issuer whose tokens are taken in place of a key."""

    name: PlainName
    issuer: str
    audience: Annotated[str, Meta(min_length=1)]
    algorithms: Annotated[tuple[Algorithm, ...], Meta(min_length=1)] = ("RS256", "ES256")
    user_claim: ClaimPath = "sub"
    team_claim: ClaimPath = "groups"
    teams: dict[str, PlainName] | None = None  # by the claim's value
    jwks_url: str | None = None
    ca_file: str | None = None
    api_key: str | None = None

    def __post_init__(self) -> None:
        if not is_safe_to_fetch(self.jwks_url or self.issuer):
            raise ValueError(f"`{'jwks_url' if self.jwks_url else 'issuer'}` must be an https URL, or on loopback")

    def __repr__(self) -> str:
        return f"IssuerSettings(name={self.name!r})"


def is_safe_to_fetch(url: str) -> bool:
    """Whether nobody on the way could swap what is fetched from there."""
    parts = urlsplit(url)
    if parts.scheme != "http":
        return parts.scheme == "https" and bool(parts.hostname)
    try:
        return parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()
