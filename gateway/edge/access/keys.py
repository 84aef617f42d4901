"""Bearer keys."""

import hashlib
import secrets
from collections.abc import Sequence

from tokenway.gateway.config import KeySettings
from tokenway.gateway.dialects.shared.errors import HttpError
from tokenway.gateway.errors import ConfigError

_ANONYMOUS = KeySettings(name="anonymous", sha256="0" * 64)


def new_key() -> tuple[str, str]:
    """A key, and its SHA-256. With 256 random bits it needs no salt and no slow hash."""
    key = f"tw-{secrets.token_urlsafe(32)}"
    return key, _digest(key).hex()


class Keyring:
    def __init__(self, keys: Sequence[KeySettings]) -> None:
        # A look-up's time can depend only on a hash under this secret, which tells a caller nothing about any key.
        self._secret = secrets.token_bytes(32)
        self._keys: dict[bytes, KeySettings] = {}  # by SHA-256
        self._met: dict[bytes, KeySettings] = {}  # by the key itself, which spares its later requests one hash
        for key in keys:
            digest = bytes.fromhex(key.sha256) if key.sha256 else _digest((key.key or "").strip())
            twin = self._keys.setdefault(self._blind(digest), key)
            if twin is not key:
                raise ConfigError(f"the keys {twin.name!r} and {key.name!r} are the same: make one with `tokenway key`")

    def identify(self, presented: str | None) -> KeySettings:
        if not self._keys:
            return _ANONYMOUS
        if not presented:
            raise _unauthorized("this server needs an API key: send it as `Authorization: Bearer KEY`")
        blinded = self._blind(presented.encode(errors="surrogatepass"))
        if key := self._met.get(blinded) or self._keys.get(self._blind(_digest(presented))):
            self._met[blinded] = key
            return key
        raise _unauthorized("the API key is not valid")

    def _blind(self, data: bytes) -> bytes:
        return hashlib.blake2s(data, key=self._secret).digest()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _unauthorized(message: str) -> HttpError:
    return HttpError(message, 401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
