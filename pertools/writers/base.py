"""What a buffer knows of the writers in front of it: enough to save and restore them."""

from itertools import count
from typing import Any, Self

import numpy as np

from pertools.buffer import ReplayBuffer


class Writer:
    """Holds steps that are not yet items. Checkpoints and copies of its buffer carry it along.

    A subclass sets itself up empty, calls `super().__init__` last, works under `buffer.lock`,
    and replaces `settings`, `pending`, `resume` and `discard`.

    Args:
        buffer: Where the items go.
        name: Its name in `buffer.writers`: by default the class's, then that with `-2`, `-3` and so
            on. Built on a loaded buffer, it takes over the steps that were saved under its name.
    """

    __slots__ = ("__dict__", "__weakref__", "buffer")  # `Attached` says why.

    _restored: Any = None  # what a checkpoint gave this writer, until another takes it over

    def __init__(self, buffer: ReplayBuffer, name: str | None = None) -> None:
        if not hasattr(buffer, "writers"):
            raise TypeError(f"{type(self).__name__} writes to a ReplayBuffer, not {buffer!r:.60}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be text, not {name!r}")
        self.buffer = buffer
        with buffer.lock:
            self.name = self._free_name() if name is None else name
            saved = buffer.writers.get(self.name)
            if saved is not None:
                self._take_over(saved)
            buffer.writers[self.name] = self

    def settings(self) -> dict[str, Any]:
        """The keywords that build this writer again, apart from the buffer and the name."""
        return {}

    def pending(self) -> Any:
        """A copy of what it holds: arrays and plain values in dicts, lists and tuples."""
        return None

    def resume(self, pending: Any) -> None:
        """Hold saved steps in place of its own.

        Args:
            pending: What `pending` returned. Leave it unchanged: copy its arrays.
        """

    def discard(self) -> None:
        """Forget the pending steps. `buffer.clear()` calls this."""

    def state(self) -> dict[str, Any]:
        """This writer's part of a checkpoint."""
        with self.buffer.lock:
            return {"name": self.name, "settings": self.settings(), "pending": self.pending()}

    @classmethod
    def from_state(cls, buffer: ReplayBuffer, state: dict[str, Any]) -> Self:
        """Build a saved writer again.

        Args:
            buffer: The loaded buffer.
            state: What `state` returned.
        """
        writer = cls(buffer, name=state["name"], **state["settings"])
        writer.resume(state["pending"])
        writer._restored = (writer.pending(),)
        return writer

    def __reduce__(self) -> tuple[Any, ...]:
        if hasattr(self.buffer, "write_steps"):  # A client's copy has no writers.
            raise TypeError("pass the client to the other process, and build its writer there")
        if self.buffer.writers.get(self.name) is not self:
            raise ValueError(f"this writer is no longer buffer.writers[{self.name!r}]")
        return _writer_of, (self.buffer, self.name)

    def _is_waiting(self) -> bool:
        """Whether it came from a checkpoint and has not been used since."""
        return self._restored is not None and _same(self._restored[0], self.pending())

    def _free_name(self) -> str:
        base, writers = type(self).__name__, self.buffer.writers
        names = (base if number == 1 else f"{base}-{number}" for number in count(1))
        return next(name for name in names if name not in writers or writers[name]._is_waiting())

    def _take_over(self, saved: "Writer") -> None:
        if not saved._is_waiting():
            raise ValueError(f"the buffer already has a writer named {self.name!r}: pick another")
        if type(saved) is not type(self) or not _same(saved.settings(), self.settings()):
            raise ValueError(
                f"the buffer was saved with a {type(saved).__name__} of {saved.settings()}, not "
                f"{self.settings()}; use those settings, or drop its pending steps with "
                f"`del buffer.writers[{self.name!r}]`"
            )
        self.resume(saved.pending())
        saved.discard()


def _writer_of(buffer: ReplayBuffer, name: str) -> Writer:
    writer = buffer.writers[name]
    writer._restored = None  # The copy has an owner, so no new writer may take it over.
    return writer


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        if first.dtype.hasobject:
            return _same(first.tolist(), second.tolist())
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, str | int | float | np.generic):
        return bool(first == second or (first != first and second != second))
    return type(first) is type(second)  # A copied object need not equal its original.
