"""Real agents as they come from npm and PyPI, set up with the manual's lines and nothing else."""

import json
import re
import subprocess
from base64 import b64decode

import pytest

from tests.clients import installing
from tests.clients.coder_engine import CONTEXT_LENGTH
from tests.clients.enclosure import MANUAL, enclosure, manual_lines
from tests.clients.installing import npm_packages
from tests.support.tools import python_env

pytestmark = pytest.mark.outside

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
TASK = "Read notes.txt and look at pixel.png."
NOTES = "The password is marmalade."
IMAGE_NOTE = "[image omitted: this model reads only text]"
DONE = "I have read both."
HALF_THE_CONTEXT = "1" * (CONTEXT_LENGTH // 2)  # a token for each digit


@pytest.fixture(scope="module")
def enclosed(tmp_path_factory):
    with enclosure(tmp_path_factory.mktemp("gateway")) as running:
        yield running


@pytest.fixture
def home(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text(NOTES + "\n")
    (project / "pixel.png").write_bytes(b64decode(PIXEL))
    subprocess.run(["git", "init", "--quiet", project], check=True)  # Codex runs only in a repository
    return tmp_path


def statuses(enclosed):
    return {request["status"] for request in enclosed.requests}


def codex(enclosed, home, *arguments, **options):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(manual_lines("Codex"))
    program = npm_packages("codex", installing.CODEX) / "node_modules/.bin/codex"
    return enclosed.run(program, "exec", *arguments, home=home, **options)


def claude_code(enclosed, home, *arguments):
    program = npm_packages("claude-code", installing.CLAUDE_CODE) / "node_modules/.bin/claude"
    script = manual_lines("Claude Code") + 'exec "$@"'
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return enclosed.run("sh", "-c", script, "sh", program, "--print", *arguments, home=home, **quiet)


@pytest.mark.parametrize("model", [(), ("--model", "gpt-5.5")], ids=["its own name", "a name that Codex knows"])
def test_codex_reads_a_file_meets_an_image_and_finishes(enclosed, home, model):
    enclosed.plays(
        ("First the notes.", "exec_command", {"cmd": "cat notes.txt"}),
        ("Now the image.", "view_image", {"path": str(home / "project/pixel.png")}),
        DONE,
    )
    assert codex(enclosed, home, *model, TASK).strip() == DONE
    assert NOTES in enclosed.last_turn
    assert IMAGE_NOTE in enclosed.last_turn
    assert statuses(enclosed) == {200}


def test_codex_edits_a_file_with_its_free_text_tool(enclosed, home):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+say "hi"\n*** End Patch'
    enclosed.plays(("Adding it.", "apply_patch", {"input": patch}), DONE)
    assert codex(enclosed, home, "--model", "gpt-5.5", "--sandbox", "workspace-write", "Add a file.").strip() == DONE
    assert (home / "project/new.txt").read_text() == 'say "hi"\n'
    assert patch in enclosed.last_turn


def test_codex_compacts_after_an_overflow(enclosed, home):
    enclosed.plays(DONE)
    codex(enclosed, home, "Hello.")
    codex(enclosed, home, "resume", "--last", HALF_THE_CONTEXT * 2, check=False)
    assert [request["code"] for request in enclosed.requests] == [None, "context_length_exceeded"]
    codex(enclosed, home, "resume", "--last", "Go on.", check=False)
    assert any("CONTEXT CHECKPOINT COMPACTION" in prompt for prompt in enclosed.prompts)


def test_claude_code_reads_a_file_meets_an_image_and_finishes(enclosed, home):
    enclosed.plays(
        ("First the notes.", "Read", {"file_path": str(home / "project/notes.txt")}),
        ("Now the image.", "Read", {"file_path": str(home / "project/pixel.png")}),
        DONE,
    )
    assert claude_code(enclosed, home, TASK).strip() == DONE
    assert NOTES in enclosed.last_turn
    assert IMAGE_NOTE in enclosed.last_turn
    assert statuses(enclosed) == {200}


def test_claude_code_compacts_after_an_overflow(enclosed, home):
    enclosed.plays(DONE)
    claude_code(enclosed, home, HALF_THE_CONTEXT)
    claude_code(enclosed, home, "--continue", "Go on.")
    assert claude_code(enclosed, home, "--continue", HALF_THE_CONTEXT).strip() == DONE
    assert "context_length_exceeded" in [request["code"] for request in enclosed.requests]


@pytest.mark.parametrize("sends_images", [False, True], ids=["as in the manual", "told that the model sees"])
def test_opencode_reads_a_file_meets_an_image_and_finishes(enclosed, home, sends_images):
    enclosed.plays(
        ("First the notes.", "read", {"filePath": str(home / "project/notes.txt")}),
        ("Now the image.", "read", {"filePath": str(home / "project/pixel.png")}),
        DONE,
    )
    config = json.loads(manual_lines("opencode"))
    if sends_images:
        config["provider"]["tokenway"]["models"]["coder"]["modalities"] = {
            "input": ["text", "image"],
            "output": ["text"],
        }
    (home / "project/opencode.json").write_text(json.dumps(config))
    program = npm_packages("opencode", installing.OPENCODE) / "node_modules/.bin/opencode"
    quiet = {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    assert enclosed.run(program, "run", TASK, home=home, **quiet).strip().endswith(DONE)
    assert NOTES in enclosed.last_turn
    assert (IMAGE_NOTE if sends_images else "Image read successfully") in enclosed.last_turn
    assert statuses(enclosed) == {200}


SMOLAGENTS_LOOP = '''
from smolagents import ToolCallingAgent, tool

@tool
def read(path: str) -> str:
    """Read a file.

    Args:
        path: Its path.
    """
    return open(path).read()

print(ToolCallingAgent([read], model, verbosity_level=-1).run("Read notes.txt."))
'''


def test_smolagents_finishes_a_tool_loop(enclosed, home):
    enclosed.plays(("", "read", {"path": "notes.txt"}), ("", "final_answer", {"answer": DONE}))
    python = python_env("smolagents", installing.SMOLAGENTS)
    (home / "project/loop.py").write_text(manual_lines("smolagents") + SMOLAGENTS_LOOP)
    assert enclosed.run(python, "loop.py", home=home).strip() == DONE
    assert NOTES in enclosed.last_turn
    assert statuses(enclosed) == {200}


AI_SDK_LOOP = """
import { readFile } from "node:fs/promises";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const read = tool({ inputSchema: z.object({ path: z.string() }), execute: ({ path }) => readFile(path, "utf8") });
const task = { model, tools: { read }, stopWhen: stepCountIs(5), prompt: "Read notes.txt." };
console.log(JSON.stringify([(await generateText(task)).text, await streamText(task).text]));
"""


def test_the_ai_sdk_finishes_a_tool_loop_with_text_before_the_call(enclosed, home):
    enclosed.plays(("First the notes.", "read", {"path": "notes.txt"}), DONE)
    (home / "project/node_modules").symlink_to(npm_packages("ai-sdk", *installing.AI_SDK) / "node_modules")
    (home / "project/loop.mjs").write_text(manual_lines("Vercel AI SDK") + AI_SDK_LOOP)
    assert json.loads(enclosed.run("node", "loop.mjs", home=home)) == [DONE, DONE]
    assert "First the notes." in enclosed.last_turn
    assert NOTES in enclosed.last_turn
    assert statuses(enclosed) == {200}


def test_the_manual_gives_the_versions_that_are_tested():
    pins = [
        installing.CODEX,
        installing.CLAUDE_CODE,
        installing.OPENCODE,
        installing.SMOLAGENTS,
        *installing.AI_SDK[:2],
    ]
    assert [pin for pin in pins if re.split("@|==", pin)[-1] not in MANUAL.read_text()] == []
