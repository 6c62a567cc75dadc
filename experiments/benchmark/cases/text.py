"""The longest `add` of an item with a text field, in a small and a large buffer that are full.

A round is 150,000 adds, each timed in its thread's own CPU time, so that waiting for a core does
not count. The same items with a number in place of the text show what the machine itself adds.
"""

import time
from collections.abc import Iterator
from typing import Any

import pertools as pt
from experiments.benchmark.table import Medians, Rows, Target, row

ADDS = 150_000


def longest_add(buffer: pt.ReplayBuffer, notes: list[Any]) -> float:
    longest = 0
    for note in notes:
        start = time.thread_time_ns()
        buffer.add({"note": note, "reward": 1.0})
        longest = max(longest, time.thread_time_ns() - start)
    return longest / 1e6


def measure(rounds: int) -> Rows:
    for name, kind, capacity in (
        ("text, 2^14", str, 2**14),
        ("text, 2^20", str, 2**20),
        ("numbers, 2^20", int, 2**20),
    ):
        buffer = pt.ReplayBuffer(capacity)
        buffer.extend({"note": list(map(kind, range(capacity))), "reward": [1.0] * capacity})
        buffer.add(buffer.at(0))
        times = [longest_add(buffer, list(map(kind, range(ADDS)))) for _ in range(min(rounds, 3))]
        yield row("longest add", name, times, "ms", capacity=capacity)


def targets(median: Medians) -> Iterator[Target]:
    yield Target("longest add with text at 2^20 items, ms", [median("longest add", "text, 2^20")])
    growth = median.ratios("longest add", "text, 2^20", "text, 2^14")
    yield Target("the same ÷ that at 2^14 items", growth)
