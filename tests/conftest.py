import os

import pytest
from hypothesis import settings

from tests.support.engines import MODEL, QUIET_THREADS, llama_server, model_folder, tokenizer_folder, vllm_server
from tests.support.gateway import gateway

# Many images set this, and then each of vLLM's processes compiles its imports anew, which doubles their time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each worker has one core. The engines that it starts inherit this.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ |= QUIET_THREADS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def served():
    """The README's command: the test model on the embedded engine."""
    with gateway(MODEL, "--alias", "gpt-3.5-turbo", "--dtype", "float32") as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Deals the tests out to the workers: each file whole, so that its engines start once, and the slowest first."""
    for item in items:
        if item.get_closest_marker("outside"):
            item.add_marker("slow")
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(item.config.rootpath).as_posix()))
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Fetches the test model first, so that a gateway that is given its id finds it cached."""
    tokenizer_folder()
    if item.get_closest_marker("slow"):
        model_folder()


@pytest.fixture(scope="session")
def llama_server_url():
    with llama_server() as server:
        yield server.url


@pytest.fixture(scope="session")
def vllm_url():
    with vllm_server() as server:
        yield server.url
