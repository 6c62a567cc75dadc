"""This checkout beside another, in turns. It runs only with `--against PATH`."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from experiments.benchmark.cases import startup
from experiments.benchmark.checkouts import HERE, process_in
from experiments.benchmark.contestants import Ours
from experiments.benchmark.footprint import resident_bytes
from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.timing import race, seconds_a_step
from experiments.benchmark.work import BATCHES, SIZES, STANDARD

OTHER, CAPACITY = "other", STANDARD.capacity
# Where a process's memory happens to lie moves all its times by a few per cent.
PROCESSES = 5
CALLS = [*(("cycle", n) for n in BATCHES), ("sample", 256), ("add", 1)]


@cache
def full_buffer() -> Ours:
    return Ours(STANDARD)


def turn(call: str, n: int, steps: int) -> float:
    ours = full_buffer()
    return seconds_a_step(ours.add() if call == "add" else getattr(ours, call)(n), steps)


def turn_in(process: Executor, call: str, n: int, steps: int) -> float:
    return process.submit(turn, call, n, steps).result()


def measure(rounds: int, other: Path) -> Rows:
    checkouts = {OURS: HERE, OTHER: other}
    times: dict[tuple[str, int, str], list[float]] = {}
    for _ in range(min(PROCESSES, rounds)):
        with ExitStack() as stack:
            pair = {name: stack.enter_context(process_in(path)) for name, path in checkouts.items()}
            for call, n in CALLS:
                turns = {name: partial(turn_in, there, call, n) for name, there in pair.items()}
                for name, more in race(turns, math.ceil(2 * rounds / PROCESSES)):
                    times.setdefault((call, n, name), []).extend(more)
    for (call, n, name), values in times.items():
        yield row(call, name, values, "µs", capacity=CAPACITY, batch=n)
    for name, path in checkouts.items():
        with process_in(path) as fresh:
            held = fresh.submit(resident_bytes, "Proportional", CAPACITY, CAPACITY).result()
        yield row("beside the items", name, [held / CAPACITY], "bytes a slot", capacity=CAPACITY)
    yield from startup.measure(rounds, checkouts)


def targets(median: Medians) -> Iterator[Target]:
    """No change may cost more than 5%."""
    cycle = median.ratios("cycle", OURS, OTHER, *BATCHES)
    yield Target(f"this checkout ÷ the other, cycle of {SIZES}", cycle, at_most=1.05)
    for name, label, bound in (
        ("add", "`add`", 1.05),
        ("sample", "`sample` of 256", 1.05),
        ("warm cache", "start with a warm cache", 1.05),
        ("first compile", "first compile", 1.05),
        # Resident memory is counted in huge pages, and one of them is 2 bytes a slot.
        ("beside the items", "bytes a slot", 1.05),
    ):
        ratio = median.ratios(name, OURS, OTHER)
        yield Target(f"this checkout ÷ the other, {label}", ratio, at_most=bound)
