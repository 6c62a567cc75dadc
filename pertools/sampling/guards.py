"""What a sampler heeds before a call: its buffer's storage, and being a child process's copy."""

import warnings
from typing import Protocol

from pertools.sampling.arguments import stream_position
from pertools.schemes import Scheme
from pertools.support import processes


class StorageGuard(Protocol):
    """What a buffer's storage has to say about calls of its sampler."""

    @property
    def is_on_disk(self) -> bool: ...

    def before_change(self) -> None:
        """Called only if it `is_on_disk`, also before a draw. It raises if the folder is closed."""

    def check_scheme(self, scheme: Scheme) -> None: ...


def position_in_child(position: int, is_seeded: bool) -> int:
    """Where a child process's copy of a random stream goes on, so that siblings draw apart.

    A stream with a seed goes on as the parent's would, except in a worker of a `DataLoader`.
    """
    if not is_seeded:
        return stream_position(None)
    seed = processes.data_loader_seed()
    return position if seed is None else stream_position([position % 2**64, seed])


def warn_of_private_copy() -> None:
    warnings.warn(
        "this process has a private copy of its parent's buffer, so the parent will not see the "
        "change; to share one buffer, use pertools.serve(buffer)",
        RuntimeWarning,
        stacklevel=5,
    )
