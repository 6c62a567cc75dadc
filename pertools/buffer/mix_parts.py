"""What the parts of a `Mix` must have in common, and how their rows become one batch."""

from collections.abc import Mapping
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.buffer.buffer import ReplayBuffer
from pertools.buffer.contents import Contents
from pertools.buffer.mix_rows import MixedRows
from pertools.buffer.protocols import Reader, View
from pertools.kernels.mixing import MAX_PARTS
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


class Survey:
    """What a mix knows of its parts. `check` brings it up to date, and is quick if it is.

    A part gets its layout with its first item, a field may widen, and a scheme may be replaced.

    Attributes:
        first: The first part that has a layout, or 0.
        watched: The parts whose draws need Python, as for a recorder or a scheme's own methods.
    """

    def __init__(self, names: list[str], parts: list[Contents], handles: Ids) -> None:
        self._names, self._parts, self._handles = names, parts, handles
        self._stores = [part.store for part in parts]
        self._seen: list[tuple[Any, ...]] = []

    def _is_up_to_date(self) -> bool:
        for store, core, linker, layout, rows, native, draws_plainly, flags in self._seen:
            if store.layout is not layout or store.rows is not rows or linker.flags is not flags:
                return False
            if core.native is not native or core.draws_plainly is not draws_plainly:
                return False
        return bool(self._seen)

    def check(self) -> None:
        if self._is_up_to_date():
            return
        self._seen = []
        stores = self._stores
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
        self.watched = [p for p, part in enumerate(self._parts) if not part.core.draws_plainly]
        self._normalize: int | None = None
        orders = {tuple(stores[p].layout.names) for p in known}
        is_packed = len(orders) == 1 and all(stores[p].plain for p in known)
        self._rows = MixedRows(stores, self.first, self._handles) if is_packed else None
        linking = [_linking(self._parts[p]) for p in known]
        self._are_linked_alike = all(one == linking[0] for one in linking)
        self._seen = [
            (
                store,
                core,
                linker,
                store.layout,
                store.rows,
                core.native,
                core.draws_plainly,
                linker.flags,
            )
            for store, core, linker in map(attrgetter("store", "core", "linker"), self._parts)
        ]

    def normalize(self) -> int:
        """The kernels' number for the `normalize` on which the prioritized parts agree."""
        if self._normalize is None:
            schemes = zip(self._names, (part.sampler.scheme for part in self._parts), strict=True)
            chosen = {
                name: normalization(scheme)
                for name, scheme in schemes
                if not isinstance(scheme, Uniform) or scheme.draw == "reweighted"
            }
            if len(set(chosen.values())) > 1:
                raise ValueError(
                    "a mix normalises its weights once, so its parts need one normalize, not "
                    f"{chosen}: change a part with mix.buffers[name].set_scheme(...). A reweighted "
                    "one has 'none'"
                )
            self._normalize = NORMALIZATIONS.index(next(iter(chosen.values()), "batch"))
        return self._normalize

    def reads_at_once(self, view: View | None) -> bool:
        """Whether a batch can be read from all parts in one go, rather than part by part."""
        can_view = view is None or (self._are_linked_alike and getattr(view, "spans_parts", False))
        return self._rows is not None and can_view

    def read(self, ids: Ids, reader: Reader | None) -> Any:
        """The data of these drawn items, if `reads_at_once`. The `reader` is the first part's."""
        rows: Any = self._rows
        return rows.fetch(ids) if reader is None else reader(rows, ids, True)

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


def _linking(part: Contents) -> tuple[Any, ...]:
    """All that decides what a view makes of a part's steps."""
    flags = part.linker.flags
    declared = {name for name, meaning in flags.named.items() if meaning}
    return part.sampler.episodes, flags.meanings, declared, flags.is_trusted, flags.is_shaped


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
