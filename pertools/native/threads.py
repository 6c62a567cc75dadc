"""Threads that compiled code starts and joins within one call, so that a fork is safe."""

import os
from typing import Any

import numba

from pertools.native.structs import I32, I64, Emitter, Ints, instruction

MAX_THREADS = 4  # A copy soon meets the memory's own limit.


def thread_count() -> int:
    """How many threads may share a call, the caller's own included."""
    count, limit = (
        min(numba.config.NUMBA_NUM_THREADS, MAX_THREADS),
        os.getenv("OMP_NUM_THREADS", ""),
    )
    if os.name != "posix":
        return 1
    return max(1, min(count, int(limit))) if limit.isdecimal() else count


@instruction(int, int, int, int)
def start_thread(emit: Emitter, handle: Any, function: Any, argument: Any) -> Any:
    """Run `function(argument)` in a new thread; all three are addresses. 1 if it started."""
    failure = emit.call("pthread_create", I32, handle, I64(0), function, argument)
    return emit.builder.zext(emit.builder.icmp_signed("==", failure, I32(0)), I64)


@instruction(None, int)
def join_thread(emit: Emitter, handle: Any) -> None:
    emit.call("pthread_join", I32, handle, I64(0))


@instruction(int, Ints, int)
def fetch_and_add(emit: Emitter, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was."""
    pointer = emit.builder.bitcast(emit.pointer(counter, I64(0), 8), I64.as_pointer())
    return emit.builder.atomic_rmw("add", pointer, amount, "monotonic")
