"""A store as plain data and streams, and back.

The whole form holds every stored item and fits a store in memory or on disk alike. The form
`in_place` holds only the rows, whose handles point into the folder's files.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.codecs import cell_shape
from pertools.storage.fields import Field
from pertools.storage.folder import Folder
from pertools.storage.layout import Leaf
from pertools.storage.pool import HANDLE, Pool
from pertools.storage.store import Slots, Store
from pertools.storage.streams import ArrayStream, ValueStream
from pertools.storage.structure import Structure

_CHUNK_BYTES = 2**22


def store_to_data(store: Store, slots: Slots, *, in_place: bool) -> dict[str, Any]:
    """The streams read the store lazily, so it must not change until they are used up."""
    fields, numbering = [], {}
    pools: list[dict[str, Any]] = []
    for pool in store.pools:
        leaf = _first_leaf(store, pool)
        if in_place:
            pools.append({"blocks": pool.blocks})
        elif leaf.kind == "frames":
            used = pool.marked(store.handles(pool, slots))
            numbering[pool] = np.cumsum(used, dtype=HANDLE) - HANDLE.type(1)
            kept = np.flatnonzero(used).astype(HANDLE)
            shape = (len(kept), *cell_shape(leaf))
            pools.append({"frames": ArrayStream(leaf.field.dtype, shape, _cells(pool, kept, leaf))})
    for i, leaf in enumerate(store.leaves_now()):
        codec, field, pieces = store.codecs.get(i), store.rows.fields[i], store.column(i, slots)
        values: Any
        if in_place or codec is None:
            values = ArrayStream(field.dtype, (len(slots), *field.shape), pieces)
        elif leaf.kind == "frames":
            renumbered = map(numbering[codec.keeper].take, pieces)
            values = ArrayStream(HANDLE, (len(slots), *field.shape), renumbered)
        elif leaf.is_numeric:
            shape = (len(slots), *leaf.field.shape)
            values = ArrayStream(leaf.field.dtype, shape, map(codec.decode, pieces))
        else:
            values = ValueStream(leaf.kind, map(list, map(codec.decode, pieces)))
        fields.append({**_leaf_to_data(leaf), "values": values})
    return {"structure": store.structure.to_data(), "fields": fields, "pools": pools}


def store_from_data(
    data: dict[str, Any], capacity: int, slots: Slots, folder: Folder | None, *, in_place: bool
) -> Store:
    structure = Structure.from_data(data["structure"])
    leaves = tuple(map(_leaf_from_data, data["fields"]))
    _require(structure.names() == [leaf.field.name for leaf in leaves])
    store, handles = Store(capacity, structure, leaves, folder), {}
    if in_place:
        for pool, saved in zip(store.pools, data["pools"], strict=True):
            pool.reopen(saved["blocks"])
    else:
        shared = [p for p in store.reserve().pools if _first_leaf(store, p).kind == "frames"]
        for pool, saved in zip(shared, data["pools"], strict=True):
            leaf, frames = _first_leaf(store, pool), saved["frames"]
            _require((frames.dtype, frames.shape[1:]) == (leaf.field.dtype, cell_shape(leaf)))
            put = [pool.put(piece, (len(piece),)) for piece in frames.pieces]
            handles[pool] = np.concatenate([np.zeros(0, HANDLE), *put])
    for i, (leaf, saved) in enumerate(zip(leaves, data["fields"], strict=True)):
        codec, field, done = store.codecs.get(i), store.rows.fields[i], 0
        for piece in saved["values"].pieces:
            if codec is not None and in_place:
                _require(not leaf.is_numeric or _within(piece, codec.keeper.limit))
            elif leaf.kind == "frames":
                _require(_within(piece, len(handles[store.codecs[i].keeper])))
                piece = handles[store.codecs[i].keeper][piece]
            elif codec is not None:
                piece = codec.encode(piece, len(piece))
            _require((piece.dtype, piece.shape[1:]) == (field.dtype, field.shape))
            store.rows.columns[i][slots[done : done + len(piece)]] = piece
            done += len(piece)
        _require(done == len(slots))
    store.sweep(slots)
    return store


def _first_leaf(store: Store, pool: Pool) -> Leaf:
    return next(store.leaves[i] for i, codec in store.codecs.items() if codec.keeper is pool)


def _cells(pool: Pool, handles: NDArray[Any], leaf: Leaf) -> Iterator[NDArray[Any]]:
    step = max(1, _CHUNK_BYTES // pool.size)
    for start in range(0, len(handles), step):
        some = handles[start : start + step]
        yield pool.take(some, np.empty((len(some), *cell_shape(leaf)), leaf.field.dtype))


def _within(handles: NDArray[Any], limit: int) -> bool:
    return bool(((handles >= 0) & (handles < limit)).all())


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("the saved buffer is damaged: its items and their description disagree")


def _leaf_to_data(leaf: Leaf) -> dict[str, Any]:
    field = leaf.field
    return {
        "name": field.name,
        "kind": leaf.kind,
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "may_widen": field.may_widen,
        "labels": list(field.labels),
        "axes": list(leaf.axes),
        "copy": leaf.copy,
        "finite": leaf.finite,
    }


def _leaf_from_data(data: dict[str, Any]) -> Leaf:
    dtype, shape, labels = np.dtype(data["dtype"]), tuple(data["shape"]), data.get("labels", ())
    field = Field(data["name"], dtype, shape, data["may_widen"], tuple(labels))
    leaf = Leaf(field, data["kind"], tuple(data["axes"]), data["copy"], data["finite"])
    _require(field.dtype.kind in "fiubc" if leaf.is_numeric else leaf.kind in ("text", "object"))
    return leaf
