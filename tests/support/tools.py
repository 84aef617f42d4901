"""Programs and environments that tests and benchmarks need, installed on first use and kept outside the checkout."""

import fcntl
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("TOKENWAY_CACHE") or "~/.cache/tokenway").expanduser().absolute()


class InstallError(Exception):
    pass


def cached(name: str, recipe: str, build: Callable[[Path], object]) -> Path:
    """The folder CACHE/name, which `build` creates unless it has already done so for the same `recipe`.

    Environments hold absolute paths, so they are built in place; the marker is written last, and a folder without
    it is what an interrupted install left behind.
    """
    folder = CACHE / name
    marker = folder / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and marker.read_text() == recipe):
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            marker.write_text(recipe)
    return folder


def run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise InstallError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-3000:]}")


def conda_bin(name: str, *packages: str) -> Path:
    """The bin folder of an environment that holds these conda-forge packages."""

    def build(folder: Path) -> None:
        run(sys.executable, Path(__file__).with_name("conda_forge.py"), folder, *packages)

    return cached(name, " ".join(packages), build) / "bin"


def python_env(name: str, *requirements: str, without: tuple[str, ...] = ()) -> Path:
    """The interpreter of a virtual environment that holds these requirements, less the packages in `without`."""

    def build(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--no-compile", *requirements)
        if without:
            run(folder / "bin/pip", "uninstall", "--yes", *without)

    return cached(name, " ".join([*requirements, *(f"-{package}" for package in without)]), build) / "bin/python"


def layered_env(name: str, *requirements: str) -> Path:
    """An interpreter that has these requirements on top of our own packages, so that both run the same engine."""

    def build(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        next(folder.glob("lib/*/site-packages")).joinpath("ours.pth").write_text(ours)
        run(folder / "bin/python", "-m", "pip", "install", "--no-compile", *requirements)

    ours = "\n".join(site.getsitepackages())
    return cached(name, " ".join([*requirements, ours]), build) / "bin/python"
