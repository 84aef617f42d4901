import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.engines import free_port
from tests.support.tools import conda_bin

_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


class Postgres:
    """A real server, which can be stopped as by a crash and started again."""

    def __init__(self, folder):
        # That user may be unable to reach root's cache, and the programs cannot be moved once they are installed.
        self._bin = conda_bin(f"{tempfile.gettempdir()}/tokenway-postgresql" if _USER else "postgresql", "postgresql")
        if _USER:
            shutil.chown(folder, _USER)
        self.data = Path(folder) / "data"
        self.port = free_port()
        self._databases = 0
        self._run(
            "initdb", "--pgdata", self.data, "--username=tokenway", "--auth=trust", "--no-sync", "--encoding=UTF8"
        )

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--pgdata", self.data, "--log", self.data / "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--pgdata", self.data, "--mode=immediate")

    def new_database(self):
        self._databases += 1
        name = f"test{self._databases}"
        self._run("createdb", "--host=127.0.0.1", f"--port={self.port}", "--username=tokenway", name)
        return f"postgresql://tokenway:not-to-be-logged@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *args):
        command = [self._bin / program, *args]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, user=_USER, cwd=self.data.parent)


@contextmanager
def postgresql_server():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.crash()
