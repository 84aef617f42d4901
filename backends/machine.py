"""How much CPU and memory this process may use. In a container that is less than the machine has."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
CPU = "cpu"  # as a device: the machine's own memory


def default_threads(root: Path = ROOT) -> int:
    """Threads beyond the quota are throttled, and those beyond the physical cores wait for each other."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return max(1, int(min([physical_cores(root), *cpu_quotas(root)])))


def physical_cores(root: Path) -> int:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = (read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus)
    return len(set(siblings))


def cpu_quotas(root: Path) -> Iterator[float]:
    for group in cgroups(root, "cpu"):
        version_1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota, period = read(group / "cpu.max").split() or version_1
        if quota.isdecimal():  # no limit is "max" or -1
            yield int(quota) / int(period)


def memory_bytes(root: Path = ROOT) -> int:
    groups = cgroups(root, "memory")
    limits = [read(group / name) for group in groups for name in ("memory.max", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdecimal())])


def gpu_memory() -> dict[str, int]:
    """The bytes of each NVIDIA GPU that this process may use, by torch's name for it."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    gpus = [line.split(", ") for line in listed.splitlines()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        gpus = [gpu for name in names for gpu in gpus if name == gpu[0] or gpu[1].startswith(name)]
    # A GPU that shares the machine's memory states none of its own.
    return {
        f"cuda:{place}": int(mebibytes) << 20 for place, (_, _, mebibytes) in enumerate(gpus) if mebibytes.isdecimal()
    }


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 1 or 2: the limit of any of them holds."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
