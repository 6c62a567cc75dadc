"""What the parts of a `Mix` must have in common, and how their rows become one batch."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.buffer.buffer import ReplayBuffer
from pertools.kernels.bridge import take_rows
from pertools.kernels.mixing import MAX_PARTS, row_addresses
from pertools.sampling.arguments import Ids
from pertools.schemes import Uniform
from pertools.schemes.base import NORMALIZATIONS, normalization
from pertools.storage import Store, Structure
from pertools.storage.backend import Leaves
from pertools.storage.device import indexable
from pertools.storage.structure import difference
from pertools.support.arrays import is_tensor
from pertools.support.checks import whole_number


def check_parts(buffers: Mapping[str, ReplayBuffer]) -> None:
    if not isinstance(buffers, Mapping):
        raise TypeError(f"a mix takes a dict from name to ReplayBuffer, not {buffers!r:.80}")
    whole_number("the number of parts", len(buffers), 1, MAX_PARTS)
    seen: dict[int, str] = {}
    for name, part in buffers.items():
        if not isinstance(name, str):
            raise TypeError(f"a part's name must be text, not {name!r}")
        if not isinstance(part, ReplayBuffer):
            raise TypeError(
                f"the part {name!r} must be a ReplayBuffer of this process, since a mix draws from "
                f"all of its parts in one step, not {part!r:.60}"
            )
        is_only_timed = getattr(part, "is_only_timed", False)  # as a study's buffer is
        for method in () if is_only_timed else ("sample", "update", "get", "set"):
            if getattr(type(part), method) is not getattr(ReplayBuffer, method):
                raise TypeError(
                    f"the part {name!r} has its own {method}, which a mix would pass by: wrap the "
                    "mix instead"
                )
        if (other := seen.setdefault(id(part), name)) != name:
            raise ValueError(f"the parts {other!r} and {name!r} are one buffer; add their shares")


def common_normalization(buffers: Mapping[str, ReplayBuffer]) -> int:
    """The kernels' number for the `normalize` on which the prioritized parts agree."""
    chosen = {
        name: normalization(part.scheme)
        for name, part in buffers.items()
        if not isinstance(part.scheme, Uniform) or part.scheme.draw == "reweighted"
    }
    if len(set(chosen.values())) > 1:
        raise ValueError(
            f"a mix normalises its weights once, so its parts need one normalize, not {chosen}: "
            "change a part with mix.buffers[name].set_scheme(...). A reweighted one has 'none'"
        )
    return NORMALIZATIONS.index(next(iter(chosen.values()), "batch"))


class MixedLayout:
    """The layout that all parts share. A part gets it with its first item, and a field may widen.

    Attributes:
        first: The first part that has a layout, or 0.
    """

    def __init__(self, names: list[str], stores: list[Store]) -> None:
        self._names, self._stores = names, stores
        self._rows: list[Any] = []
        self._packed: Any = None
        self.first = 0

    def check(self) -> None:
        stores = self._stores
        rows = [(store.layout, store.rows) for store in stores]
        if rows == self._rows:
            return
        for store in stores:
            store.check_open()
        known = [p for p, store in enumerate(stores) if store.layout is not None]
        for p in known[1:]:
            if problem := _mismatch(stores[known[0]], stores[p]):
                raise ValueError(
                    f"the parts of a mix need the same layout, but beside "
                    f"{self._names[known[0]]!r} the part {self._names[p]!r} {problem}"
                )
        self.first = known[0] if known else 0
        self._packed = None
        orders = {tuple(stores[p].layout.names) for p in known}
        if len(orders) == 1 and all(stores[p].plain for p in known):
            origins = np.array(
                [store.rows.native.bytes.address if store.rows else 0 for store in stores]
            )
            masks = np.array([(1 << (store.capacity - 1).bit_length()) - 1 for store in stores])
            self._packed = origins, masks, stores[self.first].rows.by_address()
        self._rows = rows

    def take(self, ids: Ids) -> Any:
        """These drawn items in one gather, or None unless the parts' rows are packed alike."""
        if self._packed is None:
            return None
        origins, masks, anywhere = self._packed
        rows, addresses = self._stores[self.first].rows, np.empty_like(ids)
        row_addresses.run(ids, origins, masks, rows.stride, addresses)
        data = take_rows.run(anywhere, addresses)
        return data if rows.keyed else rows.structure.unflatten(iter(data))

    def fitted(self, leaves: Leaves, count: int) -> dict[str, NDArray[Any]]:
        """New values for some fields of `count` items, as checked columns by name."""
        layout, columns = self._stores[self.first].layout, {}
        layout.align(leaves, count)
        for i, values in leaves.items():
            field = layout.fields[i]
            if field.is_numeric:
                columns[field.name] = field.converted(field.shaped(values, count))
            else:
                columns[field.name] = np.fromiter(field.objects(values, count), object, count)
        return columns


def _mismatch(first: Store, second: Store) -> str | None:
    """How the second store's items differ from the first's. The order of a dict's keys may."""
    one, other = first.layout, second.layout
    if (device := second.device) != first.device:
        return f"is on another device ({device or 'none'}); give both the same `Device`, or none"
    if set(one.names) != set(other.names):
        return difference(one.names, other.names)
    try:
        fields = one.structure.flatten(other.structure.unflatten(iter(other.fields)))
    except (TypeError, ValueError):
        return "nests its fields differently"
    for wanted, found in zip(one.fields, fields, strict=True):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return (
                f"has {found.name!r} as {found.dtype} of shape {found.shape}, not {wanted.dtype} "
                f"of shape {wanted.shape}; build both with one `example` item"
            )
    return None


def merged(trees: list[Any], rows: list[Ids]) -> Any:
    """The data of several parts as one, with each part's at these rows."""
    structure = Structure.of(trees[0])
    columns = zip(*map(structure.flatten, trees), strict=True)
    return structure.unflatten(_scattered(column, rows) for column in columns)


def _scattered(column: tuple[Any, ...], rows: list[Ids]) -> Any:
    """A view may have widened the values of one part only."""
    first = column[0]
    shape = (sum(map(len, rows)), *first.shape[1:])
    if is_tensor(first):
        widest = max(column, key=lambda v: (v.is_floating_point(), v.element_size()))
        column, joined = tuple(v.to(widest.dtype) for v in column), widest.new_empty(shape)
    else:
        joined = np.empty(shape, reduce(np.promote_types, (v.dtype for v in column)))
    for values, own in zip(column, rows, strict=True):
        indexable(joined)[own] = indexable(values)
    return joined
