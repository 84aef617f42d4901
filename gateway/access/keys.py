"""Tells from a secret who is calling."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from tokenway.gateway.access.settings import KeySettings, digest_of
from tokenway.gateway.errors import ConfigError, ForbiddenError, UnauthorizedError


class Identity(Struct, frozen=True):
    """Who is calling."""

    key: KeySettings  # the one that they showed, with its models and limits
    account: str  # callers with the same one share a place in queues, memory, threads and stored responses
    cache_salt: str = ""  # only callers with the same one share anything that is cached

    def require_admin(self, what: str) -> None:
        if not self.key.admin:
            raise ForbiddenError(f"{what} needs a key that has `admin: true` in the config file", code="admin_only")


# Everyone, on a server that has no keys.
ANONYMOUS = Identity(KeySettings(name="anonymous", sha256="0" * 64, admin=True), account="anonymous")


def new_key() -> tuple[str, str]:
    """Makes a secret, and its SHA-256. With 256 random bits it needs no salt and no slow hash."""
    secret = f"tw-{secrets.token_urlsafe(32)}"
    return secret, digest_of(secret).hex()


class Keyring:
    """The keys in force. With none it is open to all, unless a key is `required`: then it serves nobody."""

    def __init__(self, keys: Sequence[KeySettings], *, required: bool = False) -> None:
        self.is_open = not (keys or required)
        self._blinding_secret = secrets.token_bytes(32)
        self._identities: dict[bytes, Identity] = {}  # by the blinded SHA-256 of the key's secret
        salts = _cache_salts(keys)
        for key in keys:
            if twin := self.find(key.digest):
                names = f"{twin.key.name!r} and {key.name!r}"
                raise ConfigError(f"the keys {names} are the same: make one with `tokenway key`")
            self._identities[self._blind(key.digest)] = Identity(key, key.name, salts[key.name])

    def identify(self, secret: str | None) -> Identity:
        """Raises UnauthorizedError unless the secret is that of a key, or none is needed."""
        if self.is_open:
            return ANONYMOUS
        if not secret:
            raise unauthorized("this server needs an API key: send it as `Authorization: Bearer KEY`")
        if identity := self.find(digest_of(secret)):
            return identity
        raise unauthorized("the API key is not valid")

    def find(self, digest: bytes) -> Identity | None:
        """Looks up the key whose secret has this SHA-256."""
        return self._identities.get(self._blind(digest))

    def _blind(self, digest: bytes) -> bytes:
        """Hashes under a secret of this process, so that the time of a look-up tells a caller nothing of any key."""
        return hashlib.blake2s(digest, key=self._blinding_secret).digest()


def unauthorized(message: str) -> UnauthorizedError:
    return UnauthorizedError(message, code="invalid_api_key")


def _cache_salts(keys: Sequence[KeySettings]) -> dict[str, str]:
    """Gives each key's salt, by its name.

    A salt comes from the secrets that share it, so all gateways agree on it and others cannot guess it.
    """
    groups: dict[str | bytes, list[KeySettings]] = defaultdict(list)
    for key in keys:
        groups[key.cache_group or key.digest].append(key)
    salts: dict[str, str] = {}
    for members in groups.values():
        digests = b"".join(sorted(key.digest for key in members))
        salt = hashlib.blake2b(digests, digest_size=16, person=b"cache salt").hexdigest()
        salts |= {key.name: salt for key in members}
    return salts
