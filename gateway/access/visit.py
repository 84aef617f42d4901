"""One request's standing with its key, from its arrival to the end of its reply."""

from collections.abc import Callable, Mapping, Sequence

from tokenway.gateway.access.caller import Caller
from tokenway.gateway.access.keys import ANONYMOUS, Identity, Keyring, unauthorized
from tokenway.gateway.access.limiter import Allowance, Grant, Limiter
from tokenway.gateway.access.memory import MemoryCharge
from tokenway.gateway.errors import ApiError, NotFoundError

ModelNames = Mapping[str, Sequence[str]]  # by each model's own name: that name, and its aliases


class Visit:
    """What a door calls as a request goes on: `admit`, then `reserve`, then `settle`.

    If the key is revoked meanwhile, or loses the model, `revocation` is set and the door is told to end the request.
    """

    def __init__(
        self, identity: Identity, limiter: Limiter, memory: MemoryCharge, on_revocation: Callable[[], object]
    ) -> None:
        self.identity = identity
        self.caller = Caller(identity, memory)
        self.allowed_models = identity.key.models  # None is all. A reload may narrow them while the body arrives
        self.model: str | None = None  # the door names it here, once it is known
        self.revocation: ApiError | None = None
        self._limiter = limiter
        self._grant: Grant | None = None  # once it is admitted, if its key has limits
        self._on_revocation = on_revocation

    @property
    def allowances(self) -> Sequence[Allowance]:
        """How much of each of its limits the key had used, when it was last charged."""
        return self._grant.allowances if self._grant else ()

    async def admit(self) -> None:
        """Counts the request against the key's limits. Raises LimitReachedError."""
        if self.identity.key.has_limits:
            self._grant = await self._limiter.admit(self.identity.key)

    async def reserve(self, tokens: int) -> None:
        """Charges the tokens that the request is sure to cost. Raises LimitReachedError."""
        if self._grant:
            await self._grant.reserve(tokens)

    async def settle(self, tokens_used: int) -> None:
        """Charges what the request did cost, and lets the key start another."""
        if self._grant:
            await self._grant.release(tokens_used)

    def recheck(self, keyring: Keyring, model_names: ModelNames) -> None:
        """Ends the request if the new keyring lacks its key, or the key has lost the model that it is using."""
        if self.identity is ANONYMOUS or self.revocation:
            return
        successor = keyring.find(self.identity.key.digest)
        if successor is None:
            self.allowed_models = ()
            self._revoke(unauthorized("the API key has been revoked"))
            return
        self.allowed_models = successor.key.models
        names = model_names.get(self.model or "")
        if names and self.allowed_models is not None and set(names).isdisjoint(self.allowed_models):
            self._revoke(NotFoundError("model: this key may no longer use it", param="model", code="model_not_found"))

    def _revoke(self, cause: ApiError) -> None:
        self.revocation = cause
        self._on_revocation()
