"""The adapter for llama.cpp's own server."""

from tokenway.backends.remote.llama_server.backend import create

__all__ = ["create"]
