"""The config that the workers have in force, for a new worker that replaces a dead one.

The config file on disk may have been rejected meanwhile, so the new worker cannot start from that.
"""

import fcntl
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from tokenway.gateway.config import Config
from tokenway.gateway.config.withdrawals import WrittenKey
from tokenway.gateway.core import ModelSettings


class InForce(Struct, frozen=True):
    """What a worker needs, to serve as the others do."""

    config: Config
    models: Sequence[ModelSettings]  # those that did open
    requires_key: bool  # it stays true even after every key has been revoked, so that the server never opens
    # The keys as the config file wrote them. A file that is rejected still revokes the keys that it no longer has,
    # and those are found by comparing it with these.
    written_keys: Sequence[WrittenKey] = ()


class LastGood:
    """The latest `InForce` that any worker has saved, in a temporary file. Make it before the workers are forked.

    It has the config's secrets. The temporary file has no name, so no other process can open it by a path.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the process

    def save(self, in_force: InForce) -> None:
        with self._locked() as descriptor:
            data = pickle.dumps(in_force)
            os.pwrite(descriptor, data, 0)
            os.ftruncate(descriptor, len(data))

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
