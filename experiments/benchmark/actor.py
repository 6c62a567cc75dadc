"""The two sides of a race of actors: one that adds for a while, and a learner that cycles."""

import time
from collections.abc import Callable
from typing import Any

from experiments.benchmark.work import STANDARD, lognormal
from pertools.serving import Client

TURN_SECONDS, MOST_ROUNDS = 0.5, 5
_PACED_AT_A_TIME = 10  # No sleep is short enough for one.


class Actor:
    """Adds to one library's shared buffer, from the process that this object is in."""

    def __init__(self, library: str, buffer: Any) -> None:
        self.library, self.buffer = library, buffer

    def call(self, size: int) -> Callable[[], object]:
        buffer, items = self.buffer, STANDARD.item() if size == 1 else STANDARD.items(size)
        if self.library == "cpprb":
            return lambda: buffer.add(**items)
        if self.library == "TorchRL":
            from tensordict import TensorDict

            items = TensorDict(items, [size])
        method = buffer.add if size == 1 else buffer.extend
        return lambda: method(items)

    def turn(self, size: int, rate: float | None = None) -> float:
        """Items stored a second, in calls of `size`: at full speed, or `rate` calls a second."""
        call, calls, start = self.call(size), 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
            if rate is not None:
                time.sleep(max(calls / rate - elapsed, 0))
            for _ in range(_PACED_AT_A_TIME):
                call()
            calls += _PACED_AT_A_TIME
        if isinstance(self.buffer, Client):
            self.buffer.flush()
        return calls * size / (time.perf_counter() - start)


def learn_until(is_done: Callable[[], object], cycle: Callable[[Any], object]) -> float:
    """The mean microseconds of a cycle of 256, run back to back. `is_done` is asked every 10 ms."""
    errors, cycles, start = lognormal(1, 256)[0], 0, time.perf_counter()
    while not is_done():
        stop = time.perf_counter() + 0.01
        while time.perf_counter() < stop:
            cycle(errors)
            cycles += 1
    return 1e6 * (time.perf_counter() - start) / max(cycles, 1)
