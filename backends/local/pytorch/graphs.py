"""Compiles a decoding step, and records it as a CUDA graph for each size. Only a GPU can run this."""

# mypy: allow-untyped-calls

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedModel

from tokenway.backends.local.pytorch.decoding import DecodingStep, Run

MOST_COMPILATIONS = 32  # two for each kind of layer


def record(step: DecodingStep, network: PreTrainedModel) -> None:
    """Replaces each of the step's runs with the replay of a graph. The cache must be empty."""
    memory = torch.cuda.graph_pool_handle()
    smallest, *others = step.runs
    with torch.cuda.device(network.device), compiled_layers(network):
        # The first size is compiled for itself, and the second for any. Smaller graphs fit in a larger one's memory.
        for size in [smallest, *reversed(others)]:
            step.runs[size] = _recorded(step.runs[size], memory)


@contextmanager
def compiled_layers(network: PreTrainedModel) -> Iterator[None]:
    """Layers that are alike share their compiled code, so this is far quicker than compiling the whole network."""
    with ExitStack() as undoing:
        undoing.callback(torch.compiler.reset)
        # A number that differs between layers stays a constant: as an input it would be read from the host.
        undoing.enter_context(torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS, specialize_float=True))
        for layer in network.get_decoder().modules():
            if isinstance(layer, GradientCheckpointingLayer):
                undoing.callback(setattr, layer, "forward", layer.forward)
                layer.forward = torch.compile(layer.forward, fullgraph=True, options={"compile_threads": 1})
        yield


def _recorded(run: Run, memory: Any) -> Run:
    run()  # compiles, which a recording cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory, torch.cuda.Stream(), capture_error_mode="thread_local"):
        logits = run()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
