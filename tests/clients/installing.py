"""Stock clients at the versions that the tests pin, installed on first use."""

import os
from functools import cache
from pathlib import Path

from tests.support.tools import cached, conda_bin, run

CODEX = "@openai/codex@0.177.3"
CLAUDE_CODE = "@anthropic-ai/claude-code@2.1.358"
OPENCODE = "opencode-ai@1.19.5"
AI_SDK = "ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4.6.7"
SMOLAGENTS = "smolagents[openai]==1.26.0"


@cache
def node_bin() -> Path:
    """The AI SDK needs a newer Node than many machines have."""
    return conda_bin("node", "nodejs=22")


def npm_packages(name: str, *packages: str) -> Path:
    """A folder whose node_modules holds these packages."""

    def build(folder: Path) -> None:
        folder.mkdir()
        path = f"PATH={node_bin()}{os.pathsep}{os.environ['PATH']}"
        run("env", path, "npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *packages)

    return cached(name, " ".join(packages), build)
