"""The kinds of array that the engine passes around."""

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Ids = NDArray[np.int64]
Allowed = NDArray[np.bool_]  # for each id, whether it may come next
