"""Copies from the host to a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """It does not wait for the work that the device still has."""
    return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=True)
