"""The config that the workers have in force, for a worker that replaces one. The file on disk may be a bad one."""

import fcntl
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from tokenway.gateway.config import Config
from tokenway.gateway.config.withdrawals import Entry
from tokenway.gateway.core import ModelSettings


class InForce(Struct, frozen=True):
    """What a worker needs, to serve as the others do."""

    config: Config
    models: Sequence[ModelSettings]  # those that did open
    requires_key: bool  # also once every key has been revoked
    key_entries: Sequence[Entry] = ()  # the keys as the file wrote them, to tell what a faulty file withdraws


class LastGood:
    """The latest `InForce` that any worker has saved, in a file that they share by being forked.

    The file has no name, so the secrets in it are as safe as the processes' own memory.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the process

    def save(self, in_force: InForce) -> None:
        with self._locked() as descriptor:
            os.pwrite(descriptor, pickle.dumps(in_force), 0)  # a pickle knows its own end

    def load(self) -> InForce | None:
        """Gives what was saved last, or None before the first reload."""
        with self._locked() as descriptor:
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return pickle.loads(data) if data else None

    @contextmanager
    def _locked(self) -> Iterator[int]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)  # a process that dies lets go of it
        try:
            yield self._file.fileno()
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
