import sys

import pytest

from tokenway.backends import SetupError
from tokenway.gateway.fleet import ReplicaSettings, check_replicas

GOOD = ReplicaSettings(backend="vllm", name="a", url="https://engines.test", ca_file="/elsewhere/ca.pem")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backend": "vlm"}, r"replicas\[1\]\.backend: choose from .*vllm"),
        ({"backend": "transformers", "options": {"dtpye": "float32"}}, r"replicas\[1\]: .*'dtpye'"),
        ({"backend": "vllm", "url": "engines.test:8000"}, r"replicas\[1\]: .*URL"),
        ({"backend": "llama-server"}, r"replicas\[1\]: .*URL"),
        ({"backend": "transformers", "name": "a"}, "replicas: two replicas are named 'a'"),
    ],
)
def test_the_replica_at_fault_is_named(fields, message):
    with pytest.raises(SetupError, match=message):
        check_replicas([GOOD, ReplicaSettings(**fields)], "model", embeddings=False)


def test_engines_weights_and_certificates_may_be_on_another_machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    embedded = ReplicaSettings(backend="llama-cpp", source="/elsewhere/model.gguf")
    [not_installed] = check_replicas([GOOD, embedded], "m", embeddings=False)
    assert "install tokenway's llama-cpp extra" in not_installed
