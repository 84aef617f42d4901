"""A vLLM that the gateway starts, restarts and stops."""

import asyncio
import os
import secrets
import shlex
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from tokenway.backends.interface import EngineError, EngineSpec, OverloadedError, SetupError
from tokenway.backends.overload import lag_free_timeout
from tokenway.backends.remote.vllm import lifeline
from tokenway.backends.remote.vllm.token_route import logprobs_for
from tokenway.backends.remote.vllm.wire import MAX_TOP_LOGPROBS

HUNG_SECONDS = 30.0
ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"  # the server behind `vllm serve`
MIDDLEWARE_FOLDER = Path(__file__).with_name("middleware")
TOKEN_ROUTE_FLAGS = ["--enable-scale-out", f"--max-logprobs={logprobs_for(MAX_TOP_LOGPROBS)}"]
STDERR = 2  # the gateway's standard output is kept for its own log


class Options(Struct, forbid_unknown_fields=True):
    dtype: str | None = None
    context_length: int | None = None
    args: str | list[str] = ""  # more of vLLM's own flags
    python: str = sys.executable  # an interpreter that has vLLM


class VllmProcess:
    """The child process, with the port and the key that it keeps over restarts. `spec` says how to reach it."""

    def __init__(self, spec: EngineSpec, probe: Callable[[], Awaitable[None]]) -> None:
        try:
            options = msgspec.convert(dict(spec.options), Options, strict=False)
            more_flags = shlex.split(options.args) if isinstance(options.args, str) else options.args
        except ValueError as error:
            raise SetupError(f"vllm takes the options {', '.join(Options.__struct_fields__)}: {error}") from None
        if options.python == sys.executable and find_spec("vllm") is None:
            raise _not_installed(options.python) from ModuleNotFoundError(name="vllm")
        port = _free_port()
        # Loopback is open to every user of the machine, so the engine gets a key that only the gateway has.
        key = secrets.token_urlsafe()
        self.spec = msgspec.structs.replace(spec, url=f"http://127.0.0.1:{port}", api_key=key, options={})
        self._probe = probe
        self._python = os.fspath(Path(options.python).expanduser())
        self._args = [*_model_flags(spec, options), *more_flags, *_access_flags(port)]
        self._environment = _environment(key)
        self._process: Process | None = None
        self._is_starting = True
        self._has_served = False

    async def start(self) -> None:
        """Starts vLLM if it is not running, and again if it has died or hung. Returns when it is well."""
        has_failed = not self._is_starting and not await self._is_well()
        if self._process is None or self._process.returncode is not None or has_failed:
            await self.stop()
            self._process = await self._launch()
            self._is_starting = True
        while not await self._is_well():
            if self._process.returncode is not None:
                kind = EngineError if self._has_served else SetupError
                raise kind("vLLM exited while starting: its own message is above")
            await asyncio.sleep(0.2)
        self._is_starting = False
        self._has_served = True

    async def _is_well(self) -> bool:
        try:
            async with lag_free_timeout(HUNG_SECONDS):
                await self._probe()
        except OverloadedError:
            raise  # the gateway could not ask, which is no reason to restart vLLM
        except (EngineError, TimeoutError):
            return False
        return True

    async def _launch(self) -> Process:
        if not await self._has_vllm():
            raise _not_installed(self._python)
        command = [self._python, "-m", ENTRY_POINT, *self._args]
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", lifeline.__file__, *command),
            stdin=PIPE,
            stdout=STDERR,
            env=self._environment,
            start_new_session=True,
        )

    async def _has_vllm(self) -> bool:
        script = "import importlib.util as u; raise SystemExit(u.find_spec('vllm') is None)"
        with suppress(OSError):
            check = await asyncio.create_subprocess_exec(self._python, "-c", script, stdin=DEVNULL)
            return await check.wait() == 0
        return False

    async def stop(self) -> None:
        if process := self._process:
            assert process.stdin
            process.stdin.close()
            await process.wait()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # in case the lifeline itself was killed
            self._process = None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _model_flags(spec: EngineSpec, options: Options) -> list[str]:
    flags = ["--model", spec.model, "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    flags += TOKEN_ROUTE_FLAGS if spec.task == "generate" else ["--runner", "pooling"]
    if spec.processed_logprobs:
        flags += ["--logprobs-mode", "processed_logprobs"]
    if options.dtype:
        flags += ["--dtype", options.dtype]
    if options.context_length:
        flags += ["--max-model-len", str(options.context_length)]
    return flags


def _access_flags(port: int) -> list[str]:
    """The flags that say who can reach vLLM. They come last, so that the operator's do not override them."""
    return ["--middleware", "tokenway_key_check.KeyCheck", "--host", "127.0.0.1", "--port", str(port)]


def _environment(key: str) -> dict[str, str]:
    folders = [os.environ.get("PYTHONPATH"), os.fspath(MIDDLEWARE_FOLDER)]
    return {**os.environ, "VLLM_API_KEY": key, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def _not_installed(python: str) -> SetupError:
    return SetupError(
        f"{python} has no vLLM: install tokenway's [vllm] extra, or set the option python to one that has"
    )
