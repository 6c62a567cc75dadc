"""What a buffer holds beside its items."""

from collections.abc import Iterator

from experiments.benchmark.checkouts import process_in
from experiments.benchmark.footprint import resident_bytes
from experiments.benchmark.table import Medians, Rows, Target, row

PLAIN, FULL = ("Proportional", "DequePriority", "DictPriority"), 2**20


def held(scheme: str, capacity: int, items: int) -> int:
    with process_in() as fresh:
        return fresh.submit(resident_bytes, scheme, capacity, items).result()


def measure(rounds: int) -> Rows:
    for name in (*PLAIN, "RankBased"):
        size = held(name, FULL, FULL) / FULL
        yield row("beside the items", name, [size], "bytes a slot", capacity=FULL)
    size = held("Proportional", 2**26, 1024) / 1e6
    yield row("nearly empty", "Proportional", [size], "MB", capacity=2**26)


def targets(median: Medians) -> Iterator[Target]:
    plain = [median("beside the items", name) for name in PLAIN]
    yield Target(f"bytes a slot, {' / '.join(PLAIN)}", plain, at_most=64)
    yield Target("bytes a slot, RankBased", [median("beside the items", "RankBased")], at_most=128)
    yield Target("MB for 1,024 items in 2^26 slots", [median("nearly empty", "Proportional")])
