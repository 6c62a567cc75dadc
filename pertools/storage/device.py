"""Numbers in torch tensors on a device. The rows, and with them the sampler, stay on the host."""

import copy
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.backend import Backend, Leaves, Slots
from pertools.storage.fields import Field, first_changed
from pertools.storage.parts import Device
from pertools.support.arrays import is_tensor, numpy_dtype, to_numpy
from pertools.support.checks import TooLargeError, fits_in_memory


def torch_device(part: Device) -> Any:
    """The device that `part` names, or an error that says why this machine has none."""
    try:
        import torch
    except ImportError as error:
        raise ImportError("Device needs PyTorch: pip install 'pertools[torch]'") from error
    try:
        return torch.empty(0, device=part.device).device  # "cuda" becomes the current "cuda:0".
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{part!r} cannot be used on this machine ({reason:.200}); Device('cpu') always can"
        ) from None


def usable_here(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A saved buffer's parts, with the nearest thing in place of a device that is not here."""
    others = tuple(part for part in parts if not isinstance(part, Device))
    if len(others) == len(parts):
        return parts
    saved = next(part for part in parts if isinstance(part, Device))
    try:
        torch_device(saved)
        return parts
    except ImportError:
        instead, usable = "NumPy arrays", others
    except ValueError:
        instead, usable = "tensors on the CPU", (*others, Device("cpu"))
    warnings.warn(
        f"the buffer was saved with {saved!r}, which this machine lacks, so its items are now "
        f"{instead}; load(path, storage=Device(...)) chooses another device",
        stacklevel=7,
    )
    return usable


def on_device(array: NDArray[Any], device: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).to(device)


def indexable(leaf: Any) -> Any:
    """Torch indexes no unsigned integers wider than a byte, so those are viewed as signed."""
    if not is_tensor(leaf) or leaf.dtype.is_signed or leaf.element_size() == 1:
        return leaf
    return leaf.view(getattr(sys.modules["torch"], f"int{8 * leaf.element_size()}"))


class Tensors(Backend):
    """One tensor a field, with a row for each slot."""

    def __init__(self, fields: dict[int, Field], capacity: int, device: Any) -> None:
        import torch

        super().__init__(fields, {})
        self._torch, self._device, self._capacity = torch, device, capacity
        size = capacity * sum(field.size for field in fields.values())
        what, fix = f"a buffer of {capacity:,} items", "lower the capacity, or use smaller dtypes"
        if device.type == "cpu":
            fits_in_memory(what, size, fix)
        try:
            self._columns = {i: self._zeros(field) for i, field in fields.items()}
        except torch.cuda.OutOfMemoryError:
            raise TooLargeError(
                f"{what} needs {size / 1e9:,.1f} GB on {device}, which has less free; {fix}"
            ) from None

    def _zeros(self, field: Field) -> Any:
        torch, shape = self._torch, (self._capacity, *field.shape)
        try:
            # A tensor made in inference mode could never be written outside it.
            with torch.inference_mode(False):
                dtype = torch.from_numpy(np.zeros(0, field.dtype)).dtype
                return torch.zeros(shape, dtype=dtype, device=self._device)
        except TypeError:
            raise TypeError(
                f"field {field.name!r} is {field.dtype}, which {self._device} cannot hold; give "
                "the buffer an example= item with another dtype, such as float32"
            ) from None

    def encode(self, leaves: Leaves, count: int | None) -> "Tensors | None":
        backend = self
        for i in self.own(leaves):
            field, value = self.fields[i], self._stacked(leaves[i])
            shape = field.shape if count is None else (count, *field.shape)
            is_dense = is_tensor(value) and value.layout is self._torch.strided
            if is_dense and value.shape == shape and self._holds(i, value):
                value = value.detach().to(self._device, self._columns[i].dtype)
            else:  # The host converts it, or says what is wrong.
                array = field.shaped(leaves[i], count)
                if field.may_widen and first_changed(array, field.dtype) is not None:
                    backend = backend._widened(i, array)
                array = backend.fields[i].converted(array)
                value = on_device(array if array.flags.writeable else array.copy(), self._device)
            leaves[i] = value[None] if count is None else value
        return None if backend is self else backend

    def _stacked(self, value: Any) -> Any:
        """A list of like tensors as one."""
        if type(value) is list and value and all(map(is_tensor, value)):
            alike = len({(part.shape, part.dtype, part.device) for part in value}) == 1
            return self._torch.stack(value) if alike else value
        return value

    def _holds(self, i: int, tensor: Any) -> bool:
        """Whether no value changes in the cast. At most two of them cross to the host."""
        if tensor.dtype is self._columns[i].dtype:
            return True
        source, target = numpy_dtype(tensor), self.fields[i].dtype
        if source.kind == "b" or (source.kind == target.kind and np.can_cast(source, target)):
            return True
        if source.kind + target.kind not in ("ff", "ii", "iu", "ib", "if") or not tensor.numel():
            return False
        finite = tensor.detach().nan_to_num(0, 0, 0) if source.kind == "f" else tensor
        extremes = np.array(self._torch.stack(finite.aminmax()).tolist(), source)
        if (source.kind, target.kind) == ("i", "f"):  # Beyond this, floats skip integers.
            return bool((abs(extremes.astype(float)) < 2.0 ** np.finfo(target).nmant).all())
        return first_changed(extremes, target) is None

    def _widened(self, i: int, array: NDArray[Any]) -> "Tensors":
        wider, column = copy.copy(self), self._columns[i]
        field = self.fields[i].widened(array, to_numpy(column, "the stored values"))
        wider.fields = self.fields | {i: field}
        wider._columns = self._columns | {i: self._zeros(field).copy_(column)}
        return wider

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        count, index = len(slots), None
        if not count:
            return
        # A run of slots needs no index, whose transfer would wait for the device.
        if count > 1 and (np.diff(slots) != 1).any():
            index = on_device(np.asarray(slots), self._device)
        for i in self.own(leaves):
            column, values = self._columns[i], leaves[i]
            values = values if len(values) == count else values[-count:]
            if index is None:
                column.narrow(0, int(slots[0]), count).copy_(values)
            else:
                indexable(column).index_copy_(0, index, indexable(values))

    def read(self, leaves: Leaves, slots: Slots) -> None:
        if own := self.own(leaves):
            index = on_device(slots, self._device)
            for i in own:
                values = indexable(column := self._columns[i]).index_select(0, index)
                leaves[i] = values if values.dtype is column.dtype else values.view(column.dtype)
