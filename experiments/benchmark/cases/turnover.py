"""What `evict="random"`, `admit`, `key=`, `max_replays` and `revisit` cost, and how that grows."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, paired_ratio, timed
from experiments.benchmark.timing import Task
from experiments.benchmark.work import STANDARD, Errors, Rising, Work, lognormal

BATCH = 256
CAPACITIES = (2**14, STANDARD.capacity, 2**24)
PLAIN = "plain"


def add(work: Work, errors: Callable[[], Errors] = lambda: lognormal, **keywords: Any) -> Task:
    ours = Ours(work, pt.Proportional(**keywords), errors())
    buffer, item = ours.buffer, ours.item
    return Task(lambda error: buffer.add(item, error), lambda n: ours.errors(1, n)[0].tolist())


def by_key(work: Work, call: str, key: str | None = "seed") -> Task:
    """The keys count up, and the last `capacity` of them are stored."""
    buffer, item = pt.ReplayBuffer(work.capacity, seed=0, key=key), work.item()
    for part in work.parts():
        buffer.extend(part | {"seed": len(buffer) + np.arange(len(part["done"]))})
    rng, new_keys = np.random.default_rng(0), count(work.capacity)
    if call == "find":
        return Task(buffer.find, lambda n: list(rng.integers(work.capacity, size=(n, BATCH))))

    def items(n: int) -> list[Any]:
        keys = new_keys if call == "new" else rng.integers(work.capacity, size=n).tolist()
        return [item | {"seed": seed} for _, seed in zip(range(n), keys, strict=False)]

    return Task(lambda keyed: buffer.add(keyed, 1.5), items)


def cycle(work: Work, **keywords: Any) -> Task:
    return Ours(work, pt.Proportional(**keywords)).cycle(BATCH)


def refilled_cycle(work: Work, **keywords: Any) -> Task:
    """With `max_replays=1`, the costliest, a whole batch leaves and enters in each cycle."""
    ours = Ours(work, pt.Proportional(**keywords))
    task, items = ours.cycle(BATCH), work.items(BATCH)

    def step(errors: Any) -> None:
        task.step(errors)
        ours.buffer.extend(items)

    return task._replace(step=step)


# By measure: the plain work, and for each other contestant its task and its most over that work.
Maker = Callable[[Work], Task]
IF_HIGHER: Any = {"evict": "lowest", "admit": "if_higher"}
RACES: dict[str, tuple[Maker, dict[str, Maker]]] = {
    "`add`": (
        add,
        {
            '`evict="random"`': partial(add, evict="random"),
            '`admit="reservoir"`': partial(add, evict="random", admit="reservoir"),
            '`admit="if_higher"`': partial(add, **IF_HIGHER),
            '`admit="if_higher"`, all admitted': partial(add, errors=Rising, **IF_HIGHER),
        },
    ),
    "`add` without a key": (
        partial(by_key, call="new", key=None),
        {
            "`add` of a new key": partial(by_key, call="new"),
            "`add` of a stored key": partial(by_key, call="stored"),
            "`find`, for each of 256 keys": partial(by_key, call="find"),
        },
    ),
    "cycle and refill of 256": (
        refilled_cycle,
        {"`max_replays=1`": partial(refilled_cycle, max_replays=1)},
    ),
    "cycle of 256": (cycle, {"`revisit=0.3`": partial(cycle, revisit=0.3)}),
}


def measure(rounds: int) -> Rows:
    for capacity in CAPACITIES:
        work = Work(capacity)
        for label, (plain, contestants) in RACES.items():
            baseline = plain(work)
            for name, make in contestants.items():  # At 2^24 only two buffers fit at once.
                tasks = {PLAIN: baseline, name: make(work)}
                yield from timed(f"{label}: {name}", tasks, rounds, capacity=capacity)
                del tasks
            del baseline


def targets(median: Medians) -> Iterator[Target]:
    for label, (_, contestants) in RACES.items():
        for name in contestants:
            rounds = partial(median.rounds, f"{label}: {name}")
            costs = [
                paired_ratio(rounds(name, capacity=size), rounds(PLAIN, capacity=size))
                / (BATCH if name.startswith("`find`") else 1)
                for size in CAPACITIES
            ]
            # The plain work is O(log N), and pays for the same caches.
            yield Target(f"{name} ÷ {label}, at 2^14 / 2^20 / 2^24", costs)
