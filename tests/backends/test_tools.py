from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tools


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "CACHE", tmp_path / "cache")


def test_a_recipe_is_built_once_however_many_ask():
    builds = []

    def build(folder):
        builds.append(folder)
        folder.mkdir()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda recipe: tools.cached("tool", recipe, build), ["1.0"] * 4))
    assert len(builds) == 1
    tools.cached("tool", "2.0", build)
    assert len(builds) == 2


def test_an_interrupted_install_starts_afresh():
    def interrupted(folder):
        (folder / "half").mkdir(parents=True)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        tools.cached("tool", "1.0", interrupted)
    assert not (tools.cached("tool", "1.0", lambda folder: folder.mkdir()) / "half").exists()


def test_a_program_that_cannot_be_installed_fails_and_is_named():
    with pytest.raises(tools.InstallError, match=r"nginx\[oops"):
        tools.conda_bin("tool", "nginx[oops")
