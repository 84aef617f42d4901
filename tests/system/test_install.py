"""The package as users install it, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateway.library import same_replies
from tests.support.engines import free_port, model_folder
from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway
from tests.support.tools import run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_without_torch_and_serves_from_a_folder_with_the_same_names(environment, tmp_path, source):
    run(environment / "pip", "uninstall", "--yes", "tokenway")
    run(environment / "pip", "install", "--no-compile", source(tmp_path))
    for name in ("templates", "backends", "gateway"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the user\\'s own folder was imported')")
    command = (environment / "python", "-m", "tokenway.gateway")  # this way puts the folder on the import path

    with fake_vllm_process(0) as engine:
        flags = "--name", "m", "--backend", f"vllm={engine.url}", "--template", "zephyr"
        with gateway(model_folder(), *flags, command=command, cwd=tmp_path) as running:
            body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "echo": True}
            assert (
                running.http.post("/v1/chat/completions", json=body).json()["prompt"][0]["text"].startswith("<|user|>")
            )
            assert running.http.get("/").headers["content-type"].startswith("text/html")

    line = [environment / "tokenway", "serve", model_folder(), "--port", str(free_port())]
    embedded = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert (embedded.returncode, embedded.stderr.count("\n"), "[transformers]" in embedded.stderr) == (2, 1, True)


def test_the_installed_python_api_gives_the_replies_of_http(environment, tmp_path, vllm_url):
    run(environment / "pip", "uninstall", "--yes", "tokenway")
    run(environment / "pip", "install", "--no-compile", wheel(tmp_path))
    script, backend = shutil.copy(same_replies.__file__, tmp_path), f"vllm={vllm_url}"
    with gateway(model_folder(), "--name", "m", "--backend", backend, command=[environment / "tokenway"]) as running:
        line = [environment / "python", script, running.url, model_folder(), backend]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert done.stdout.startswith(f"{len(same_replies.CASES)} {environment.parent}"), done.stderr
