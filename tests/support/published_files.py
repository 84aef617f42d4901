"""Real tokenizer files, and the code that their publishers read them with, from the publishers' own packages."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tests.support.tools import cached, run

# Of the last two only the tokenizers are used, so their dependencies are left out.
WITH_DEPENDENCIES = ("mistral-common==1.13.1", "sentencepiece==0.2.3", "tiktoken==0.14.0")
ALONE = ("llama-models==0.3.0", "dashscope==2.0.2")


@cache
def packages() -> Path:
    def build(folder: Path) -> None:
        install = (sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder)
        run(*install, *WITH_DEPENDENCIES)
        run(*install, "--no-deps", *ALONE)

    return cached("published-tokenizers", " ".join([*WITH_DEPENDENCIES, *ALONE]), build)


def run_reference(script: Path, question: Any) -> Any:
    """Runs `script` with those packages, in a process of its own because their versions clash with ours."""
    done = subprocess.run(
        [sys.executable, "-P", "-S", script],
        env={"PYTHONPATH": str(packages())},
        input=json.dumps(question),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)
