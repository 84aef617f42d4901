import os

import pytest

from tokenway.backends.machine import default_threads, memory_bytes

V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n"
V2 = "0::/pod/container\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def build(membership, groups, others=()):
        files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
        for name, text in (files | dict(others)).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("membership", "groups", "threads"),
    [
        ("", {}, 8),
        (V2, {"pod/container/cpu.max": "max 100000\n"}, 8),
        (V2, {"pod/container/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pod/container/cpu.max": "max 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_the_tightest_quota(machine, membership, groups, threads):
    assert default_threads(machine(membership, groups)) == threads


def test_the_two_threads_of_a_core_count_once(machine):
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    assert default_threads(machine("", {}, siblings)) == 4


def test_the_openmp_variable_wins(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert default_threads(machine("", {})) == 3


@pytest.mark.parametrize(("membership", "name"), [(V2, "pod/memory.max"), (V1, "memory/memory.limit_in_bytes")])
def test_memory_follows_the_containers_limit(machine, membership, name):
    assert memory_bytes(machine(membership, {name: "1000000\n"})) == 1_000_000
