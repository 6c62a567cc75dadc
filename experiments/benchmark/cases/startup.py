"""The seconds from `import pertools` to the first update."""

from collections.abc import Iterator
from pathlib import Path

from experiments.benchmark.checkouts import HERE
from experiments.benchmark.footprint import seconds_to_first_batch
from experiments.benchmark.table import OURS, Medians, Rows, Target, row


def measure(rounds: int, checkouts: dict[str, Path] | None = None) -> Rows:
    checkouts = checkouts or {OURS: HERE}
    for checkout in checkouts.values():
        seconds_to_first_batch(checkout, warm=True)  # Fills the cache.
    for name, warm, repeats in (("warm cache", True, 21), ("first compile", False, 5)):
        times: dict[str, list[float]] = {contestant: [] for contestant in checkouts}
        for _ in range(min(repeats, 2 * rounds)):
            for contestant, checkout in checkouts.items():
                times[contestant].append(seconds_to_first_batch(checkout, warm=warm))
        for contestant, seconds in times.items():
            yield row(name, contestant, seconds, "s")


def targets(median: Medians) -> Iterator[Target]:
    for name, bound in (("warm cache", 1.5), ("first compile", 10)):
        seconds = [median(name, OURS)]
        yield Target(f"seconds from import to first update, {name}", seconds, at_most=bound)
