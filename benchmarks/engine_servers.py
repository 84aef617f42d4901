"""The contestants of the engine benchmark, and how each is started."""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct

from benchmarks.figures import OURS
from tests.support.engines import CONVERTER, converter, free_port, gguf_file, model_folder, serve
from tests.support.tools import cached, layered_env, run

SLOTS = 8
CONTEXT_LENGTH = 1024


class Contestant(Struct, frozen=True):
    name: str
    model: str  # what a request calls it
    command: list[str | Path]  # without the address
    logprobs: bool = False  # is also measured with them


def transformers_contestants(threads: int) -> list[Contestant]:
    folder = str(model_folder())
    python = layered_env("transformers-serve", f"transformers[serving]=={version('transformers')}")
    peer: list[str | Path] = [python, "-m", "transformers.cli.transformers", "serve", folder]
    peer += ["--device", "cpu", "--dtype", "float32"]
    batching = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "256"]
    return [
        tokenway(folder, threads, "--device", "cpu", "--dtype", "float32"),
        # Which of its modes is the faster depends on the load, so both run.
        Contestant("transformers serve", folder, peer),
        Contestant("transformers serve --continuous-batching", folder, [*peer, *batching, "--cb-max-batch-tokens=256"]),
    ]


def llama_cpp_contestants(threads: int, llama_server: Path | None) -> list[Contestant]:
    gguf = str(gguf_file("q8_0"))
    native: list[str | Path] = [llama_server or like_llama_server(), "--model", gguf]
    native += [f"{word}" for word in ("--threads", threads, "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT_LENGTH)]
    python = layered_env("llama-cpp-python-server", f"llama-cpp-python[server]=={version('llama-cpp-python')}")
    binding: list[str | Path] = [python, Path(__file__).with_name("engine_binding.py"), "--model", gguf]
    binding += [f"--n_ctx={CONTEXT_LENGTH}", f"--n_threads={threads}", f"--n_threads_batch={threads}"]
    binding += ["--verbose=false", "--logits_all=false"]
    return [
        tokenway(gguf, threads, logprobs=True),
        Contestant("llama-server", gguf, native, logprobs=True),
        # Left to itself, it cuts a stream short as soon as another request arrives.
        Contestant("llama-cpp-python server", gguf, [*binding, "--interrupt_requests=false"]),
    ]


def tokenway(model: str, threads: int, *flags: str, logprobs: bool = False) -> Contestant:
    program = Path(sysconfig.get_path("scripts")) / "tokenway"
    command: list[str | Path] = [program, "serve", model, "--alias", "bench", "--option", f"threads={threads}", *flags]
    return Contestant(OURS, "bench", command, logprobs=logprobs)


def like_llama_server() -> Path:
    """Compiled here from the source in llama-cpp-python, so that neither side wins by its compiler's flags."""

    def build(folder: Path) -> None:
        unwanted = (f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL"))
        run("cmake", "-S", converter().parent, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *unwanted)
        run("cmake", "--build", folder, "--target", "llama-server", "--parallel", f"{os.cpu_count()}")

    return cached("llama-server-compiled", CONVERTER, build) / "bin/llama-server"


@contextmanager
def running(contestant: Contestant, threads: int) -> Iterator[str]:
    """The server's URL."""
    port = free_port()
    command = [*contestant.command, "--host", "127.0.0.1", "--port", str(port)]
    with serve(command, port, {"OMP_NUM_THREADS": str(threads)}) as server:
        yield server.url
