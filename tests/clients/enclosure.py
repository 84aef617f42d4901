"""A network namespace that holds only a gateway, and a way to run clients in it with a clean environment."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.clients.installing import node_bin
from tests.support.engines import converter, tokenizer_folder
from tests.support.gateway import TOKENWAY, gateway

KEY = "a-key-for-stock-clients"
MANUAL = Path(__file__).parents[2] / "docs/clients.md"
# A new namespace's loopback is down. 0x8914 is SIOCSIFFLAGS, and 1 is IFF_UP.
_WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


def manual_lines(client):
    """The code under this heading of the manual."""
    return re.search(rf"^## {client}\n.*?^```\w+\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)[1]


class Enclosure:
    def __init__(self, running, folder):
        self._running, self._folder, self._log_start = running, folder, 0

    def plays(self, *turns):
        """A turn is the model's text, or its text, a tool's name and the arguments."""
        script = [(turn, None, None) if isinstance(turn, str) else turn for turn in turns]
        (self._folder / "turns.json").write_text(json.dumps(script))
        (self._folder / "prompts").write_text("")
        self._log_start = len(self._running.output)

    def run(self, *command, home, check=True, **variables):
        """In the folder `home`/project."""
        environment = {"HOME": str(home), "PATH": f"{node_bin()}:/usr/bin:/bin", "TOKENWAY_API_KEY": KEY, **variables}
        enter = ["nsenter", "--target", str(self._running.process.pid), "--user", "--net", "--preserve-credentials"]
        done = subprocess.run(
            [*enter, *command],
            cwd=home / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert not (check and done.returncode), f"{done.stdout}\n{done.stderr}\n{self.requests}"
        return done.stdout

    @property
    def prompts(self):
        return [json.loads(line) for line in (self._folder / "prompts").read_text().splitlines()]

    @property
    def last_turn(self):
        """The last prompt that offered tools, and so was not for a title or a summary."""
        return [prompt for prompt in self.prompts if "<tools>" in prompt][-1]

    @property
    def requests(self):
        lines = self._running.output[self._log_start :].splitlines()
        return [json.loads(line) for line in lines if '"message":"request"' in line]


@contextmanager
def enclosure(folder):
    (plug_in := folder / "coder-1.dist-info").mkdir()
    (plug_in / "METADATA").write_text("Metadata-Version: 2.1\nName: coder\nVersion: 1\n")
    (plug_in / "entry_points.txt").write_text("[tokenway.backends]\ncoder = coder_engine:CoderEngine\n")
    (folder / "coder_engine.py").symlink_to(Path(__file__).with_name("coder_engine.py"))
    model = {
        "name": "coder",
        "aliases": ["gpt-5.5"],
        "source": str(tokenizer_folder()),
        "template": str(converter().parent / "models/templates/Qwen3-Coder.jinja"),
        "replicas": [{"backend": "coder", "options": {"folder": str(folder)}}],
        "fleet": {"health": {"audit_interval": 0}},  # an audit would be recorded among the agent's prompts
    }
    config = {"models": [model], "keys": [{"name": "tests", "key": KEY}]}
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _WITH_LOOPBACK, TOKENWAY]
    with gateway(config=config, port=8000, command=command, env={**os.environ, "PYTHONPATH": str(folder)}) as running:
        yield Enclosure(running, folder)
