import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenway.gateway.config.sizes import bytes_of
from tokenway.gateway.fleet.hosting.memory import MemoryBudget, choose_victims, lacking, no_room

GIB = 2**30


def occupant(**need):
    return SimpleNamespace(need=need)


def test_the_first_in_order_goes_and_no_more_than_must():
    small, large, other = occupant(cpu=1), occupant(cpu=6), occupant(cpu=3)
    assert choose_victims({"cpu": 1}, {"cpu": 10}, [], [small, large, other]) == [small]
    assert choose_victims({"cpu": 5}, {"cpu": 10}, [], [small, large, other]) == [large]


def test_an_engine_on_another_device_stays():
    first, second = occupant(cpu=1, gpu0=8), occupant(cpu=1, gpu1=8)
    budget = {"cpu": 10, "gpu0": 10, "gpu1": 10}
    assert choose_victims({"cpu": 1, "gpu1": 5}, budget, [], [first, second]) == [second]


needs = st.dictionaries(st.sampled_from(["cpu", "gpu"]), st.integers(1, 10))


@given(needs, st.lists(needs, max_size=2), st.lists(needs, max_size=6))
def test_the_victims_make_room_and_none_could_be_spared(need, fixed, evictable):
    budget = {"cpu": 30, "gpu": 30}
    fixed, evictable = (
        [SimpleNamespace(need=each, id=i) for i, each in enumerate(kind)] for kind in (fixed, evictable)
    )
    victims = choose_victims(need, budget, fixed, evictable)
    staying = fixed + [each for each in evictable if each not in victims]
    assert not lacking(need, budget, staying)
    for victim in victims:
        beside_it = SimpleNamespace(need=need), *staying
        assert lacking(victim.need, budget, beside_it)


def test_a_refusal_has_both_figures_and_the_setting():
    error = no_room({"cpu": GIB, "cuda:0": 30 * GIB}, {"cpu": 8 * GIB, "cuda:0": 24 * GIB}, [])
    assert "needs 30.00 GiB of memory on cuda:0, and the budget is 24.00 GiB" in str(error)
    assert "gpu_memory_budget" in str(error)


@pytest.mark.parametrize(("visible", "gpus"), [(None, [24, 80]), ("1", [80]), ("GPU-b,0", [80, 24]), ("", [])])
def test_the_default_budget_has_each_visible_gpu(tmp_path, monkeypatch, visible, gpus):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!{sys.executable}\nprint('0, GPU-aaa, 24576\\n1, GPU-bbb, 81920')")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    expected = {f"cuda:{place}": size * GIB for place, size in enumerate(gpus)}
    assert MemoryBudget(host=GIB).by_device == {"cpu": GIB, **expected}


@pytest.mark.parametrize("size", [8 * GIB, str(8 * GIB), "8GiB", "8Gi", " 8 gib ", "8192MiB", "8.589934592GB"])
def test_a_size_is_read_as_people_write_it(size):
    assert bytes_of(size, "memory_budget") == 8 * GIB


@pytest.mark.parametrize("size", [8, "8", "0GB", "-1GB", "8 gigs", "", "1,5GB", "８GB"])
def test_a_size_that_may_be_a_slip_is_refused(size):
    with pytest.raises(ValueError, match="`memory_budget` must be an amount"):
        bytes_of(size, "memory_budget")
