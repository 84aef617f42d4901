import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.engines"]

# Many images set this, and then each of vLLM's processes compiles its imports anew, which doubles their time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def served():
    """The README's command: the test model on the embedded engine."""
    from tests.support.engines import MODEL
    from tests.support.gateway import gateway

    with gateway(MODEL, "--alias", "gpt-3.5-turbo", "--dtype", "float32") as running:
        yield running
