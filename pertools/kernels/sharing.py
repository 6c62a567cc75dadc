"""Shares the places of a large batch among threads, which take turns until none is left.

A thread that starts late, or cannot start, leaves its turns to the others.
"""

from ctypes import Structure, c_int64

from pertools.native.compile import Hook, kernel
from pertools.native.structs import HookTable, address_of, int_fields
from pertools.native.threads import (
    MAX_THREADS,
    fetch_and_add,
    join_thread,
    start_thread,
    thread_count,
)

SHARED_DRAWS = 2**14  # Sharing the work on fewer ids gains less than it costs to start a thread.
BACK_OFF = 64  # the most batches done alone after one for which no other core was free


class Sharing(Structure):
    threads: int
    _fields_ = (
        *int_fields("threads back_off started"),  # `threads` is 0 until a large batch comes
        ("last_back_off", c_int64),
        ("handles", c_int64 * MAX_THREADS),
        ("next_place", c_int64 * 1),
    )

    def prepare(self, table: HookTable, *hooks: Hook) -> None:
        """Let threads share from now on, by these hooks, if there is more than one core."""
        if not self.threads:
            threads = thread_count()
            if threads > 1:
                table.enable(*hooks)
            self.threads = threads


@kernel
def is_worth_sharing(sharing: Sharing, is_large: bool) -> bool:
    if not is_large or sharing.threads < 2:
        return False
    sharing.back_off -= 1
    return sharing.back_off < 0


@kernel
def start_helpers(sharing: Sharing, routine: int, argument: int, wanted: int) -> None:
    """Have up to `wanted` other threads run `routine(argument)`. The caller runs it too."""
    sharing.next_place[0], sharing.started = 0, 0
    for _ in range(min(sharing.threads - 1, wanted)):
        handle = address_of(sharing.handles) + 8 * sharing.started
        sharing.started += start_thread(handle, routine, argument)


@kernel
def take_turn(sharing: Sharing, places: int) -> int:
    """The first of so many places, which no other thread gets. It may be past the end."""
    return fetch_and_add(sharing.next_place, places)


@kernel
def join_helpers(sharing: Sharing, own_places: int, places: int) -> None:
    # If one side did all the work the cores are busy, and waiting for a thread costs a time slice.
    # The wait doubles while that goes on, so that one late thread costs little.
    were_busy = own_places == 0 or own_places == places
    sharing.last_back_off = min(max(2 * sharing.last_back_off, 1), BACK_OFF) if were_busy else 0
    sharing.back_off = sharing.last_back_off
    for thread in range(sharing.started):
        join_thread(sharing.handles[thread], 0)
