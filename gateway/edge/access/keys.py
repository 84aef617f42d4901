"""Bearer keys, and what each may do."""

import hashlib
import hmac
import secrets
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from tokenway.gateway.errors import ApiError, ConfigError

_Limit = Annotated[int, Meta(ge=1, le=10**12)] | None


class KeySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[
        str, Meta(min_length=1, max_length=128, description="Its name in logs and metrics. Limits are kept by name.")
    ]
    sha256: Annotated[
        Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")] | None,
        Meta(description="The key's SHA-256 in hex, as `tokenway key` prints it."),
    ] = None
    key: Annotated[str | None, Meta(description="The key itself, in place of `sha256`.")] = None
    models: Annotated[tuple[str, ...] | None, Meta(description="The models that it may use. By default, all.")] = None
    requests_per_minute: Annotated[_Limit, Meta(description="By default, no limit.")] = None
    tokens_per_minute: Annotated[_Limit, Meta(description="Prompt and answer together. By default, no limit.")] = None
    max_concurrency: Annotated[_Limit, Meta(description="Requests at once. By default, no limit.")] = None

    def __post_init__(self) -> None:
        if (self.sha256 is None) == (self.key is None):
            raise ValueError("give either `sha256` or `key`")
        if self.key is not None and not self.key.strip():
            raise ValueError("`key` is empty")

    def __repr__(self) -> str:
        return f"KeySettings(name={self.name!r})"

    @property
    def digest(self) -> bytes:
        return bytes.fromhex(self.sha256) if self.sha256 else _digest((self.key or "").strip())


_ANONYMOUS = KeySettings(name="anonymous", sha256="0" * 64)


def new_key() -> tuple[str, str]:
    """A key, and its SHA-256. With 256 random bits it needs no salt and no slow hash."""
    key = f"tw-{secrets.token_urlsafe(32)}"
    return key, _digest(key).hex()


class Keyring:
    def __init__(self, keys: Sequence[KeySettings]) -> None:
        # A look-up's time can depend only on a hash under this secret, which tells a caller nothing about any key.
        self._secret = secrets.token_bytes(32)
        self._keys: dict[bytes, KeySettings] = {}
        for key in keys:
            twin = self._keys.setdefault(self._blind(key.digest), key)
            if twin is not key:
                raise ConfigError(f"the keys {twin.name!r} and {key.name!r} are the same: make one with `tokenway key`")

    def identify(self, presented: str | None) -> KeySettings:
        if not self._keys:
            return _ANONYMOUS
        if not presented:
            raise _unauthorized("this server needs an API key: send it as `Authorization: Bearer KEY`")
        if key := self._keys.get(self._blind(_digest(presented))):
            return key
        raise _unauthorized("the API key is not valid")

    def _blind(self, digest: bytes) -> bytes:
        return hmac.digest(self._secret, digest, "sha256")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _unauthorized(message: str) -> ApiError:
    return ApiError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
