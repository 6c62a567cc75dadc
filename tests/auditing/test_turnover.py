"""What enters and leaves: a list that follows the rules, slips in it, and our own buffer."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import pertools as pt
from pertools.auditing import census, runner
from pertools.auditing.scenarios import scenarios
from pertools.auditing.subjects import pertools_subject

# Without weights, only the draws can give a fault away.
BLIND = pt.Proportional(draw="iid", beta=0)
RANDOM = replace(BLIND, evict="random")
RESERVOIR = replace(RANDOM, admit="reservoir")
IF_HIGHER = replace(BLIND, evict="lowest", admit="if_higher")
THRICE = replace(BLIND, max_replays=3)
REVISIT = replace(BLIND, revisit=0.1)


@dataclass
class Item:
    tag: int
    priority: float
    last_call: int
    replays: int = 0


class Rules:
    def __init__(self, scheme, capacity, seed):
        self.scheme = scheme
        self.capacity = capacity
        self.rng = np.random.default_rng(seed)
        self.items = []
        self.offered = self.calls = 0
        self.largest = 1.0

    def add(self, tag):
        self.clear()
        self.offered += 1
        item = Item(tag, self.largest, self.calls)
        if len(self.items) < self.capacity:
            self.items.append(item)
        elif self.admits(item, self.items[victim := self.victim()]):
            self.items[victim] = item

    def admits(self, item, victim):
        if self.scheme.admit == "reservoir":
            return self.rng.random() < self.capacity / self.offered
        return self.scheme.admit == "always" or item.priority > victim.priority

    def victim(self):
        if self.scheme.evict == "random":
            return self.rng.integers(self.capacity)
        name = "priority" if self.scheme.evict == "lowest" else "tag"
        return np.argmin([getattr(item, name) for item in self.items])

    def clear(self):
        if self.scheme.max_replays:
            self.items = [item for item in self.items if item.replays < self.scheme.max_replays]

    def staleness(self):
        return np.array([self.calls - item.last_call for item in self.items])

    def sample(self, n):
        self.clear()
        chances = np.array([item.priority for item in self.items]) ** self.scheme.alpha
        chances /= chances.sum()
        if (share := self.scheme.revisit) and (staleness := self.staleness()).any():
            chances = (1 - share) * chances + share * staleness / staleness.sum()
        batch = [self.items[at] for at in self.rng.choice(len(chances), n, p=chances)]
        self.calls += 1
        self.count(batch)
        return [item.tag for item in batch], [item.tag for item in batch], None

    def count(self, batch):
        for item in batch:
            item.replays += 1
            item.last_call = self.calls

    def update(self, tags, errors):
        priorities = dict(zip(tags, np.abs(errors) + self.scheme.eps, strict=True))
        for item in self.items:
            item.priority = priorities.get(item.tag, item.priority)
        self.largest = max(self.largest, *priorities.values())


class SparesTheLastSlot(Rules):
    def victim(self):
        return self.rng.integers(self.capacity - 1)


class TakesTheOlderOfTwo(Rules):
    def victim(self):
        return min(self.rng.integers(self.capacity, size=2), key=lambda at: self.items[at].tag)


class EvictsByInversePriority(Rules):
    def victim(self):
        odds = 1 / np.array([item.priority for item in self.items]) ** 2
        return self.rng.choice(self.capacity, p=odds / odds.sum())


class LosesTheNewItem(Rules):
    def add(self, tag):
        was_full = len(self.items) == self.capacity
        super().add(tag)
        if was_full:
            max(self.items, key=lambda item: item.tag).priority = 0.0


class CountsOneOfferTooMany(Rules):
    def admits(self, item, victim):
        return self.rng.integers(self.offered + 1) < self.capacity


class CountsOneOfferTooFew(Rules):
    def admits(self, item, victim):
        return self.rng.integers(self.offered - 1) < self.capacity


class ForgetsDeclinedOffers(Rules):
    def admits(self, item, victim):
        taken = super().admits(item, victim)
        self.offered -= not taken
        return taken


class TakesAnEqual(Rules):
    def admits(self, item, victim):
        return item.priority >= victim.priority


class TakesALower(Rules):
    def admits(self, item, victim):
        return item.priority < victim.priority


class ClearsOnlyWhenAdding(Rules):
    def sample(self, n):
        self.clear = lambda: None
        batch = super().sample(n)
        del self.clear
        return batch


class CountsABatchOnce(Rules):
    def count(self, batch):
        super().count({item.tag: item for item in batch}.values())


class StaleAtOnce(Rules):
    def staleness(self):
        return super().staleness() + 1


class StaleACallLate(Rules):
    def staleness(self):
        return np.maximum(super().staleness() - 1, 0)


class NewItemsAreStale(Rules):
    def add(self, tag):
        super().add(tag)
        max(self.items, key=lambda item: item.tag).last_call = 0


def misconfigured(**really):
    return lambda scheme, *arguments: Rules(replace(scheme, **really), *arguments)


FAULTS = {
    "spares the last slot": (SparesTheLastSlot, RANDOM, "eviction"),
    "takes the older of two": (TakesTheOlderOfTwo, RANDOM, "eviction"),
    "evicts by priority": (EvictsByInversePriority, RANDOM, "eviction"),
    "evicts the oldest": (misconfigured(evict="oldest"), RANDOM, "eviction"),
    "loses the new item": (LosesTheNewItem, RANDOM, "eviction"),
    "a reservoir with a biased victim": (TakesTheOlderOfTwo, RESERVOIR, "eviction"),
    "capacity / (t + 1)": (CountsOneOfferTooMany, RESERVOIR, "admission"),
    "capacity / (t - 1)": (CountsOneOfferTooFew, RESERVOIR, "admission"),
    "forgets declined offers": (ForgetsDeclinedOffers, RESERVOIR, "admission"),
    "takes an equal": (TakesAnEqual, IF_HIGHER, "admission"),
    "takes a lower": (TakesALower, IF_HIGHER, "admission"),
    "one draw too many": (misconfigured(max_replays=4), THRICE, "max replays"),
    "one draw too few": (misconfigured(max_replays=2), THRICE, "max replays"),
    "clears only when adding": (ClearsOnlyWhenAdding, THRICE, "max replays"),
    "counts a batch once": (CountsABatchOnce, THRICE, "max replays"),
    "stale at once": (StaleAtOnce, REVISIT, "revisit"),
    "stale a call late": (StaleACallLate, REVISIT, "revisit"),
    "new items are stale": (NewItemsAreStale, REVISIT, "revisit"),
    "no revisits": (misconfigured(revisit=0), REVISIT, "revisit"),
}


def status(kind, scheme, check, monkeypatch):
    """Runs only the trials of that check."""
    planned = [scenario for scenario in scenarios(scheme, None) if scenario.check == check]
    monkeypatch.setattr(runner, "scenarios", lambda *_: planned)
    monkeypatch.setattr(runner, "diagnose", lambda *_: None)
    report = pt.audit(partial(kind, scheme), scheme, false_alarm=1e-5)
    return next(verdict for verdict in report.verdicts if verdict.check == check)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_check(name, monkeypatch):
    assert status(*FAULTS[name], monkeypatch).status == "failed"


@pytest.mark.parametrize(("scheme", "check"), dict.fromkeys(row[1:] for row in FAULTS.values()))
def test_the_right_rule_passes(scheme, check, monkeypatch):
    assert status(Rules, scheme, check, monkeypatch).status == "passed"


@pytest.mark.parametrize(
    ("scheme", "check", "reason"),
    [
        (replace(THRICE, evict="random"), "eviction", "use the items up"),
        (replace(BLIND, max_replays=10**9), "max replays", "no item was drawn"),
        (THRICE, "new items", "without max_replays"),
    ],
)
def test_a_rule_that_cannot_be_seen_is_skipped(scheme, check, reason, monkeypatch):
    verdict = status(Rules, scheme, check, monkeypatch)
    assert verdict.status == "skipped"
    assert reason in verdict.detail


def test_victims_that_are_too_costly_to_find_are_skipped(monkeypatch):
    """A new item's priority depends on the last victim, so each add needs draws of its own."""
    scheme = replace(RANDOM, initial="max_stored")
    monkeypatch.setattr(census, "_TRIAL_CALLS", 500)
    planned = [scenario for scenario in scenarios(scheme, None) if scenario.check == "eviction"]
    monkeypatch.setattr(runner, "scenarios", lambda *_: planned)
    report = pt.audit(pertools_subject(scheme), scheme, capacities=1000, batch_sizes=256)
    assert report.table.set_index("check").status["eviction"] == "skipped"


@pytest.mark.parametrize(
    "scheme",
    [
        pt.Proportional(evict="random", admit="reservoir", initial="max_stored"),
        pt.RankBased(evict="lowest", admit="if_higher", revisit=0.3),
        pt.Proportional(max_replays=2, normalize="none"),
    ],
    ids=["reservoir", "level replay", "twice"],
)
def test_our_buffer_passes(scheme):
    pt.assert_sampler(pertools_subject(scheme), scheme, effort=0.03, pins=True, late_updates=True)
