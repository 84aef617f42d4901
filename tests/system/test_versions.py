"""The quick tests pass at both ends of what pyproject.toml allows, and fetch no weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import CACHE, conda_bin, run

pytestmark = pytest.mark.outside
ROOT = Path(__file__).parents[2]
PROJECT = ROOT / "pyproject.toml"
EXTRAS = ["transformers", "lora", "llama-cpp", "contract", "otel"]
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.14"  # ahocorasick-rs has no wheel for a newer one
UV = sys.executable, "-m", "uv", "--quiet"


def environment(folder, python_version, resolution):
    """An interpreter with the project. Its dependencies are chosen by `resolution`, and the test tools to suit them."""
    python, pins = folder / "bin/python", folder / "pins.txt"
    run(*UV, "venv", "--python", conda_bin(f"python-{python_version}", f"python={python_version}") / "python", folder)
    common = "--python", python, "--find-links", CACHE / "wheels-mtmd"  # where the Makefile leaves llama-cpp-python
    extras = [f"--extra={extra}" for extra in EXTRAS]
    run(*UV, "pip", "compile", *common, "--no-deps", f"--resolution={resolution}", *extras, PROJECT, "-o", pins)
    # An old transformers reads Qwen's and Gemma 4's images only with torchvision, which vLLM brings along with it.
    beside = ["torchvision"] if resolution == "lowest-direct" else []
    run(*UV, "pip", "install", *common, "-r", pins, "--group", f"{PROJECT}:test", "--editable", ROOT, *beside)
    return python


@pytest.mark.parametrize(
    ("python_version", "resolution"), [(OLDEST_PYTHON, "lowest-direct"), (NEWEST_PYTHON, "highest")]
)
def test_the_quick_tests_pass_without_weights(tmp_path, python_version, resolution):
    python = environment(tmp_path / "environment", python_version, resolution)
    caches = tmp_path / "caches"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables |= {"TOKENWAY_CACHE": str(caches / "tokenway"), "HF_HOME": str(caches / "hub")}
    command = [python, "-m", "pytest", "-m", "not slow", "--quiet", "--tb=short", f"--basetemp={tmp_path / 'tests'}"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-3000:]
    assert list(caches.rglob("tokenizer.json"))
    assert not list(caches.rglob("*.safetensors"))
