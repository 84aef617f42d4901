"""lm-eval gets the same log-likelihoods through the gateway as from transformers itself."""

import json
import os
import subprocess

import pytest
import yaml

from tests.support.engines import model_folder
from tests.support.tools import layered_env

QUESTIONS = [
    {"question": "The capital of Italy is", "choices": ["Rome", "a kind of cheese", "Oslo"], "answer": 0},
    {"question": "Sums:\n\n1. 2 + 2 =", "choices": ["5", "4", "22.5"], "answer": 1},
    {"question": 'In Chinese, "hello" is', "choices": ["再见", "café", "你好"], "answer": 2},
]


def log_likelihoods(folder, backend, arguments):
    python = layered_env("lm-eval", "accelerate", "lm-eval[api]==0.4.13")
    command = [python, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", "tiny", "--include_path", folder, "--batch_size", "4"]
    command += ["--log_samples", "--output_path", folder / backend]
    env = os.environ | {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    samples = next((folder / backend).rglob("samples_*.jsonl")).read_text().splitlines()
    return [float(logprob) for line in samples for logprob, _ in json.loads(line)["filtered_resps"]]


@pytest.mark.outside
def test_local_completions_equals_the_hf_backend(served, tmp_path):
    (tmp_path / "tiny.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "tiny",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "tiny.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(task))
    through = f"model=gpt-3.5-turbo,base_url={served.url}/v1/completions,tokenizer={model_folder()}"
    ours = log_likelihoods(tmp_path, "local-completions", through)
    assert len(ours) == 9
    assert ours == pytest.approx(
        log_likelihoods(tmp_path, "hf", f"pretrained={model_folder()},dtype=float32"), abs=1e-3
    )
