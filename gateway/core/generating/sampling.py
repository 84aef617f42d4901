"""The one place where what a request leaves out is settled: the model's configured default, else no effect at all."""

from hashlib import blake2b

from msgspec.structs import asdict, replace

from tokenway.backends import Sampling
from tokenway.gateway.schema import Request, SamplingChoices


def settle(request: Request, defaults: SamplingChoices) -> Sampling:
    """Gives every sampling setting a value, but for the seed."""
    chosen = {}
    for name, value in asdict(request.sampling).items():
        if value is None:
            value = getattr(defaults, name)
        if value is not None:
            chosen[name] = value
    if chosen.get("top_k") == -1:
        chosen["top_k"] = 0
    if chosen.get("top_p") == 0:  # keeps the best token alone, and some engines refuse a zero
        chosen.update(top_p=1.0, top_k=1)
    return Sampling(**chosen, logit_bias=request.logit_bias)


def seeded(sampling: Sampling, seed: int | None, choice: int) -> Sampling:
    """Gives each choice a seed of its own. Hashing keeps seed 7's second choice from being seed 8's first."""
    if seed is None:
        return sampling
    if choice:
        seed = int.from_bytes(blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())
    return replace(sampling, seed=seed % 2**63)
