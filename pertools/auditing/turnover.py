"""The scenarios for what enters and leaves: `admit`, random eviction, `max_replays`, `revisit`."""

import numpy as np

from pertools.auditing.errors import Unfit
from pertools.auditing.trial import AuditTrial


def random_eviction(trial: AuditTrial) -> None:
    """Mild errors keep every item easy to see, and still tell the lowest from the highest."""
    trial.must_wrap()
    capacity = trial.capacity
    count = max(1, capacity // 4)
    reservoir = trial.scheme.admit == "reservoir"
    trial.add(capacity)
    for round_ in range(max(2, trial.times(1200) // count)):
        # A reservoir soon takes hardly any item, and then evicts none.
        if reservoir and trial.oracle.added >= 2 * capacity:
            trial.restart()
            trial.add(capacity)
        if round_ % 4 == 0:
            trial.learn(capacity, trial.around(0.7, 0.3))
        trial.add(count)
    trial.weigh_survival()


def reservoir(trial: AuditTrial) -> None:
    """Many short lives, since a count that is off by one matters only just after the wrap."""
    trial.must_wrap()
    capacity = trial.capacity
    count = max(1, capacity // 2)
    for life in range(max(1, trial.times(800) // capacity)):
        trial.restart()
        trial.add(capacity)
        for _ in range(3):
            trial.add(count)
        for _ in range(4 if life % 8 == 0 else 0):
            trial.add(trial.oracle.added if trial.adds_in_bulk else 2 * capacity)
    trial.weigh_survival()


def if_higher(trial: AuditTrial) -> None:
    """New items meet a lowest priority that is equal to their own, lower, and higher."""
    trial.must_wrap()
    trial.add(trial.capacity + 3)
    trial.measure("items offered with the same priority as the lowest", 64, 20)
    for size in (0.1, 10, 0.1):
        trial.assign(trial.around(size * trial.oracle.initial(), 0.3), rounds=2)
        trial.add(3)
        trial.measure(f"items offered after errors near {size:g} times their priority", 64, 20)


def revisit(trial: AuditTrial) -> None:
    """Most items are in each batch, so that a staleness of 1 in place of 0 changes much."""
    trial.load(trial.fill)
    trial.assign(trial.around(1, 0.5))
    for n, adds in ((2 * trial.fill, 0), (trial.fill, 1), (2, 0)):
        with trial.phase(f"batches of {trial.batch_size(n):,}{', and adds' * adds}"):
            for _ in range(trial.times(300)):
                trial.add(adds)
                trial.sample(n)


def spending(trial: AuditTrial, *, steps: int, overfill: int = 0, pinned: int = 0) -> None:
    """An agent under `max_replays`, which refills the buffer after most batches but not all."""
    oracle = trial.oracle
    limit = trial.scheme.max_replays
    assert limit is not None
    if overfill:
        trial.must_wrap()
    if pinned and trial.capacity < 4 * pinned:
        raise Unfit(f"it needs a capacity of at least {4 * pinned}")
    n = int(np.clip(limit * trial.fill // 6, 1, 1024))
    spent = 0
    trial.add(pinned, pinned=True)
    with trial.phase(f"adds, batches and updates in turn, with max_replays={limit}"):
        for _ in range(trial.times(steps)):
            left = oracle.size - int(oracle.spent().sum())
            if left <= trial.fill // 2 + sum(oracle.undrawable) or trial.rng.random() < 0.6:
                trial.add(trial.fill - left + overfill)
            trial.learn(n, trial.around(0.5, 1.0))
            spent += int(oracle.spent().sum())
    if trial.judge.check in ("max replays", "pins") and not spent:
        raise Unfit(f"no item was drawn {limit:,} times")


def used_up(trial: AuditTrial) -> None:
    raise Unfit("its draws would use the items up: audit it without max_replays too")
