"""The adapter for vLLM: one that runs elsewhere, or one that the gateway starts."""

from tokenway.backends.interface import EngineSpec
from tokenway.backends.remote.vllm.backend import Vllm
from tokenway.backends.remote.vllm.supervised import SupervisedVllm

__all__ = ["create"]


def create(spec: EngineSpec) -> Vllm:
    return SupervisedVllm(spec) if spec.url is None else Vllm(spec)
