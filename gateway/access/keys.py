"""Tells from a secret, or from a token's claims, who is calling."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from math import inf

from tokenway.gateway.access.identity import ANONYMOUS, Identity, SignedIn, unauthorized
from tokenway.gateway.access.issued import Issued
from tokenway.gateway.access.settings import IssuerSettings, KeySettings, KeyTerms, TeamSettings, digest_of
from tokenway.gateway.errors import ConfigError, ForbiddenError, UnavailableError

ModelNames = Mapping[str, Sequence[str]]  # by each model's own name: that name, and its aliases


def new_key() -> tuple[str, str]:
    """Makes a secret, and its SHA-256. With 256 random bits it needs no salt and no slow hash."""
    secret = f"tw-{secrets.token_urlsafe(32)}"
    return secret, digest_of(secret).hex()


class Keyring:
    """The keys, teams and issuers in force. Where the config and the database have the same name, the config counts.

    With no way to get in it is open to all, unless a key is `required`: then it serves nobody.
    """

    def __init__(
        self,
        keys: Sequence[KeySettings],
        *,
        required: bool = False,
        teams: Sequence[TeamSettings] = (),
        issuers: Sequence[IssuerSettings] = (),
        model_names: ModelNames | None = None,
        issued: Issued | None = None,  # None without a database
    ) -> None:
        self._has_database = issued is not None
        self.is_open = not (keys or required or issuers or self._has_database)
        self.keys = {key.name: key for key in keys}
        self.teams = {team.name: team for team in teams}
        self.issuers = {issuer.name: issuer for issuer in issuers}
        self.model_names = model_names or {}
        self.issued = issued or Issued()
        self._blinding_secret = secrets.token_bytes(32)
        self._by_digest: dict[bytes, KeySettings] = {}  # both by the blinded SHA-256 of the key's secret
        self._identities: dict[bytes, Identity] = {}
        for key in keys:
            if twin := self._by_digest.get(self._blind(key.digest)):
                raise ConfigError(f"the keys {twin.name!r} and {key.name!r} are the same: make one with `tokenway key`")
            self._by_digest[self._blind(key.digest)] = key

    @property
    def is_complete(self) -> bool:
        """Whether it has read the database, if there is one."""
        return self.issued.is_read or not self._has_database

    def note_changes(self) -> None:
        """Takes note that `issued` has changed."""
        self._identities = {}

    def identify(self, secret: str | None) -> Identity:
        """Raises UnauthorizedError unless the secret is that of a key, or none is needed."""
        if self.is_open:
            return ANONYMOUS
        if not secret:
            raise unauthorized("this server needs an API key: send it as `Authorization: Bearer KEY`")
        identity = self.find(digest_of(secret))
        if identity is None:
            self._require_complete()
            raise unauthorized("the API key is not valid")
        if identity.team and not identity.key.admin and identity.team.name not in self.teams:
            self._require_complete()  # its team's limits may be there
        if identity.expiry <= time.time():
            raise unauthorized("the API key has expired")
        return identity

    def find(self, digest: bytes) -> Identity | None:
        """Looks up the key whose secret has this SHA-256, whether or not it has expired."""
        blinded = self._blind(digest)
        if identity := self._identities.get(blinded):
            return identity
        if key := self._by_digest.get(blinded):
            identity = self._identity_of(key, digest, owner=key.name, seed=digest)
        elif (found := self.issued.find(digest)) and found[0].terms.name not in self.keys:
            issued, secret = found
            owner = f"issued {issued.id}"
            identity = self._identity_of(issued.terms, digest, owner, owner.encode(), issued.created_at, secret.expiry)
        else:
            return None
        self._identities[blinded] = identity
        return identity

    def identify_user(self, token: SignedIn) -> Identity:
        """Raises ForbiddenError unless the token's claims choose a team."""
        name = self._team_name_of(token)
        if name not in self.teams:
            self._require_complete()
        if name is None:
            raise ForbiddenError("the token is valid, but its claims name no team of this server", code="no_team")
        team = self.team(name)
        owner = hashlib.blake2b(ascii((token.issuer, token.subject, name)).encode(), digest_size=16).hexdigest()
        return Identity(
            key=KeyTerms(name=f"sign-in:{token.issuer}", team=name),
            proof=token,
            team=team,
            models=team.models,
            owner=f"user {owner}",
            cache_salt=self._team_salt(team),
            expiry=token.expiry,
        )

    def team(self, name: str) -> TeamSettings:
        """A team that only keys name has no limits of its own."""
        return self.teams.get(name) or self.issued.teams.get(name) or TeamSettings(name=name)

    def member_of(self, team: str) -> str | None:
        """Describes one key or issuer that names the team, if any does."""
        keys = (*self.keys.values(), *(key.terms for key in self.issued.keys.values()))
        members = [f"the key {key.name}" for key in keys if key.team == team]
        members += [f"the issuer {name}" for name, it in self.issuers.items() if team in (it.teams or {}).values()]
        return members[0] if members else None

    def _require_complete(self) -> None:
        if not self.is_complete:
            message = "this gateway has not yet been able to read its database of keys"
            raise UnavailableError(message, code="database_unavailable", retry_after=1)

    def _team_name_of(self, token: SignedIn) -> str | None:
        issuer = self.issuers.get(token.issuer)
        if issuer is None:
            return None
        if issuer.teams is not None:
            return next((team for group, team in issuer.teams.items() if group in token.groups), None)
        return min((name for name in token.groups if name in self.teams or name in self.issued.teams), default=None)

    def _identity_of(
        self, key: KeyTerms, digest: bytes, owner: str, seed: bytes, since: int = 0, expiry: float = inf
    ) -> Identity:
        """`seed` is something secret that the key alone has, and keeps."""
        team = self.team(key.team) if key.team else None
        if key.cache_group:
            salt = _salt(self._seeds_of(key.cache_group))
        else:
            salt = self._team_salt(team) if team else _salt([seed])
        return Identity(
            key=key,
            proof=digest,
            team=team,
            models=self._allowed_by_both(key.models, team.models if team else None),
            owner=owner,
            cache_salt=salt,
            since=since,
            expiry=min(key.expiry, expiry),
        )

    def _allowed_by_both(self, own: tuple[str, ...] | None, teams: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if own is None or teams is None:
            return teams if own is None else own
        # Either may name a model by an alias.
        shared = {name for names in self.model_names.values() if not set(names).isdisjoint(teams) for name in names}
        return tuple(name for name in own if name in shared)

    def _seeds_of(self, cache_group: str) -> list[bytes]:
        seeds = [key.digest for key in self.keys.values() if key.cache_group == cache_group]
        issued = (key for key in self.issued.keys.values() if key.terms.cache_group == cache_group)
        return seeds + [key.id.encode() for key in issued]

    def _team_salt(self, team: TeamSettings) -> str:
        """It comes from no key, so the team keeps its cache as its keys come and go."""
        return _salt([f"{team.ledger_name} {self.issued.root_secret}".encode()])

    def _blind(self, digest: bytes) -> bytes:
        """Hashes under a secret of this process, so that the time of a look-up tells a caller nothing of any key."""
        return hashlib.blake2s(digest, key=self._blinding_secret).digest()


def _salt(seeds: Sequence[bytes]) -> str:
    """All gateways agree on it without talking."""
    return hashlib.blake2b(b"".join(sorted(seeds)), digest_size=16, person=b"cache salt").hexdigest()
