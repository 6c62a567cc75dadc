"""What `sample` returns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools import tensors


class Batch(NamedTuple):
    """Drawn items with a leading axis. The arrays are contiguous and the caller's own."""

    data: Any
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]

    def to_torch(self, device: Any = None, dtype: Any = None) -> "Batch":
        """The same batch as tensors on `device`. On the CPU they share this batch's memory.

        `dtype` casts the weights and the floating-point fields. Text and objects stay as they are.
        """
        return Batch(*tensors.to_torch(self, device, dtype))
