import pytest

from tests.support.fake_vllm import fake_vllm_process
from tests.support.gateway import gateway, model_on


@pytest.fixture(scope="session")
def fake_engine():
    with fake_vllm_process(0) as engine:
        yield engine


@pytest.fixture(scope="session")
def relay(fake_engine):
    """A real gateway before a fake engine, for what never depends on a model."""
    config = {"models": [model_on(fake_engine.url, aliases=["org/other"])], "clients": {"max_body_bytes": 2**21}}
    with gateway(config=config) as running:
        yield running
