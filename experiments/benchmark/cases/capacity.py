"""The cycle of 256 from a thousand slots to sixteen million, beside every peer."""

import gc
from collections.abc import Iterator

import numpy as np

from experiments.benchmark.contestants import Ours
from experiments.benchmark.peers import PEERS, rivals
from experiments.benchmark.table import OURS, Medians, Rows, Target, paired_ratio, row, timed
from experiments.benchmark.timing import race
from experiments.benchmark.work import Work

POWERS, LARGEST = (10, 14, 18, 22), Work(2**24)


def measure(rounds: int) -> Rows:
    for power in POWERS:
        work = Work(2**power)
        tasks = {name: make(work).cycle(256) for name, make in {OURS: Ours, **rivals()}.items()}
        yield from timed("cycle", tasks, rounds, capacity=work.capacity, batch=256)
        del tasks
        gc.collect()
    # All of them at once would take 25 GB, so each meets pertools alone.
    ours, times = Ours(LARGEST).cycle(256), dict[str, list[float]]()
    for rival, make in rivals().items():
        for name, more in race({OURS: ours, rival: make(LARGEST).cycle(256)}, rounds):
            times.setdefault(name, []).extend(more)
        gc.collect()
    for name, values in times.items():
        yield row("cycle", name, values, "µs", capacity=LARGEST.capacity, batch=256)


def targets(median: Medians) -> Iterator[Target]:
    def lead(capacity: int) -> float:
        ours, *peers = (median.rounds("cycle", name, capacity=capacity) for name in (OURS, *PEERS))
        return np.min([paired_ratio(peer, ours) for peer in peers])

    leads = [lead(2**power) for power in (10, 18, 24)]
    yield Target("fastest peer ÷ pertools, cycle of 256, at 2^10 / 2^18 / 2^24", leads)
