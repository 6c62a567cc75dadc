"""Text and objects that rows refer to by handle. Like a pool, a heap is freed by sweeps."""

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.folder import Folder

_DELETED_AT_ONCE = 4096


def pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle  # It also takes lambdas and local classes.
    try:
        return cloudpickle.dumps(value, 5)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"{value!r:.80} cannot be written to a file: {error}") from error


def to_bytes(value: Any, kind: str) -> bytes:
    return value.encode("utf-8", "surrogatepass") if kind == "text" else pickled(value)


def from_bytes(data: bytes, kind: str) -> Any:
    return data.decode("utf-8", "surrogatepass") if kind == "text" else pickle.loads(data)


def _joined(live: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(0, np.int64), *live])


class MemoryHeap:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._next, self._limit = 0, 1

    def crowded(self, items: int) -> bool:
        return len(self._values) >= self._limit

    def put(self, values: list[Any]) -> list[int]:
        handles = range(self._next, self._next + len(values))
        self._next = handles.stop
        self._values.update(zip(handles, values, strict=True))
        return list(handles)

    def take(self, handles: list[int]) -> list[Any]:
        return [self._values[handle] for handle in handles]

    def sweep(self, live: Iterable[NDArray[Any]]) -> None:
        handles = _joined(live).tolist()
        self._values = dict(zip(handles, self.take(handles), strict=True))
        self._limit = len(handles) + max(1, len(handles) // 8)


class DiskHeap:
    """Bytes in an SQLite table."""

    def __init__(self, folder: Folder) -> None:
        self._query, self._room = folder.query, 1024
        self._query("CREATE TABLE IF NOT EXISTS objects (handle INTEGER PRIMARY KEY, value BLOB)")

    def crowded(self, items: int) -> bool:
        return self._room <= 0

    def put(self, values: list[bytes]) -> list[int]:
        self._room -= len(values)
        return [self._query("INSERT INTO objects (value) VALUES (?)", v)[1] for v in values]

    def take(self, handles: list[int]) -> list[bytes]:
        statement = "SELECT value FROM objects WHERE handle = ?"
        return [self._query(statement, handle)[0][0][0] for handle in handles]

    def sweep(self, live: Iterable[NDArray[Any]]) -> None:
        kept = _joined(live)
        held = np.array(self._query("SELECT handle FROM objects")[0], np.int64).reshape(-1)
        dead = held[~np.isin(held, kept)].tolist()
        if len(held) - len(dead) != len(kept):
            raise ValueError("the buffer's folder is damaged: objects are missing from it")
        for start in range(0, len(dead), _DELETED_AT_ONCE):
            handles = ",".join(map(str, dead[start : start + _DELETED_AT_ONCE]))
            self._query(f"DELETE FROM objects WHERE handle IN ({handles})")
        self._room = max(1024, len(kept) // 16)
