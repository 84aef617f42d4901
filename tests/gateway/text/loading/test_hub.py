"""What is fetched from the Hub, and what starts without it."""

import json
import os
import shutil
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models

from tests.gateway.text.loading.test_native_files import write_tekken
from tokenway.gateway.text.loading.folders import load_model_text

TOKENIZER = Tokenizer(models.BPE({"a": 0}, [])).to_str().encode()
MULTIMODAL = {"tokenizer.json": TOKENIZER, "chat_template.json": b'{"chat_template": "json"}', "config.json": b"{}"}
LOAD = """
from tokenway.gateway.errors import ConfigError
from tokenway.gateway.text.loading.folders import load_model_text
try:
    text = load_model_text("org/m")
    print(text.tokenizer.get_vocab_size(), text.templates)
except ConfigError as error:
    print(error)
"""
CACHE_AS_0_1_0_DID = """
from huggingface_hub import snapshot_download
snapshot_download("org/m", allow_patterns=["config.json", "tokenizer.json"])
"""


class Hub(BaseHTTPRequestHandler):
    """One repository, org/m. `server.commits` holds each commit's files, the newest last."""

    def do_HEAD(self):
        commits, parts = self.server.commits, self.path.partition("?")[0].split("/")
        commit = next((part for part in parts if part in commits), list(commits)[-1])
        files, status = commits[commit], 200
        if "resolve" in parts:
            body = files[parts[-1]]
            self.server.fetched.add(parts[-1])
        elif "tree" in parts and self.server.unlisted:
            status, body = 404, b""
        elif "tree" in parts:
            entries = [{"path": name, "size": len(data), "oid": sha1(data).hexdigest()} for name, data in files.items()]
            body = json.dumps([{"type": "file", **entry} for entry in entries]).encode()
        else:
            body = json.dumps({"id": "org/m", "sha": commit}).encode()
        self.send_response(403 if self.server.gated else status)
        if self.server.gated:
            self.send_header("x-error-code", "GatedRepo")
        self.send_header("etag", sha1(body).hexdigest())
        self.send_header("x-repo-commit", commit)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.fetched = {"a" * 40: MULTIMODAL}, set()
        server.gated = server.unlisted = False
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    """The Hub's client reads its settings on import, so it gets a process of its own."""

    def run(program, **settings):
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        environment = {"PATH": os.environ["PATH"], "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), **settings}
        # Shorter than the client's retries, which a start without a network must not wait for.
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True, timeout=20).strip()

    return run


def stop(hub):
    hub.shutdown()
    hub.server_close()


def test_other_vocabulary_files_are_left_on_the_hub_if_there_is_a_tokenizer_json(hub, run):
    hub.commits["b" * 40] = MULTIMODAL | {"tekken.json": b"1", "tokenizer.model": b"2", "model.safetensors": b"3"}
    assert run(LOAD) == "1 {'default': 'json'}"
    assert hub.fetched == MULTIMODAL.keys()


@pytest.mark.parametrize("others", [{}, {"config.json": b"{}"}])
def test_a_repository_with_only_tekken_loads_and_then_needs_no_hub(hub, run, tmp_path, others):
    write_tekken(tmp_path)
    hub.commits["b" * 40] = {"tekken.json": (tmp_path / "tekken.json").read_bytes(), "params.json": b"1", **others}
    assert run(LOAD) == "263 {}"
    stop(hub)
    assert run(LOAD) == "263 {}"
    shutil.rmtree(next(tmp_path.glob("hub/*/trees")))
    assert run(LOAD) == "263 {}"


def test_an_older_cache_starts_without_a_network(hub, run):
    run(CACHE_AS_0_1_0_DID)
    assert run(LOAD, HF_HUB_OFFLINE="1") == "1 {}"
    stop(hub)
    assert run(LOAD) == "1 {}"


def test_an_older_cache_is_completed_from_its_own_commit(hub, run):
    run(CACHE_AS_0_1_0_DID)
    hub.commits["b" * 40] = MULTIMODAL | {"chat_template.json": b'{"chat_template": "newer"}'}
    assert run(LOAD) == "1 {'default': 'json'}"


def test_each_failure_has_its_own_remedy(hub, run):
    hub.unlisted = True
    assert "the Hub did not give it (HTTP 404)" in run(LOAD)
    hub.gated = True
    assert "org/m is gated: accept its terms" in run(LOAD)
    stop(hub)
    assert "check the name and the network" in run(LOAD)
    assert "is not a folder, a .gguf file or a Hub id" in run(LOAD.replace("org/m", "./no/such/folder"))


@pytest.mark.slow
def test_smolvlm_has_the_template_of_its_chat_template_json():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    templates = load_model_text(model).templates
    published = json.loads(Path(hf_hub_download(model, "chat_template.json")).read_text())
    assert templates == {"default": published["chat_template"]}
