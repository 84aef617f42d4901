import signal
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.engines import free_port
from tests.support.tools import conda_bin


class Valkey:
    """A real server, which can be killed, hung and started again on the same port."""

    def __init__(self, port=None, options=None):
        self.port = port or free_port()
        self._options = options or ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        program = conda_bin("valkey", "valkey-server") / "valkey-server"
        self.process = subprocess.Popen([program, *self._options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        raise RuntimeError("valkey-server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def hang(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@contextmanager
def valkey_server(port=None, options=None):
    server = Valkey(port, options)
    server.start()
    try:
        yield server
    finally:
        server.kill()
