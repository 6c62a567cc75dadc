"""Threads that compiled code starts and joins within one call, so that a fork is safe."""

import ctypes
import os
import sys
from typing import Any

import numba

from pertools.native.compile import kernel
from pertools.native.memory import scratch_ints
from pertools.native.structs import I32, I64, Emitter, Ints, address_of, instruction

MAX_THREADS = 4  # A copy soon meets the memory's own limit.
_CAN_PLACE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "pthread_attr_setaffinity_np")
_MASK_BYTES = 128  # for 1,024 cores


def thread_count() -> int:
    """How many threads may share a call, the caller's own included."""
    count, limit = (
        min(numba.config.NUMBA_NUM_THREADS, MAX_THREADS),
        os.getenv("OMP_NUM_THREADS", ""),
    )
    if os.name != "posix":
        return 1
    return max(1, min(count, int(limit))) if limit.isdecimal() else count


def _system_call(name: str, arguments: int, *, exists: bool = True) -> Any:
    """A C function of addresses or sizes that returns a C int. If it is missing, it gives -1."""
    return instruction(int, *[int] * arguments)(
        lambda emit, *values: (
            emit.builder.sext(emit.call(name, I32, *values), I64) if exists else I64(-1)
        )
    )


_create = _system_call("pthread_create", 4)
_new_attributes = _system_call("pthread_attr_init", 1)
_free_attributes = _system_call("pthread_attr_destroy", 1)
_current_core = _system_call("sched_getcpu", 0, exists=_CAN_PLACE)
_read_cores = _system_call("sched_getaffinity", 3, exists=_CAN_PLACE)
_set_cores = _system_call("pthread_attr_setaffinity_np", 3, exists=_CAN_PLACE)
join_thread = _system_call("pthread_join", 2)


@kernel
def start_thread(handle: int, function: int, argument: int) -> bool:
    """Run `function(argument)` in a new thread; all three are addresses. False if none started."""
    attributes, cores, own = address_of(scratch_ints()), scratch_ints(), _current_core()
    _new_attributes(attributes)
    # Left to itself, Linux may queue the thread on this core, behind the work that it should share.
    if 0 <= own < 8 * _MASK_BYTES and _read_cores(0, _MASK_BYTES, address_of(cores)) == 0:
        cores[own >> 6] &= ~(1 << (own & 63))
        _set_cores(attributes, _MASK_BYTES, address_of(cores))
    failure = _create(handle, attributes, function, argument)
    _free_attributes(attributes)
    return failure == 0


@instruction(int, Ints, int)
def fetch_and_add(emit: Emitter, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was."""
    pointer = emit.builder.bitcast(emit.pointer(counter, I64(0), 8), I64.as_pointer())
    return emit.builder.atomic_rmw("add", pointer, amount, "monotonic")
