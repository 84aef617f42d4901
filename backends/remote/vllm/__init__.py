"""The adapter for vLLM."""

from tokenway.backends.remote.vllm.backend import create

__all__ = ["create"]
