"""Linear layers for the few rows of a decoding step, on a CPU.

A general matrix product rearranges the weights on every call, which costs more than multiplying a handful of rows by
them. oneDNN can do that once, ahead of time.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 8


class PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that multiply by a layer's weights themselves."""
        dense: Tensor = self._packed.to_dense()
        return dense

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self._packed, self.bias, "none", [], "")
        return product


def prepack_linear_layers(network: nn.Module) -> None:
    for parent in [module for module in network.modules() if type(module) is not nn.Linear]:
        for name in [name for name, child in parent.named_children() if type(child) is nn.Linear]:
            setattr(parent, name, PrepackedLinear(getattr(parent, name)))
