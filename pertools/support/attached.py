"""A buffer's writers, kept so that they do not keep the buffer alive."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any


class Attached(MutableMapping[str, Any]):
    """The writers of one buffer, by name.

    A writer refers to its buffer, so a buffer that referred back would be freed only by the cycle
    collector. The buffer therefore keeps each writer's class and `__dict__`, which lacks the
    `buffer` slot. Once the user has dropped a writer, a look-up builds another around that state.

    Args:
        buffer: The owner. It makes one of these mappings for each use, and keeps none.
        entries: The dict that the owner does keep.
    """

    def __init__(self, buffer: Any, entries: dict[str, Any]) -> None:
        self._buffer, self._entries = buffer, entries

    def __getitem__(self, name: str) -> Any:
        kind, state, reference = self._entries[name]
        writer = reference()
        if writer is None:
            writer = object.__new__(kind)
            writer.__dict__, writer.buffer = state, self._buffer
            self[name] = writer
        return writer

    def __setitem__(self, name: str, writer: Any) -> None:
        self._entries[name] = type(writer), vars(writer), weakref.ref(writer)

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))
