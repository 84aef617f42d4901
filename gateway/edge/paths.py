"""Paths as clients really join them to a base URL."""

from collections.abc import Iterable
from itertools import dropwhile


class PathNormalizer:
    """It forgives trailing and doubled slashes, and a /v1 that is missing, doubled or out of place."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._known = frozenset(paths)
        self._under_v1 = {path.split("/")[2] for path in self._known if path.startswith("/v1/")}

    def __call__(self, path: str) -> str:
        if path in self._known:
            return path
        first, *rest = list(dropwhile(("", "v1").__contains__, path.rstrip("/").split("/"))) or [""]
        if not first:
            return path
        if first != "models":  # a model's name may be a file's path, whose slashes count
            rest = list(filter(None, rest))
        return "/".join(["/v1" if first in self._under_v1 else "", first, *rest])
