import json

import pytest

from tests.backends.reference import logits_before, tokenizer
from tests.support.engines import gguf_file, model_folder, shares_vllm
from tokenway.backends import EngineSpec, TokenRequest
from tokenway.backends.registry import create_backend
from tokenway.gateway.commands.compare.prompts import read_prompts
from tokenway.gateway.commands.compare.report import Divergence, Thresholds, summarise
from tokenway.gateway.commands.compare.scoring import Run, run_prompt
from tokenway.gateway.commands.main import main
from tokenway.gateway.errors import ConfigError


def test_the_figures_and_the_verdict():
    reference = [Run([1, 2], [-1.0, -1.0], 2, 1.0), Run([1, 2], [-1.0, -1.0], 2, 1.0)]
    other = [Run([1, 2], [-1.0, -1.5], 2, 0.25), Run([1, 3], [-0.5, -5.0], 2, 0.25)]
    figures = summarise("q4", other, reference, {1: ("a", b"a"), 2: ("b", b"b"), 3: ("c", b"c")})
    assert (figures.agreement, figures.mean_diff, figures.max_diff, figures.tokens_per_second) == (0.75, 1.25, 4, 8)
    assert figures.perplexity == pytest.approx(7.389056)
    assert figures.first_difference == Divergence(prompt=2, token=2, after="a", reference="b", chosen="c")
    assert not list(Thresholds(0.75, 1.25, 4).failures(figures))
    assert len(list(Thresholds(0.8, 1, 3).failures(figures))) == 3


@pytest.mark.parametrize(
    ("name", "lines"),
    [("a.txt", ["one", "two\u2028still two"]), ("A.JSONL", ['{"prompt": "one"}', '{"prompt": [1, 2]}'])],
)
def test_a_prompt_file_from_windows_reads_the_same(tmp_path, name, lines):
    (tmp_path / name).write_text("\n".join(lines))
    clean = read_prompts(tmp_path / name)
    (tmp_path / name).write_text("\r\n\r\n".join([*lines, ""]), encoding="utf-8-sig")
    assert (read_prompts(tmp_path / name), len(clean)) == (clean, 2)


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "one"}\n{"text": "two"}')
    with pytest.raises(ConfigError, match="line 2: messages"):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.slow
async def test_an_engine_without_prompt_logprobs_scores_tokens_that_it_would_not_choose(llama_server_url):
    prompt, wanted = tokenizer().encode("The capital of France is"), tokenizer().encode(" Rome, and 世界 it")
    backend = create_backend("llama-server", EngineSpec(model="", vocabulary=tokenizer(), url=llama_server_url))
    await backend.connect()
    run = await run_prompt(backend.generate, TokenRequest(prompt=prompt, max_tokens=3), Run(wanted, [], 0, 0))
    await backend.close()
    rows = logits_before(prompt, wanted).log_softmax(-1)
    assert run.ids == rows.argmax(-1).tolist() != wanted
    assert run.logprobs == pytest.approx([rows[i, token].item() for i, token in enumerate(wanted)], abs=0.02)


@pytest.mark.slow
@shares_vllm
def test_all_four_engines_agree_and_a_quantization_fails_a_strict_gate(llama_server_url, vllm_url, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("Why is the sky blue?\nCount:\n\n1. one 你好\n")
    backends = ["transformers", f"llama-cpp={gguf_file()}", f"llama-server={llama_server_url}", f"vllm={vllm_url}"]
    flags = [f"--backend={backend}" for backend in backends] + ["--prompts", str(tmp_path / "prompts.txt")]
    flags += ["--max-tokens=6", "--max-diff=0.02", "--dtype=float32", "--json"]
    assert main(["compare", str(model_folder()), str(gguf_file("q8_0")), *flags]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [engine["agreement"] for engine in report["engines"][:4]] == [1, 1, 1, 1]
    assert ["q8_0" in failure for failure in report["failures"]] == [True]
