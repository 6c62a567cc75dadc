"""Numbers in torch tensors on a device. The rows, and with them the sampler, stay on the host."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
    saved = next((part for part in parts if isinstance(part, Device)), None)
    if saved is None:
        return parts
    usable = tuple(part for part in parts if part != saved)
    try:
        torch_device(saved)
        return parts
    except ImportError:
        instead = "NumPy arrays"
    except ValueError:
        instead = "tensors on the CPU"
        usable += (Device("cpu"),)
    warnings.warn(
        f"the buffer was saved with {saved!r}, which this machine lacks, so its items are now "
        f"{instead}; load(path, storage=Device(...)) chooses another device",
        stacklevel=6,
    )
    return usable


def on_device(array: NDArray[Any], device: Any) -> Any:
    """The array as a tensor, which on the CPU shares its memory if torch can."""
    # Torch refuses these even on an axis of length 1, where NumPy calls the array contiguous.
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), "C")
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
        self._torch = torch
        self._device = device
        self._capacity = capacity
        self._columns: dict[int, Any] = {}
        self._last_use = torch.cuda.Event() if device.type == "cuda" else None
        size = capacity * sum(field.size for field in fields.values())
        what = f"a buffer of {capacity:,} items"
        fix = "lower the capacity, or use smaller dtypes"
        if device.type == "cpu":
            fits_in_memory(what, size, fix)
        try:
            with self._in_order():
                self._columns = {i: self._zeros(field) for i, field in fields.items()}
        except torch.cuda.OutOfMemoryError:
            raise TooLargeError(
                f"{what} needs {size / 1e9:,.1f} GB on {device}, which has less free; {fix}"
            ) from None

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        """Wraps each use of the columns. The buffer's lock orders calls, but not CUDA streams."""
        if (event := self._last_use) is None:
            yield
            return
        stream = self._torch.cuda.current_stream(self._device)
        stream.wait_event(event)
        for column in self._columns.values():
            column.record_stream(stream)  # Once freed, it is not reused before this stream is done.
        try:
            yield
        finally:
            event.record(stream)

    def _zeros(self, field: Field) -> Any:
        torch = self._torch
        try:
            # A tensor made in inference mode could never be written outside it.
            with torch.inference_mode(False):
                dtype = torch.from_numpy(np.zeros(0, field.dtype)).dtype
                return torch.zeros((self._capacity, *field.shape), dtype=dtype, device=self._device)
        except TypeError:
            raise TypeError(
                f"field {field.name!r} is {field.dtype}, which {self._device} cannot hold; give "
                "the buffer an example= item with another dtype, such as float32"
            ) from None

    def encode(self, leaves: Leaves, count: int | None) -> "Tensors | None":
        backend = self
        for i in self.own(leaves):
            field = self.fields[i]
            value = self._stacked(leaves[i])
            shape = field.shape if count is None else (count, *field.shape)
            is_dense = is_tensor(value) and value.layout is self._torch.strided
            if is_dense and value.shape == shape and self._holds(i, value):
                value = value.detach().to(self._device, self._columns[i].dtype)
            else:  # The host converts it, or says what is wrong.
                array = field.shaped(leaves[i], count)
                if field.may_widen and first_changed(array, field.dtype) is not None:
                    backend = backend._widened(i, array)
                value = on_device(backend.fields[i].converted(array), self._device)
            leaves[i] = value[None] if count is None else value
        return None if backend is self else backend

    def _stacked(self, value: Any) -> Any:
        """A list of tensors of one shape, dtype and device, as one tensor."""
        if type(value) is list and value and all(map(is_tensor, value)):
            alike = len({(part.shape, part.dtype, part.device) for part in value}) == 1
            return self._torch.stack(value) if alike else value
        return value

    def _holds(self, i: int, tensor: Any) -> bool:
        """Whether no value changes in the cast. Only the extremes go to the host."""
        if tensor.dtype is self._columns[i].dtype:
            return True
        source = numpy_dtype(tensor)
        target = self.fields[i].dtype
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
        wider = copy.copy(self)
        column = self._columns[i]
        with self._in_order():
            field = self.fields[i].widened(array, to_numpy(column, "the stored values"))
            wider.fields = self.fields | {i: field}
            wider._columns = self._columns | {i: self._zeros(field).copy_(column)}
        return wider

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        count = len(slots)
        if not count:
            return
        # Consecutive slots need no index, whose transfer would wait for the device.
        scattered = count > 1 and (np.diff(slots) != 1).any()
        index = on_device(np.asarray(slots), self._device) if scattered else None
        with self._in_order():
            for i in self.own(leaves):
                values = leaves[i] if len(leaves[i]) == count else leaves[i][-count:]
                if index is None:
                    self._columns[i].narrow(0, int(slots[0]), count).copy_(values)
                else:
                    indexable(self._columns[i]).index_copy_(0, index, indexable(values))

    def read(self, leaves: Leaves, slots: Slots) -> None:
        if own := self.own(leaves):
            index = on_device(slots, self._device)
            with self._in_order():
                for i in own:
                    column = self._columns[i]
                    leaves[i] = indexable(column).index_select(0, index).view(column.dtype)
