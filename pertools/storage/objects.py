"""Text and Python objects, in memory or on disk. A batch has them in an array of dtype object."""

import copy
import json
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.bridge import take_objects
from pertools.storage.backend import Backend, Leaves, Slots
from pertools.storage.copying import Copier, copier_for, copier_for_all
from pertools.storage.fields import Field, is_numbers
from pertools.storage.folder import Folder
from pertools.storage.streams import from_bytes, to_bytes


class _ObjectBackend(Backend):
    def __init__(self, fields: dict[int, Field], handles: dict[int, Field]) -> None:
        super().__init__(fields, handles)
        self._only_none = {i for i, field in fields.items() if field.began_as_none}

    def _checked(self, i: int, value: Any, count: int | None) -> list[Any]:
        values = self.fields[i].objects(value, count)
        if i in self._only_none and (given := [v for v in values if v is not None]):
            name = self.fields[i].name
            if is_numbers(given[0]):
                warnings.warn(
                    f"field {name!r} was None when the buffer took its layout, so its numbers are "
                    "kept as Python objects: slowly, and a checkpoint needs allow_pickle. Give "
                    "the buffer an example= item and use zeros for None, or choose "
                    f"storage=Objects({name!r})",
                    stacklevel=6,
                )
            self._only_none.discard(i)
        return values


class MemoryObjects(_ObjectBackend):
    """One value for each slot, so a new item frees the one it replaces and no sweep is needed."""

    def __init__(self, fields: dict[int, Field], capacity: int) -> None:
        super().__init__(fields, {})
        self._capacity = capacity
        # Lists, since the cycle collector does not look into arrays.
        self._columns: dict[int, list[Any]] = {i: [None] * capacity for i in fields}
        # For each field that is copied, the copiers that its values have needed.
        self._copiers: dict[int, set[Copier]] = {
            i: set() for i, field in fields.items() if field.kind != "text" and field.copy
        }

    def encode(self, leaves: Leaves, count: int | None) -> None:
        for i in self.own(leaves):
            values = self._checked(i, leaves[i], count)
            leaves[i] = self._copied_in(i, values) if i in self._copiers else values

    def _copied_in(self, i: int, values: list[Any]) -> list[Any]:
        try:
            copiers = set(map(copier_for, values))
            copier = copier_for_all(copiers)
            copies = values if copier is None else list(map(copier, values))
        except (TypeError, RuntimeError, copy.Error) as error:
            raise TypeError(
                f"field {self.fields[i].name!r} cannot be copied ({error}); to keep references "
                "instead, use storage=Objects(..., copy=False)"
            ) from error
        self._copiers[i] |= copiers
        return copies

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        for i in self.own(leaves):
            column = self._columns[i]
            values = leaves[i]
            for slot, value in zip(slots, values[len(values) - len(slots) :], strict=True):
                column[slot] = value

    def read(self, leaves: Leaves, slots: Slots) -> None:
        for i in self.own(leaves):
            values = take_objects.run(self._columns[i], slots)
            if i in self._copiers and (copier := copier_for_all(self._copiers[i])):
                values = map(copier, values)
            leaves[i] = np.fromiter(values, object, len(slots))

    def sweep(self, slots: Slots, handles: Iterable[NDArray[Any]]) -> None:
        for i, column in self._columns.items() if len(slots) < self._capacity else ():
            kept = [None] * self._capacity
            for slot in slots.tolist():
                kept[slot] = column[slot]
            self._columns[i] = kept


class DiskObjects(_ObjectBackend):
    """Bytes in an SQLite table. Only a sweep deletes, since the last flush may need a value."""

    def __init__(self, fields: dict[int, Field], folder: Folder) -> None:
        handles = {i: Field(field.name, np.dtype(np.int64), ()) for i, field in fields.items()}
        super().__init__(fields, handles)
        self._query = folder.query
        self._room = 1024  # inserts until the next sweep
        self._query("CREATE TABLE IF NOT EXISTS objects (handle INTEGER PRIMARY KEY, value BLOB)")

    def encode(self, leaves: Leaves, count: int | None) -> None:
        for i in self.own(leaves):
            kind = self.fields[i].kind
            blobs = [to_bytes(value, kind) for value in self._checked(i, leaves[i], count)]
            self._room -= len(blobs)
            handles = [self._query("INSERT INTO objects (value) VALUES (?)", b)[1] for b in blobs]
            leaves[i] = handles[0] if count is None else np.array(handles, np.int64)

    def read(self, leaves: Leaves, slots: Slots) -> None:
        statement = "SELECT value FROM objects WHERE handle = ?"
        for i in self.own(leaves):
            blobs = [self._query(statement, handle)[0][0][0] for handle in leaves[i].tolist()]
            values = [from_bytes(blob, self.fields[i].kind) for blob in blobs]
            leaves[i] = np.fromiter(values, object, len(values))

    def is_crowded(self, items: int) -> bool:
        return self._room <= 0

    def sweep(self, slots: Slots, handles: Iterable[NDArray[Any]]) -> None:
        kept = np.concatenate([np.zeros(0, np.int64), *handles])
        held = np.array(self._query("SELECT handle FROM objects")[0], np.int64).reshape(-1)
        dead = held[~np.isin(held, kept)].tolist()
        if len(held) - len(dead) != len(kept):
            raise ValueError("the buffer's folder is damaged: objects are missing from it")
        statement = "DELETE FROM objects WHERE handle IN (SELECT value FROM json_each(?))"
        self._query(statement, json.dumps(dead))
        self._room = max(1024, len(kept) // 16)
