"""The items of one buffer: their layout, the packed rows, and the backends behind those."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools.storage.backend import Backend, Leaves, Slots
from pertools.storage.device import Tensors, indexable, torch_device
from pertools.storage.fields import Field
from pertools.storage.folder import Folder
from pertools.storage.layout import Layout
from pertools.storage.objects import DiskObjects, MemoryObjects
from pertools.storage.packed import PackedRows
from pertools.storage.parts import Device
from pertools.storage.pool import HANDLE, Pool, pools_for
from pertools.storage.streams import CHUNK_BYTES, ArrayStream, ValueStream, require_intact
from pertools.support.arrays import to_numpy
from pertools.support.checks import fits_in_memory

_INDEX_BYTES = 48  # what a flush writes for each item, beside its row
_BLANKS = {"text": "", "object": None}
_HELD_AS = {float: np.dtype(np.float64), bool: np.dtype(bool)}  # These need no converting.


class Arrangement(NamedTuple):
    """Where each field lives. It is replaced whole, so a refused item can leave no trace."""

    layout: Layout
    rows: PackedRows
    backends: tuple[Backend, ...]


class Store:
    """Items by slot. It has no layout until an example or the first item gives it one.

    An add is `encode`, the sampler's compiled call on `rows` (after `convert` if that call cannot
    take the leaves as they are), and `write`. A sample is the compiled call, and `decode`. Where
    `plain` is set, the compiled calls are all there is to either.

    Args:
        capacity: The number of slots.
        parts: The `Frames`, `Objects`, `Finite` and `Device` that the user asked for.
        folder: Where the items lie, or None for memory.
    """

    def __init__(self, capacity: int, parts: tuple[Any, ...], folder: Folder | None) -> None:
        self.capacity, self.parts, self.folder = capacity, parts, folder
        self.device = next((torch_device(p) for p in parts if isinstance(p, Device)), None)
        self.arrangement: Arrangement | None = None
        self.rows: Any = None
        self.plain: PackedRows | None = None
        self.writes_by_slot = False

    # The layout

    @property
    def layout(self) -> Layout:
        return self._arranged().layout

    @property
    def pools(self) -> list[Pool]:
        return [backend for backend in self._backends() if isinstance(backend, Pool)]

    def _backends(self) -> tuple[Backend, ...]:
        return () if self.arrangement is None else self.arrangement.backends

    def _arranged(self) -> Arrangement:
        if self.arrangement is None:
            raise ValueError("the buffer is empty and has no layout yet: add an item first")
        return self.arrangement

    def use(self, arrangement: Arrangement | None) -> None:
        rows, plain, by_slot = None, None, False
        if arrangement is not None:
            layout, rows, backends = arrangement
            plain = None if backends or layout.finite or self.folder else rows
            by_slot = len(rows.fields) < len(layout.fields)
        self.arrangement, self.rows, self.plain, self.writes_by_slot = (
            arrangement,
            rows,
            plain,
            by_slot,
        )

    def adopt(self, layout: Layout) -> None:
        """Take a first layout and set its room aside, or say how much room it would take."""
        if self.folder is not None:
            self.folder.erase(keep_index=True)  # A refused first item may have left files.
        arrangement, capacity = self._arrange(layout), self.capacity
        cells = {p: capacity + p.slack(capacity) for p in arrangement.backends if type(p) is Pool}
        size, stride = sum(n * pool.size for pool, n in cells.items()), arrangement.rows.stride
        what = f"a buffer of {capacity:,} items"
        if self.folder is None:
            fix = "lower the capacity, or add Disk(folder) to the storage"
            fits_in_memory(what, size + capacity * stride, fix)
        else:  # A flush holds the old index and the new one.
            self.folder.check_room(what, size + 2 * capacity * (stride + _INDEX_BYTES))
        for pool, count in cells.items():
            pool.grow(count)
        self.use(arrangement)

    def _arrange(self, layout: Layout) -> Arrangement:
        """Give each field to its kind of storage. What is left stays in the rows."""
        in_rows = dict(enumerate(layout.fields))
        backends: list[Backend] = [*pools_for(in_rows, self.folder)]
        if objects := {i: field for i, field in in_rows.items() if not field.is_numeric}:
            if self.folder is None:
                backends.append(MemoryObjects(objects, self.capacity))
            else:
                backends.append(DiskObjects(objects, self.folder))
        if self.device is not None:
            numeric = {i: field for i, field in in_rows.items() if field.is_numeric}
            backends.append(Tensors(numeric, self.capacity, self.device))
        for backend in backends:
            in_rows = {i: f for i, f in in_rows.items() if i not in backend.fields}
            in_rows |= backend.handles
        rows = PackedRows(self.capacity, layout.structure, dict(sorted(in_rows.items())))
        return Arrangement(layout, rows, tuple(backends))

    def check_open(self) -> None:
        if self.folder is not None:
            self.folder.check_open()

    def check(self, items: Any) -> None:
        """Raise what storing these columns would."""
        if self.arrangement is None:
            Layout.of(items, self.parts, batched=True).check(items, {})
        else:
            self.layout.check(items, self.rows.columns)

    # Writing

    def encode(self, leaves: Leaves, count: int | None) -> None:
        """Check the leaves, and have the backends take theirs. No stored item changes."""
        layout, rows, backends = self._arranged()
        fitting = layout.align(leaves, count)
        for backend in backends:
            if (wider := backend.encode(leaves, count)) is not None:
                fields = {i: f for i, f in wider.fields.items() if f is not backend.fields[i]}
                fitting = fitting.replacing(fields)
                backends = tuple(wider if other is backend else other for other in backends)
        if fitting is not layout:
            self.use(Arrangement(fitting, rows, backends))

    def convert(self, leaves: Leaves, count: int | None, used: int) -> None:
        """Give encoded leaves the rows' dtypes, widening the first `used` rows if they must."""
        layout, rows, backends = self._arranged()
        wider = {}
        for i in filter(leaves.__contains__, rows.fields):
            field = rows.fields[i]
            if count is None and not field.shape and field.dtype is _HELD_AS.get(type(leaves[i])):
                continue
            array = field.shaped(leaves[i], count)
            if (fitting := field.widened(array, rows.columns[i][:used])) is not field:
                wider[i] = fitting
            leaves[i] = fitting.converted(array)
        if wider:
            self.use(Arrangement(layout.replacing(wider), rows.widened(wider, used), backends))

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        """Finish an add whose rows are written: store what is kept by slot."""
        for backend in self._arranged().backends:
            backend.write(leaves, slots)

    def overwrite(self, leaves: Leaves, slots: Slots, used: int) -> None:
        """Replace some fields of stored items. Where a slot is -1, the value is only checked."""
        before = self.arrangement
        try:
            self.encode(leaves, len(slots))
            self.convert(leaves, len(slots), used)
        except BaseException:
            self.use(before)
            raise
        # Of duplicates the last wins, which not every library's indexing promises.
        distinct, from_end = np.unique(slots[::-1], return_index=True)
        if len(kept := len(slots) - 1 - from_end[distinct >= 0]) < len(slots):
            slots = slots[kept]
            for i, values in leaves.items():
                leaves[i] = [values[k] for k in kept] if type(values) is list else values[kept]
        try:
            self._replace(leaves, slots)
        except BaseException:  # An interrupt must not leave some of the fields changed.
            self._replace(leaves, slots)
            raise

    def _replace(self, leaves: Leaves, slots: Slots) -> None:
        for i in self.rows.fields.keys() & leaves.keys():
            self.rows.columns[i][slots] = leaves[i]
        self.write(leaves, slots)

    def is_crowded(self, items: int) -> bool:
        """Whether to flush and sweep before this many items are encoded."""
        if self.arrangement is None:
            return False
        for backend in self.arrangement.backends:
            if backend.is_crowded(items):
                return True
        return self.folder is not None and self.folder.is_due

    def sweep(self, slots: Slots) -> None:
        """Free all that the items in these slots do not need."""
        for backend in self._backends():
            backend.sweep(slots, self._handles(backend, slots))

    def _handles(self, backend: Backend, slots: Slots) -> Iterator[NDArray[Any]]:
        for i, field in backend.handles.items():
            yield from map(self.rows.columns[i].__getitem__, _chunks(slots, 8 * field.size))

    # Reading

    def decode(self, columns: Any, slots: Slots) -> Any:
        """The items in these slots, from the columns that the compiled gather gave."""
        layout, rows, backends = self._arranged()
        leaves: Leaves = dict.fromkeys(layout.places)
        leaves.update(zip(rows.fields, columns.values() if rows.keyed else columns, strict=True))
        for backend in backends:
            backend.read(leaves, slots)
        return layout.structure.unflatten(iter(leaves.values()))

    def read(self, slots: Slots, places: tuple[int, ...]) -> list[Any]:
        """Copies of these fields of the items in these slots."""
        _, rows, backends = self._arranged()
        if not backends:
            return rows.take(slots, places)
        leaves: Leaves = dict.fromkeys(places)
        if held := tuple(filter(rows.fields.__contains__, places)):
            leaves.update(zip(held, rows.take(slots, held), strict=True))
        for backend in backends:
            backend.read(leaves, slots)
        return [leaves[i] for i in places]

    def take(self, slots: Slots, places: tuple[int, ...] | None = None) -> list[Any]:
        """`read` for a view: `slots` has any shape, and -1 gives zeros, "" or None."""
        layout, _, backends = self._arranged()
        flat, places = slots.ravel(), layout.places if places is None else places
        if backends and len(flat) and flat.min() < 0:
            absent = np.flatnonzero(flat < 0)
            leaves = self.read(np.where(flat < 0, flat.max(), flat), places)
            for i, leaf in zip(places, leaves, strict=True):
                indexable(leaf)[absent] = _BLANKS.get(layout.fields[i].kind, 0)
        else:
            leaves = self.read(flat, places)
        if slots.ndim == 1:
            return leaves
        return [leaf.reshape(slots.shape + leaf.shape[1:]) for leaf in leaves]

    def column(self, i: int) -> NDArray[Any] | None:
        """One field of every slot, as a view of the rows. None if it lives in a backend."""
        in_backend = any(i in backend.fields for backend in self._backends())
        return None if in_backend else self.rows.columns[i]

    def like(self, array: NDArray[Any]) -> Any:
        """An array of the host's, in the form and place in which `read` gives numbers."""
        for backend in self._backends():
            array = backend.like(array)
        return array

    def fetch(self, slots: Slots, field: str | None = None) -> Any:
        """The items in these slots, or as a NumPy array one field of them, such as `obs.image`."""
        self.check_open()
        layout, slots = self.layout, np.ascontiguousarray(slots, np.int64)
        if field is not None:
            return to_numpy(self.read(slots, (layout.place(field),))[0], field)
        return layout.structure.unflatten(iter(self.read(slots, layout.places)))

    # The saved state

    def state(self, slots: Slots, *, in_place: bool) -> dict[str, Any] | None:
        """The items in these slots, as plain data and streams. Change nothing until those end.

        The whole form fits any store. The form `in_place` holds only the rows, whose handles point
        into the folder's files.
        """
        if self.arrangement is None:
            return None
        pools: list[dict[str, Any]] = []
        numbering: dict[int, NDArray[Any]] = {}
        for pool in self.pools:
            if in_place:
                pools.append({"blocks": pool.blocks})
            elif pool.is_shared:
                frames, numbers = pool.saved_frames(self._handles(pool, slots))
                pools.append({"frames": frames})
                numbering |= dict.fromkeys(pool.fields, numbers)
        fields = []
        for i, field in enumerate(self.layout.fields):
            stream: Any
            if in_place or i in numbering:
                held = self.rows.fields[i]
                pieces: Any = map(self.rows.columns[i].__getitem__, _chunks(slots, held.size))
                pieces = map(numbering[i].take, pieces) if i in numbering else pieces
                stream = ArrayStream(held.dtype, (len(slots), *held.shape), pieces)
            elif field.is_numeric:
                stream = ArrayStream(
                    field.dtype, (len(slots), *field.shape), self._pieces(i, slots)
                )
            else:
                stream = ValueStream(field.kind, map(list, self._pieces(i, slots)))
            fields.append({**field.to_data(), "values": stream})
        return {"structure": self.layout.structure.to_data(), "fields": fields, "pools": pools}

    def _pieces(self, i: int, slots: Slots) -> Iterator[Any]:
        for chunk in _chunks(slots, self.layout.fields[i].size):
            yield to_numpy(self.read(chunk, (i,))[0], "a stored field")

    def restore(self, state: dict[str, Any], slots: Slots, *, in_place: bool) -> None:
        """Hold what `state` gave for these slots."""
        layout = Layout.from_data(state)
        handles: dict[int, NDArray[Any]] = {}  # what each saved handle is here
        if in_place:
            self.use(self._arrange(layout))
            for pool, saved in zip(self.pools, state["pools"], strict=True):
                pool.reopen(saved["blocks"])
                handles |= dict.fromkeys(pool.fields, np.arange(pool.limit, dtype=HANDLE))
        else:
            self.adopt(layout)
            shared = [pool for pool in self.pools if pool.is_shared]
            for pool, saved in zip(shared, state["pools"], strict=True):
                handles |= dict.fromkeys(pool.fields, pool.restore_frames(saved["frames"]))
        for i, saved in enumerate(state["fields"]):
            done = 0
            for piece in saved["values"].pieces:
                chunk, done = slots[done : done + len(piece)], done + len(piece)
                require_intact(done <= len(slots))
                if i in handles:
                    require_intact(((piece >= 0) & (piece < len(handles[i]))).all())
                self._restore_piece(
                    i, handles[i][piece] if i in handles else piece, chunk, in_place
                )
            require_intact(done == len(slots))
        self.sweep(slots)

    def _restore_piece(self, i: int, piece: Any, slots: Slots, in_place: bool) -> None:
        layout, rows, backends = self._arranged()
        leaves = {i: piece}
        if not in_place and (field := layout.fields[i]).kind != "frames":
            require_intact(not field.is_numeric or piece.dtype == field.dtype)
            for backend in backends:
                backend.encode(leaves, len(slots))
            self.write(leaves, slots)
        if i in rows.fields:
            held: Field = rows.fields[i]
            require_intact((leaves[i].dtype, leaves[i].shape[1:]) == (held.dtype, held.shape))
            rows.columns[i][slots] = leaves[i]


def _chunks(slots: Slots, item_bytes: int) -> Iterator[Slots]:
    """The slots, in runs whose values take little memory."""
    step = max(1, CHUNK_BYTES // max(item_bytes, 256))
    return (slots[start : start + step] for start in range(0, len(slots), step))
