import argparse

import pytest

from tokenway.gateway.commands import serve
from tokenway.gateway.commands.model_lists import model_entries
from tokenway.gateway.errors import ConfigError


def entries(*words):
    serve.add_arguments(parser := argparse.ArgumentParser())
    return {entry["name"]: entry for entry in model_entries(parser.parse_args(list(map(str, words))))}


def folder_with(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_one_model_loads_at_start_and_several_on_demand():
    assert entries("org/a")["org/a"]["unload_after"] is None
    assert entries("org/a", "--unload-after", 0)["org/a"]["unload_after"] == 0
    assert [entry["unload_after"] for entry in entries("org/a", "b.gguf").values()] == [900, 900]


def test_each_model_gets_its_own_engine_and_the_flags_that_it_takes():
    found = entries("org/a", "b.gguf", "--dtype", "float32", "--option", "threads=2")
    assert found["org/a"]["replicas"] == [{"backend": "transformers", "options": {"threads": "2", "dtype": "float32"}}]
    assert found["b.gguf"]["replicas"] == [{"backend": "llama-cpp", "options": {"threads": "2"}}]


def test_a_folder_gives_its_models_under_short_names(tmp_path):
    folder = folder_with(
        tmp_path,
        *("small.Q4_K_M.gguf", "LOUD.GGUF", "mmproj-small.gguf", "notes.txt", ".cache/half.gguf"),
        *("org/big/big-00001-of-00002.gguf", "org/big/big-00002-of-00002.gguf", "org/big/config.json"),
        *("chat/config.json", "chat/model.safetensors", "chat/checkpoint-5/config.json"),
    )
    found = entries(folder)
    assert {name: entry["source"] for name, entry in found.items()} == {
        "LOUD": f"{folder}/LOUD.GGUF",
        "chat": f"{folder}/chat",
        "org/big/big": f"{folder}/org/big/big-00001-of-00002.gguf",
        "small.Q4_K_M": f"{folder}/small.Q4_K_M.gguf",
    }
    assert {entry["unload_after"] for entry in found.values()} == {900}
    assert list(entries(folder / "chat")) == [f"{folder}/chat"]


@pytest.mark.parametrize("flag", [("--name", "x"), ("--alias", "x"), ("--embeddings",), ("--backend", "llama-cpp=x")])
def test_a_flag_for_one_model_is_refused_with_several(flag):
    with pytest.raises(ConfigError, match=f"{flag[0]}.* is for one model"):
        entries("org/a", "org/b", *flag)
