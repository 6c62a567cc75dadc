from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import pertools as pt
from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import command
from pertools.cli import main

CLAIM = pt.Proportional()
FIXED = {"capacities": [100], "batch_sizes": [32], "effort": 0.03}
SMALL = {"capacities": [24], "batch_sizes": [256], "effort": 0.02}
OPT_IN = {"late_updates": True, "seeded": True}


class Fixed(PlainSampler):
    def sample(self, n):
        assert (n, self.capacity) == (32, 100)
        assert self.size >= n or self.scheme.draw != "iid"
        return super().sample(n)


class HoldsBack(PlainSampler):
    """Never draws its oldest item or its three newest."""

    def masses(self):
        ages = self.added - 1 - self.ids[: self.size]
        return super().masses() * ((ages >= 3) & (ages < self.size - 1))


class Queues(PlainSampler):
    """Its two newest items wait in a queue, and get their priority when they leave it."""

    def __init__(self, scheme, in_capacity, capacity, seed):
        super().__init__(scheme, capacity - 2 * in_capacity, seed)
        self.queue = []

    def add(self, tag):
        self.queue.append(tag)
        if len(self.queue) > 2:
            super().add(self.queue.pop(0))


def statuses(report):
    return report.table.set_index("check")["status"]


@pytest.mark.parametrize("draw", ["stratified", "iid", "without_replacement"])
def test_one_capacity_and_one_batch_size_get_a_verdict(draw):
    scheme = replace(CLAIM, draw=draw)
    report = pt.assert_sampler(partial(Fixed, scheme), scheme, **FIXED, **OPT_IN)
    skipped = statuses(report)[lambda status: status == "skipped"]
    assert list(skipped.index) == (["duplicates"] if draw == "iid" else [])


@pytest.mark.parametrize("setting", [{"initial": "mean"}, {"evict": "lowest"}])
def test_faults_are_found_at_fixed_sizes(setting):
    assert not pt.audit(partial(Fixed, replace(CLAIM, **setting)), CLAIM, **FIXED)


def test_a_skipped_check_has_a_reason_and_has_not_passed():
    report = pt.audit(partial(PlainSampler, CLAIM), CLAIM, capacities=[10**5], effort=0.05)
    row = report.table.set_index("check").loc["eviction"]
    assert (row["status"], row["passed"]) == ("skipped", False)
    assert "capacity of at most 10,000" in row["detail"]
    assert str(report).startswith("PASSED 12 of 13 checks; untested: eviction")


def test_an_audit_that_tested_nothing_has_not_passed():
    scheme = replace(CLAIM, draw="without_replacement")
    report = pt.audit(partial(PlainSampler, scheme), scheme, capacities=[4], batch_sizes=[8])
    assert not report.passed
    assert str(report).startswith("NO VERDICT")


@pytest.mark.parametrize("undrawable", [(1, 3), (0, 3), (1, 4)])
def test_undrawable_items_must_be_those_claimed(undrawable):
    report = pt.audit(partial(HoldsBack, CLAIM), CLAIM, undrawable=undrawable, **SMALL)
    assert report.table["passed"].all() == report.passed == (undrawable == (1, 3)), report


@pytest.mark.parametrize(("in_capacity", "alpha"), [(False, 0.6), (True, 0.6), (True, 0.5)])
def test_held_items_may_get_their_priority_when_released(in_capacity, alpha):
    make = partial(Queues, replace(CLAIM, alpha=alpha), in_capacity)
    report = pt.audit(make, CLAIM, undrawable=(0, 2), **SMALL)
    assert report.passed == (alpha == 0.6), report


@pytest.mark.parametrize(
    "options",
    [
        {"capacities": []},
        {"batch_sizes": [0]},
        {"undrawable": 3},
        {"undrawable": np.array([-1, 0])},
        {"capacity": 9, "capacities": [8]},
    ],
)
def test_bad_sizes_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pt.audit(partial(PlainSampler, CLAIM), CLAIM, **options)


def make(capacity, seed):
    assert capacity == 64
    return HoldsBack(CLAIM, capacity, seed)


def test_the_command_takes_the_sizes(monkeypatch):
    monkeypatch.setattr(command, "audit", partial(pt.audit, effort=0.02))
    sizes = ["--capacities", "64", "--batch-sizes", "512", "--undrawable", "1", "3"]
    assert main(["audit", f"{__name__}:make", *sizes]) == 0
