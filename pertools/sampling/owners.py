"""Who else has a say in a sampler's calls: a buffer's storage, and a parent process."""

import warnings
from typing import Protocol

from pertools.kernels.state import Counters
from pertools.sampling.arguments import stream_position
from pertools.schemes import Scheme
from pertools.support import processes


class StorageGuard(Protocol):
    """What a buffer's storage has to say about calls of its sampler."""

    @property
    def can_close(self) -> bool: ...
    def check_open(self) -> None: ...
    def check_scheme(self, scheme: Scheme) -> None: ...


class Owners:
    """While `need_checks` is false, the checks of changes and draws may be left out."""

    def __init__(self) -> None:
        self.storage: StorageGuard | None = None
        self.need_checks = self._is_silent_copy = self.shares_stream = False
        processes.call_in_child(self)
        if processes.is_being_spawned():
            self.after_fork()

    def serve(self, storage: StorageGuard) -> None:
        self.storage = storage
        self.need_checks |= storage.can_close

    def after_fork(self) -> None:
        self.need_checks = self._is_silent_copy = self.shares_stream = True

    def check_no_storage(self) -> None:
        if self.storage is not None:
            raise ValueError(
                "this sampler belongs to a buffer, where a slot needs an item: call the buffer's "
                "own add or extend"
            )

    def check_open(self) -> None:
        if self.storage is not None and self.storage.can_close:
            self.storage.check_open()

    def check_change(self) -> None:
        self.check_open()
        if self._is_silent_copy and not processes.is_being_spawned():
            self._is_silent_copy = False
            warnings.warn(
                "this process has a private copy of its parent's buffer, so the parent will not "
                "see the change; to share one buffer, use pertools.serve(buffer)",
                RuntimeWarning,
                stacklevel=4,
            )

    def prepare_draw(self, counters: Counters) -> None:
        self.check_open()
        self.leave_shared_stream(counters)

    def leave_shared_stream(self, counters: Counters) -> None:
        """Workers of a DataLoader start as equal copies, and would draw equal batches."""
        if self.shares_stream and (seed := processes.data_loader_seed()) is not None:
            counters.random = stream_position([counters.random % 2**64, seed])
        self.shares_stream = False
