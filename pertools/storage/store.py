"""The items of one buffer: their layout, the packed rows, and the backends behind those."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.backend import Backend, Leaves, Slots
from pertools.storage.device import Tensors, indexable, on_device, torch_device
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


class Store:
    """Items by slot. It has no layout until an example or the first item gives it one.

    An add is `encode`, the sampler's compiled call on `rows` (after `convert` if that call cannot
    take the leaves as they are), and `write`. A sample is the compiled call, and `fetch`. Where
    `plain` is set, the compiled calls are all there is to either.
    """

    def __init__(self, capacity: int, parts: tuple[Any, ...], folder: Folder | None) -> None:
        self.capacity = capacity
        self.parts = parts
        self.folder: Folder | None = None
        self.device = next((torch_device(p) for p in parts if isinstance(p, Device)), None)
        self.use(None, None, ())
        self.folder = folder

    # The layout

    def use(self, layout: Any, rows: Any, backends: tuple[Backend, ...]) -> None:
        """Switch in one step, so that neither an interrupt nor a refused item leaves a mixture."""
        plain = None if rows is None or backends or layout.finite or self.folder else rows
        self.layout, self.rows, self.backends, self.plain = layout, rows, backends, plain
        if layout is None and self.folder is not None:  # Only a refusal takes the layout back.
            self.folder.refused_first_item = True

    @property
    def pools(self) -> list[Pool]:
        return [backend for backend in self.backends if isinstance(backend, Pool)]

    def known_layout(self) -> Layout:
        self.check_open()
        if self.layout is None:
            raise ValueError("the buffer is empty and has no layout yet: add an item first")
        return self.layout

    def adopt(self, layout: Layout) -> None:
        """Take a first layout and set its room aside, or say how much room it would take."""
        if self.folder is not None:
            self.folder.erase(keep_index=True)  # A refused first item may have left files.
        rows, backends = self._arrange(layout)
        capacity = self.capacity
        cells = {pool: capacity + pool.slack(capacity) for pool in backends if type(pool) is Pool}
        size = sum(n * pool.size for pool, n in cells.items())
        what = f"a buffer of {capacity:,} items"
        if self.folder is None:
            fix = "lower the capacity, or add Disk(folder) to the storage"
            fits_in_memory(what, size + capacity * rows.stride, fix)
        else:  # A flush holds the old index and the new one.
            self.folder.check_room(what, size + 2 * capacity * (rows.stride + _INDEX_BYTES))
        for pool, count in cells.items():
            pool.grow(count)
        self.use(layout, rows, backends)

    def _arrange(self, layout: Layout) -> tuple[PackedRows, tuple[Backend, ...]]:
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
        return rows, tuple(backends)

    def check_open(self) -> None:
        if self.folder is not None:
            self.folder.check_open()

    def check(self, items: Any) -> None:
        """Raise what storing these columns would."""
        layout = self.layout or Layout.of(items, self.parts, batched=True)
        layout.check(items, {} if self.rows is None else self.rows.columns)

    # Writing

    def encode(self, leaves: Leaves, count: int | None) -> None:
        """Check the leaves, and have the backends take theirs. No stored item changes."""
        if (labelled := self.layout.align(leaves, count)) is not self.layout:
            self.use(labelled, self.rows, self.backends)
        for backend in self.backends:
            if (wider := backend.encode(leaves, count)) is not None:
                fields = {i: f for i, f in wider.fields.items() if f is not backend.fields[i]}
                backends = tuple(wider if other is backend else other for other in self.backends)
                self.use(self.layout.replacing(fields), self.rows, backends)

    def convert(self, leaves: Leaves, count: int | None, used: int) -> None:
        """Give encoded leaves the rows' dtypes, widening the first `used` rows if they must."""
        rows = self.rows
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
            self.use(self.layout.replacing(wider), rows.widened(wider, used), self.backends)

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        """Finish an add whose rows are written: store what is kept by slot."""
        for backend in self.backends:
            backend.write(leaves, slots)

    def stage(self, leaves: Leaves, slots: Slots, used: int) -> Slots:
        """Check and encode new values of stored items. Returns the slots to `replace` them in.

        Where a slot is -1, the value is only checked.
        """
        before = self.layout, self.rows, self.backends
        try:
            self.encode(leaves, len(slots))
            self.convert(leaves, len(slots), used)
        except BaseException:
            self.use(*before)
            raise
        # Of duplicates the last wins, which not every library's indexing promises.
        distinct, from_end = np.unique(slots[::-1], return_index=True)
        if len(kept := len(slots) - 1 - from_end[distinct >= 0]) < len(slots):
            slots = slots[kept]
            for i, values in leaves.items():
                leaves[i] = [values[k] for k in kept] if type(values) is list else values[kept]
        return slots

    def replace(self, leaves: Leaves, slots: Slots) -> None:
        for i in self.rows.fields.keys() & leaves.keys():
            self.rows.columns[i][slots] = leaves[i]
        self.write(leaves, slots)

    def is_crowded(self, items: int) -> bool:
        """Whether to flush and sweep before this many items are encoded."""
        folder = self.folder
        if folder and (folder.is_due or (folder.has_backup and self.layout is not None)):
            return True
        return any(backend.is_crowded(items) for backend in self.backends)

    def sweep(self, slots: Slots) -> None:
        """Free all that the items in these slots do not need. On disk, a flush comes first."""
        if self.folder is not None and self.layout is not None:
            self.folder.accept()
        for backend in self.backends:
            backend.sweep(slots, self._handles(backend, slots))

    def _handles(self, backend: Backend, slots: Slots) -> Iterator[NDArray[Any]]:
        for i, field in backend.handles.items():
            yield from map(self.rows.columns[i].__getitem__, _chunks(slots, 8 * field.size))

    # Reading

    def read(self, slots: Slots, indices: tuple[int, ...], gathered: Any = None) -> list[Any]:
        """Copies of these fields of the items in these slots.

        `gathered` is what the sampler's compiled call gave for the rows, if it has read them.
        """
        held = tuple(filter(self.rows.fields.__contains__, indices)) if self.backends else indices
        columns = self.rows.take(slots, held) if gathered is None else gathered
        values = columns.values() if type(columns) is dict else columns
        leaves = dict.fromkeys(indices) | dict(zip(held, values, strict=True))
        for backend in self.backends:
            backend.read(leaves, slots)
        return [leaves[i] for i in indices]

    def take(self, slots: Slots, indices: tuple[int, ...] | None = None) -> list[Any]:
        """`read` for a view: `slots` has any shape, and -1 gives zeros, "" or None."""
        flat = slots.ravel()
        indices = self.layout.indices if indices is None else indices
        if not self.backends:
            leaves = self.rows.take(flat, indices)
        elif len(flat) and flat.min() < 0:
            absent = np.flatnonzero(flat < 0)
            leaves = self.read(np.where(flat < 0, max(flat.max(), 0), flat), indices)
            for i, leaf in zip(indices, leaves, strict=True):
                indexable(leaf)[absent] = _BLANKS.get(self.layout.fields[i].kind, 0)
        else:
            leaves = self.read(flat, indices)
        if slots.ndim == 1:
            return leaves
        return [leaf.reshape(slots.shape + leaf.shape[1:]) for leaf in leaves]

    def like(self, array: NDArray[Any]) -> Any:
        """A NumPy array as `read` would give it: under `Device`, a tensor on that device."""
        return array if self.device is None else on_device(array, self.device)

    def fetch(self, slots: Slots, field: str | None = None, gathered: Any = None) -> Any:
        """The items in these slots, or as a NumPy array one field of them, such as `obs.image`."""
        layout = self.known_layout()
        slots = np.ascontiguousarray(slots, np.int64)
        if field is not None and not self.backends:  # A recorder asks at each draw.
            return self.rows.columns[layout.index(field)][slots]
        if field is not None:
            return to_numpy(self.read(slots, (layout.index(field),))[0], field)
        return layout.structure.unflatten(iter(self.read(slots, layout.indices, gathered)))

    # The saved state

    def state(self, slots: Slots, *, in_place: bool) -> dict[str, Any] | None:
        """The items in these slots, as plain data and streams. Change nothing until those end.

        The whole form fits any store. The form `in_place` holds only the rows, whose handles point
        into the folder's files.
        """
        if self.layout is None:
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
                shape = (len(slots), *field.shape)
                stream = ArrayStream(field.dtype, shape, self._pieces(i, slots))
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
            self.use(layout, *self._arrange(layout))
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
                chunk = slots[done : done + len(piece)]
                done += len(piece)
                require_intact(done <= len(slots))
                if i in handles:
                    require_intact(((piece >= 0) & (piece < len(handles[i]))).all())
                    piece = handles[i][piece]
                elif not in_place:
                    field = layout.fields[i]
                    leaves = {i: piece}
                    require_intact(not field.is_numeric or piece.dtype == field.dtype)
                    for backend in self.backends:
                        backend.encode(leaves, len(chunk))
                    self.write(leaves, chunk)
                    piece = leaves[i]
                if (held := self.rows.fields.get(i)) is not None:
                    require_intact((piece.dtype, piece.shape[1:]) == (held.dtype, held.shape))
                    self.rows.columns[i][chunk] = piece
            require_intact(done == len(slots))
        self.sweep(slots)


def _chunks(slots: Slots, item_bytes: int) -> Iterator[Slots]:
    """The slots, in runs whose values take little memory."""
    step = max(1, CHUNK_BYTES // max(item_bytes, 256))
    return (slots[start : start + step] for start in range(0, len(slots), step))
