"""The package as users install it: away from the checkout, with only what it declares."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.library import same_replies
from tests.support.engines import free_port, shares_vllm, tokenizer_folder
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, wait_for
from tests.support.tools import run
from tests.system.company import ADMIN, chat, company_config
from tokenway.gateway.commands.main import COMMANDS

pytestmark = [pytest.mark.slow, shares_vllm]
ROOT = Path(__file__).parents[2]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}

# Those that need an extra are left out, and so are scripts.
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, tokenway
for module in pkgutil.walk_packages(tokenway.__path__, "tokenway.", onerror=lambda name: None):
    if not module.name.startswith(("tokenway.backends.local.", "tokenway.backends.contract")):
        if not module.name.endswith(("__main__", ".spans", ".migrations.env")):
            print(importlib.import_module(module.name).__name__)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of an environment that holds the wheel."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    pip_install(folder / "bin", *folder.glob("*.whl"))
    return folder / "bin"


def pip_install(bin_folder, *args):
    run(sys.executable, "-m", "pip", "--python", bin_folder / "python", "install", "--no-compile", *args)


@pytest.fixture(scope="module")
def engine():
    with fake_vllm_process(0) as running:
        yield running


@pytest.fixture(scope="module")
def server(installed, engine):
    flags = "--name", "m", "--backend", f"vllm={engine.url}"
    with gateway(tokenizer_folder(), *flags, command=[installed / "tokenway"], cwd=installed) as running:
        yield running


@pytest.fixture
def tokenway(installed, tmp_path):
    """Runs the installed command in a folder of its own, and gives what it printed."""

    def command(*args):
        line = [installed / "tokenway", *map(str, args)]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return command


def test_every_command_has_a_test_here():
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        assert any(test.startswith(f"test_{name}_") for test in globals()), name


def test_every_module_imports(installed, tmp_path):
    names = subprocess.check_output([installed / "python", "-c", IMPORT_EVERY_MODULE], text=True, cwd=tmp_path)
    assert "tokenway.gateway.commands.status.tables" in names.split()


def test_serve_answers_under_a_schema_and_shows_the_inspector(server):
    reply = server.http.post("/v1/chat/completions", json=CHAT | {"guided_json": {"type": "string"}})
    assert reply.json()["usage"]["completion_tokens"] == 1
    assert server.http.get("/").headers["content-type"].startswith("text/html")


def test_serve_names_the_extra_that_an_embedded_engine_needs(installed, tmp_path):
    line = [installed / "tokenway", "serve", tokenizer_folder(), "--port", str(free_port())]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert done.returncode == 2
    [complaint] = done.stderr.splitlines()
    assert "[transformers]" in complaint


def test_status_shows_a_running_gateway(tokenway, server):
    assert json.loads(tokenway("status", server.url, "--json"))["process"]["pid"] == server.process.pid
    assert "vllm" in tokenway("status", server.url)


@pytest.mark.parametrize("through", ["a gateway", "an engine"])
def test_batch_answers_a_file(tokenway, server, engine, tmp_path, through):
    (tmp_path / "in.jsonl").write_text(json.dumps(CHAT) + "\n")
    local = tokenizer_folder(), "--name", "m", "--backend", f"vllm={engine.url}"
    tokenway("batch", *(("--url", server.url) if through == "a gateway" else local), "in.jsonl", "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["status_code"] == 200


def test_key_makes_an_entry(tokenway):
    assert 'name: "web"' in tokenway("key", "web")


@pytest.fixture(scope="module")
def company(installed, engine, tmp_path_factory):
    """A gateway with a database, and the flags that reach it as an admin."""
    config = company_config(engine, str(tmp_path_factory.mktemp("company") / "tokenway.db"))
    with gateway(config=config, command=[installed / "tokenway"], cwd=installed) as running:
        yield running, ("--url", running.url, "--api-key", ADMIN)


def test_teams_adds_a_team(tokenway, company):
    _, flags = company
    tokenway("teams", "add", "search", *flags)
    assert "search" in tokenway("teams", "list", *flags)


def test_keys_issues_a_key_that_works(tokenway, company):
    server, flags = company
    assert chat(server, tokenway("keys", "issue", "web", *flags).strip()).status_code == 200


def test_usage_counts_a_chat(tokenway, company):
    server, flags = company
    chat(server, ADMIN, user="ada").raise_for_status()
    wait_for(lambda: "ada" in tokenway("usage", "--by", "user", *flags))


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("{name: org/m}", "[transformers]"),
        ("{name: m.gguf}", "[llama-cpp]"),
        ("{name: org/m, replicas: [{backend: vllm}]}", "[vllm]"),
    ],
)
def test_check_says_which_engine_is_not_installed(tokenway, tmp_path, model, extra):
    (tmp_path / "tokenway.yaml").write_text(f"version: 1\nmodels: [{model}]\n")
    verdict, remark = tokenway("check").splitlines()
    assert "is valid" in verdict
    assert remark.startswith("It cannot be served on this machine: models[0]: ")
    assert extra in remark


def test_compare_finds_an_engine_equal_to_itself(tokenway, engine):
    engines = ["--backend", f"vllm={engine.url}"] * 2
    assert "vllm" in tokenway("compare", tokenizer_folder(), *engines, "--max-tokens", 2, "--max-diff", 0)


def test_render_prints_a_prompt(tokenway):
    assert "<|im_start|>user\nHi<|im_end|>" in tokenway("render", tokenizer_folder(), "--user", "Hi")


def test_the_python_api_gives_the_replies_of_http(installed, tmp_path, vllm_url):
    script, backend = shutil.copy(same_replies.__file__, tmp_path), f"vllm={vllm_url}"
    with gateway(tokenizer_folder(), "--name", "m", "--backend", backend, command=[installed / "tokenway"]) as running:
        line = [installed / "python", script, running.url, tokenizer_folder(), backend]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.stdout.startswith(f"{len(same_replies.CASES)} {installed.parent}"), done.stderr


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_it_serves_from_a_folder_that_has_packages_of_the_same_names(installed, engine, tmp_path, source):
    if source == "git URL":
        pip_install(installed, "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    for name in ("templates", "backends", "gateway"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the user\\'s own folder was imported')")
    command = (installed / "python", "-m", "tokenway.gateway")  # this way puts the folder on the import path
    flags = "--name", "m", "--backend", f"vllm={engine.url}", "--template", "zephyr"
    with gateway(tokenizer_folder(), *flags, command=command, cwd=tmp_path) as running:
        reply = running.http.post("/v1/chat/completions", json=CHAT | {"echo": True}).json()
    assert reply["prompt"][0]["text"].startswith("<|user|>")
