"""What `sample` returns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools.storage import Structure
from pertools.storage.device import on_device

_DISCOUNTS = ("discount", "discounts")


class Batch(NamedTuple):
    """Drawn items with a leading axis. The arrays are contiguous and the caller's own.

    Attributes:
        data: The items, nested as they were added.
        ids: What `update` takes.
        weights: The importance weights, as float32. Under `Device` they and the data are tensors.
        probabilities: The probability that a single draw gives each item.
    """

    data: Any
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]

    def to_torch(self, device: Any = None, dtype: Any = None) -> "Batch":
        """The same batch as tensors. Text and objects stay as they are.

        Args:
            device: A torch device or its name. On the CPU, the default, the tensors share this
                batch's memory.
            dtype: A torch float type for the weights and the floating-point fields. By default
                each keeps its own. Weights and a field named `discount` get at least float32,
                since bfloat16 would round 0.999 to 1.
        """
        try:
            import torch
        except ImportError as error:
            raise ImportError("to_torch needs PyTorch: pip install 'pertools[torch]'") from error
        try:
            device = torch.device("cpu" if device is None else device)
        except RuntimeError as error:
            raise ValueError(f"{device!r} is not a torch device: {error}") from None
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(
                f"dtype must be a torch float type such as torch.float32, not {dtype!r}"
            )

        def convert(floats: Any, value: Any) -> Any:
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                value = on_device(value, "cpu")
            if not isinstance(value, torch.Tensor):
                return value
            if floats is None and device.type == "mps" and value.dtype == torch.float64:
                floats = torch.float32  # Apple's GPUs have nothing wider.
            return value.to(device, floats if value.is_floating_point() else None)

        precise = torch.float32 if dtype is not None and dtype.itemsize < 4 else dtype
        structure = Structure.of(self.data)
        leaves = (
            convert(precise if name.rpartition(".")[2] in _DISCOUNTS else dtype, leaf)
            for name, leaf in zip(structure.names(), structure.flatten(self.data), strict=True)
        )
        return Batch(
            structure.unflatten(leaves),
            convert(None, self.ids),
            convert(precise, self.weights),
            convert(None, self.probabilities),
        )
