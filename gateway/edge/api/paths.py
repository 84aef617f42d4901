"""Paths as clients really join them to a base URL."""

from collections.abc import Iterable
from itertools import dropwhile


class PathNormalizer:
    """Turns a path into that of a route. It forgives stray slashes, and a leading /v1 too many or too few.

    So `/chat/completions/` becomes `/v1/chat/completions`, and `/v1/health` becomes `/health`.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._known = frozenset(paths)
        self._under_v1 = {path.split("/")[2] for path in self._known if path.startswith("/v1/")}  # first segments

    def __call__(self, path: str) -> str:
        if path in self._known:
            return path
        segments = list(dropwhile(lambda segment: segment in ("", "v1"), path.rstrip("/").split("/")))
        if not segments:
            return path
        if segments[0] != "models":  # a model's name may be a file's path, whose slashes count
            segments = [segment for segment in segments if segment]
        prefix = "/v1/" if segments[0] in self._under_v1 else "/"
        return prefix + "/".join(segments)
