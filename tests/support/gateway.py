"""Runs the real `tokenway serve` for a test."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.support.engines import free_port, tokenizer_folder

TOKENWAY = str(Path(sys.executable).with_name("tokenway"))


def wait_for(condition, what="the condition", seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


@dataclass
class RunningGateway:
    port: int
    process: subprocess.Popen
    folder: Path
    http: httpx.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def output(self):
        """Standard output and standard error so far."""
        return (self.folder / "output").read_text(errors="replace")

    def rewrite(self, config):
        write_config(self.folder, config)


def model_on(*urls, name="m", **settings):
    """A config entry: the test model's tokenizer before these vLLM servers."""
    replicas = [{"backend": "vllm", "url": url} for url in urls]
    return {"name": name, "source": str(tokenizer_folder()), "replicas": replicas, **settings}


def write_config(folder, config):
    draft, path = folder / "draft.yaml", folder / "tokenway.yaml"
    draft.write_text(config if isinstance(config, str) else yaml.safe_dump({"version": 1, **config}))
    return draft.replace(path)


@contextmanager
def gateway(*args, config=None, port=None, env=None, command=(TOKENWAY,), cwd=None):
    """`args` follow `tokenway serve`. A `config` dict becomes its --config file. Yields once it listens."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        if config is not None:
            args = (*args, "--config", write_config(Path(name), config))
        line = [*command, "serve", *map(str, args), "--port", str(port)]
        process = subprocess.Popen(line, stdout=output, stderr=subprocess.STDOUT, env=env, cwd=cwd)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
        running = RunningGateway(port, process, Path(name), http)
        try:
            wait_for(lambda: "Serving on" in running.output or process.poll() is not None, "the gateway", 600)
            assert process.poll() is None, running.output
            yield running
        finally:
            http.close()
            _stop(process)


def _stop(process):
    process.send_signal(signal.SIGINT)
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
