"""The short way to describe one model, for `tokenway serve MODEL` and `tokenway.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from tokenway.gateway.core.models.model import embedded_backend

_TAKERS = {"device": ["transformers"], "dtype": ["transformers", "vllm"]}  # the local backends that have each option


class ModelOptions(Struct, frozen=True, kw_only=True):
    name: str | None = None
    alias: str | Sequence[str] = ()
    embeddings: bool | None = None
    template: str | None = None
    tokenizer: str | None = None
    tool_format: str | None = None
    defaults: str | None = None
    rollouts: bool = False
    image_host: str | Sequence[str] = ()
    unload_after: float | None = None
    scale_from_zero: bool = False
    backend: str | Sequence[str] = ()  # each is NAME, NAME=URL or NAME=WEIGHTS
    device: str | None = None
    dtype: str | None = None
    options: Mapping[str, Any] = {}

    def entry(self, model: str) -> dict[str, Any]:
        """As it would stand under `models:` in a config file."""
        return {
            "name": self.name or model,
            "source": model,
            "aliases": _listed(self.alias),
            "embeddings": self.embeddings,
            "template": self.template,
            "tokenizer": self.tokenizer,
            "tool_format": self.tool_format,
            "defaults": self.defaults or {},
            "rollouts": self.rollouts,
            "image_hosts": _listed(self.image_host),
            "unload_after": self.unload_after,
            "scale_from_zero": self.scale_from_zero,
            "replicas": self.replicas(model),
        }

    def replicas(self, model: str, also: Sequence[str] = ()) -> list[dict[str, Any]]:
        """`also` names further weights, each for an embedded engine."""
        replicas = [*map(_replica, _listed(self.backend))] or [{"backend": embedded_backend(model)}]
        replicas += [{"backend": embedded_backend(source), "source": source} for source in also]
        local = [replica for replica in replicas if "url" not in replica]
        for replica in local or replicas:
            replica["options"] = {name.replace("-", "_"): value for name, value in self.options.items()}
        for name, backends in _TAKERS.items():
            for replica in local:
                if getattr(self, name) and replica["backend"] in backends:
                    replica["options"][name] = getattr(self, name)
        return replicas

    def unused(self, model: str, also: Sequence[str] = ()) -> dict[str, str]:
        """A remark on each option that was given, and that no engine takes."""
        taken = {name for replica in self.replicas(model, also) for name in replica.get("options", ())}
        given = [name for name in _TAKERS if getattr(self, name) and name not in taken]
        return {name: f"has no effect: it is for a local {' or '.join(_TAKERS[name])}" for name in given}


def _listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _replica(text: str) -> dict[str, Any]:
    backend, _, target = text.partition("=")
    return {"backend": backend, "url" if "://" in target else "source": target} if target else {"backend": backend}
