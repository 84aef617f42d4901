"""Bearer keys."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence

from tokenway.gateway.config import KeySettings
from tokenway.gateway.config.settings import digest_of
from tokenway.gateway.dialects.shared.errors import HttpError
from tokenway.gateway.errors import ConfigError

ANONYMOUS = KeySettings(name="anonymous", sha256="0" * 64, admin=True)


def new_key() -> tuple[str, str]:
    """A key, and its SHA-256. With 256 random bits it needs no salt and no slow hash."""
    key = f"tw-{secrets.token_urlsafe(32)}"
    return key, digest_of(key).hex()


class Keyring:
    """The keys in force. With none it is open to all, unless a key is `required`: then it serves nobody."""

    def __init__(self, keys: Sequence[KeySettings], *, required: bool = False) -> None:
        self.is_open = not (keys or required)
        # A look-up's time can depend only on a hash under this secret, which tells a caller nothing about any key.
        self._secret = secrets.token_bytes(32)
        self._keys: dict[bytes, KeySettings] = {}  # by SHA-256
        self._met: dict[bytes, KeySettings] = {}  # by the key itself, which spares its later requests one hash
        for key in keys:
            twin = self._keys.setdefault(self._blind(key.digest), key)
            if twin is not key:
                raise ConfigError(f"the keys {twin.name!r} and {key.name!r} are the same: make one with `tokenway key`")
        self._cache_salts = _cache_salts(keys)

    def identify(self, presented: str | None) -> KeySettings:
        if self.is_open:
            return ANONYMOUS
        if not presented:
            raise unauthorized("this server needs an API key: send it as `Authorization: Bearer KEY`")
        blinded = self._blind(presented.encode(errors="surrogatepass"))
        if key := self._met.get(blinded) or self._keys.get(self._blind(digest_of(presented))):
            self._met[blinded] = key
            return key
        raise unauthorized("the API key is not valid")

    def successor(self, key: KeySettings) -> KeySettings | None:
        """The key here that has the secret of one from an earlier keyring."""
        return self._keys.get(self._blind(key.digest))

    def cache_salt(self, key: KeySettings) -> str:
        """Empty on an open server, where all callers are one."""
        return self._cache_salts.get(key.name, "")

    def _blind(self, data: bytes) -> bytes:
        return hashlib.blake2s(data, key=self._secret).digest()


def presented_key(authorization: str, x_api_key: str) -> str:
    """The key in a request that has these two headers."""
    scheme, _, key = authorization.partition(" ")
    return (key.strip() if scheme.lower() == "bearer" else "") or x_api_key


def require_admin(key: KeySettings, what: str) -> None:
    if not key.admin:
        raise HttpError(f"{what} needs a key that has `admin: true` in the config file", 403, code="admin_only")


def unauthorized(message: str) -> HttpError:
    return HttpError(message, 401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def _cache_salts(keys: Sequence[KeySettings]) -> dict[str, str]:
    """By name. A salt comes from the secrets that share it, so all gateways agree on it and others cannot guess it."""
    groups: dict[str | bytes, list[KeySettings]] = defaultdict(list)
    for key in keys:
        groups[key.cache_group or key.digest].append(key)
    salts: dict[str, str] = {}
    for members in groups.values():
        digests = b"".join(sorted(key.digest for key in members))
        salt = hashlib.blake2b(digests, digest_size=16, person=b"cache salt").hexdigest()
        salts |= {key.name: salt for key in members}
    return salts
