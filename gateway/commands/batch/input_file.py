"""The input as numbered lines of text, unpacked if its name says so."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tokenway.gateway.config.settings import ClientSettings
from tokenway.gateway.edge.api.compression import zstd
from tokenway.gateway.errors import ConfigError

MAX_LINE = ClientSettings().max_body_bytes
UNPACKERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class InputFile:
    """An open file that is read several times, and must be the same each time."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.name = str(path)
        self._path = path
        self._file = file
        self._first_state = _state(os.fstat(file.fileno()))

    def texts(self) -> Iterator[tuple[int, str | None]]:
        """The lines that are not blank, with their numbers. One that is too long is None, and is never held whole."""
        self._file.seek(0)
        for number, text in enumerate(iter(self._read_line, ""), 1):
            if len(text) > MAX_LINE and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = self._read_line()
                yield number, None
            elif text := text.lstrip("\ufeff").rstrip():  # files that were joined have a BOM at each seam
                yield number, text

    def verify(self) -> None:
        """Raises if another file has taken its name. One that is only gone has been read all the same."""
        if self._path.exists():
            self._require_unchanged(self._path.stat())

    def _read_line(self) -> str:
        try:
            return self._file.readline(MAX_LINE + 1)
        except _UNREADABLE as error:
            raise ConfigError(f"{self.name} cannot be read: {error}") from None
        finally:
            self._require_unchanged(os.fstat(self._file.fileno()))

    def _require_unchanged(self, status: os.stat_result) -> None:
        if _state(status) != self._first_state:
            raise ConfigError(f"{self.name} was changed during the run. Run it again to go on")


@contextmanager
def open_input_file(path: Path) -> Iterator[InputFile]:
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, which INPUT must be: it is read more than once")
    opener = UNPACKERS.get(path.suffix.lower(), open)
    try:
        file = opener(path, "rt", encoding="utf-8", errors="surrogateescape")  # a stray byte spoils only its own line
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    with file:
        yield InputFile(path, file)


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
