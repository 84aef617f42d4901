"""The contestants of the engine benchmark, and how each is started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct

from benchmarks.figures import OURS
from tests.support.engines import CONVERTER, converter, free_port, model_folder, serve
from tests.support.gateway import TOKENWAY
from tests.support.tools import cached, layered_env, run
from tokenway.backends.machine import default_threads

LLAMA_SERVER = "llama-server"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SLOTS = 8
CONTEXT_LENGTH = 1024


class Contestant(Struct, frozen=True):
    name: str
    model: str  # what a request calls it
    command: tuple[str | Path, ...]  # without the address


def tokenway(model: Path, *options: str) -> Contestant:
    flags = (f"--option={option}" for option in (*options, f"cache_tokens={SLOTS * CONTEXT_LENGTH}"))
    return Contestant(OURS, "bench", (TOKENWAY, "serve", model, "--alias", "bench", *flags))


def transformers_servers() -> list[Contestant]:
    """Which of its modes is the faster depends on the load, so both run."""
    folder = str(model_folder())
    python = layered_env("transformers-serve", f"transformers[serving]=={version('transformers')}")
    command = (python, "-m", "transformers.cli.transformers", "serve", folder, "--device=cpu", "--dtype=float32")
    batching = ("--continuous-batching", "--cb-block-size=32", "--cb-num-blocks=256", "--cb-max-batch-tokens=256")
    return [
        Contestant("transformers serve", folder, command),
        Contestant("transformers serve --continuous-batching", folder, command + batching),
    ]


def llama_server(gguf: Path) -> Contestant:
    sizes = ("--threads", default_threads(), "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT_LENGTH)
    return Contestant(LLAMA_SERVER, str(gguf), (like_llama_server(), "--model", gguf, *map(str, sizes)))


def binding_server(gguf: Path) -> Contestant:
    python = layered_env("llama-cpp-python-server", f"llama-cpp-python[server]=={version('llama-cpp-python')}")
    threads = default_threads()
    flags = [f"--n_ctx={CONTEXT_LENGTH}", f"--n_threads={threads}", f"--n_threads_batch={threads}"]
    flags += ["--verbose=false", "--logits_all=false"]
    command = (python, Path(__file__).with_name("engine_binding.py"), "--model", gguf, *flags)
    return Contestant("llama-cpp-python server", str(gguf), command)


def like_llama_server() -> Path:
    """Compiled here from the source in llama-cpp-python, so that neither side wins by its compiler's flags."""

    def build(folder: Path) -> None:
        unwanted = (f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL"))
        run("cmake", "-S", converter().parent, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *unwanted)
        run("cmake", "--build", folder, "--target", "llama-server", "--parallel", f"{os.cpu_count()}")

    return cached("llama-server-compiled", CONVERTER, build) / "bin/llama-server"


@contextmanager
def running(contestant: Contestant) -> Iterator[str]:
    """The server's URL."""
    port = free_port()
    command = [*contestant.command, "--host", "127.0.0.1", "--port", str(port)]
    with serve(command, port, {"OMP_NUM_THREADS": str(default_threads())}) as server:
        yield server.url
