"""The writers in front of a buffer, as the buffer knows them."""

from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol


class Pending(Protocol):
    """All that a writer holds. It does not refer to the buffer, which can so be freed at once."""

    def writer(self, buffer: Any) -> Any:
        """The writer that has this state, built again if the user has dropped it."""

    def discard(self) -> None: ...
    def to_data(self) -> dict[str, Any]: ...


class Writers(MutableMapping[str, Any]):
    """A buffer's writers, by name. Deleting one drops the steps that it holds."""

    def __init__(self, buffer: Any, pending: dict[str, Pending]) -> None:
        self._buffer, self.pending = buffer, pending

    def __getitem__(self, name: str) -> Any:
        return self.pending[name].writer(self._buffer)

    def __setitem__(self, name: str, writer: Any) -> None:
        raise TypeError("a writer enters by being built on the buffer, with its name=")

    def __delitem__(self, name: str) -> None:
        del self.pending[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.pending)

    def __len__(self) -> int:
        return len(self.pending)

    def __repr__(self) -> str:
        return repr(dict(self))
