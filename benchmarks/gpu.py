"""The transformers engine beside transformers' own continuous batching, on random weights: `make gpu`.

With a GPU the model has the shape of Qwen3-8B. Without one it is small, which only shows that the command works.
It needs no network, and none of the gateway.
"""

import argparse
import logging
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

from benchmarks.figures import OURS, Comparison, Target
from benchmarks.report import table
from tokenway.backends import Sampling, TokenRequest
from tokenway.backends.local.engine import Engine
from tokenway.backends.local.job import Job
from tokenway.backends.local.options import TransformersOptions
from tokenway.backends.local.pytorch.loading import packed_model
from tokenway.backends.local.pytorch.placement import choose_device
from tokenway.backends.local.pytorch.trial import Trial

PEER = "transformers' continuous batching"
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 8192}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
CLIENTS, PAGE = (1, 64), 256
PROMPT_TOKENS, ANSWER_TOKENS = 128, 128
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own

Generate = Callable[[list[list[int]]], int]  # answers the prompts, and says how many tokens that took


def random_network(device: torch.device) -> transformers.PreTrainedModel:
    on_gpu = device.type == "cuda"
    config = transformers.Qwen3Config(**QWEN3_8B if on_gpu else SMALL)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if on_gpu else torch.float32
        ).eval()


def ours(device: torch.device, tokens: int) -> Generate:
    network, length = random_network(device), PROMPT_TOKENS + tokens
    options = TransformersOptions(context_length=length, max_concurrency=max(CLIENTS), draft_tokens=0)
    if not (model := packed_model(network, Trial(network), options)):
        raise SystemExit("the batched path failed its trial")
    engine = Engine(model)

    def generate(prompts: list[list[int]]) -> int:
        for prompt in prompts:
            request = TokenRequest(prompt=prompt, max_tokens=tokens, sampling=Sampling(**SAMPLING), top_logprobs=0)
            engine.add(Job(request, model.vocabulary_size))
        count = 0
        while engine.busy:
            for _, step in engine.step():
                if isinstance(step, Exception):
                    raise step
                count += len(step.ids)
        return count

    return generate


def theirs(network: transformers.PreTrainedModel, tokens: int) -> Generate:
    pages = 2 * max(CLIENTS) * -(-(PROMPT_TOKENS + tokens) // PAGE)
    generation = transformers.GenerationConfig(do_sample=True, max_new_tokens=tokens, eos_token_id=-1, **SAMPLING)
    step_tokens = 2048 if network.device.type == "cuda" else 256  # as ours
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=pages, max_batch_tokens=step_tokens, return_logprobs=True
    )

    def generate(prompts: list[list[int]]) -> int:
        answers = network.generate_batch(prompts, generation, batching, progress_bar=False, persistent_manager=True)
        return sum(len(answer.generated_tokens) for answer in answers.values())

    return generate


def race(contestants: dict[str, Generate], clients: int, tokens: int, repeats: int) -> Comparison:
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    random = np.random.default_rng(clients)
    for _ in range(1 + repeats):  # the first round warms both up
        prompts = random.integers(SMALL["vocab_size"], size=(clients, PROMPT_TOKENS)).tolist()
        for name, generate in contestants.items():
            began = time.perf_counter()
            if (count := generate(prompts)) != clients * tokens:
                raise SystemExit(f"{name} made {count} tokens, and not {clients * tokens}")
            samples[name].append(count / (time.perf_counter() - began))
    rates = {name: values[1:] for name, values in samples.items()}
    return Comparison(f"{clients} at once", "tokens/s", rates, [Target(PEER, 1, at_least=True)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=ANSWER_TOKENS, help="in each answer")
    args = parser.parse_args()
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)
    device = choose_device("auto")
    peer, rows = random_network(device), []
    contestants = {OURS: ours(device, args.tokens), PEER: theirs(peer, args.tokens)}
    for clients in CLIENTS:
        rows.append(race(contestants, clients, args.tokens, args.repeats))
        peer.destroy_cached_continuous_batching_manager()  # it is sized for the first batch that it meets
    print(table(rows))
    where = f"Qwen3-8B's shape on {torch.cuda.get_device_name(device)}" if device.type == "cuda" else None
    print(
        f"\n{where or 'A small model on the CPU, since there is no GPU'}, with transformers {transformers.__version__}"
    )


if __name__ == "__main__":
    main()
