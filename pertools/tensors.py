"""Batches as torch tensors."""

from typing import Any

import numpy as np


def to_torch(batch: Any, device: Any, dtype: Any) -> Any:
    """The same nesting, with a tensor for each array of numbers. See `Batch.to_torch`."""
    try:
        import torch
    except ImportError as error:
        raise ImportError("to_torch needs PyTorch: pip install 'pertools[torch]'") from error
    try:
        device = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a torch device: {error}") from None
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a torch float type such as torch.float32, not {dtype!r}")

    def convert(value: Any, floats: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert(part, floats) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple.__new__(type(value), [convert(part, floats) for part in value])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = torch.from_numpy(value)
        if not isinstance(value, torch.Tensor):
            return value
        if floats is None and device.type == "mps" and value.dtype == torch.float64:
            floats = torch.float32  # Apple's GPUs have nothing wider.
        return value.to(device, floats if value.is_floating_point() else None)

    data, ids, weights, probabilities = batch
    return (
        convert(data, dtype),
        convert(ids, None),
        convert(weights, dtype),
        convert(probabilities, None),
    )
