"""Follows one subject with an oracle, collects the evidence, and says what it does instead."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pertools.auditing.draws import TWINS, BatchTests, CountTests, Guesses, groups, name_item
from pertools.auditing.errors import Fault
from pertools.auditing.oracle import (
    Distribution,
    Floats,
    Ints,
    Oracle,
    Signals,
    Simulated,
    value_at,
)
from pertools.auditing.report import Evidence
from pertools.auditing.survival import SurvivalTests
from pertools.auditing.weights import BiasTests, wrong_weights

# These trials check the weights of every batch, since the next update may hide a rare fault.
_ALWAYS_WEIGHED = ("updates", "schedules", "drift", "fading")
_GONE = {
    "admission": "a full buffer took an item whose priority is not above the lowest",
    "max replays": "an item is drawn again after the batch in which it reached max_replays",
}


class Judge:
    """Draws are judged between `begin` and `end`; outside, only that their items are stored.

    In a trial of the "draws" check, each kind of evidence goes to the check of its name. Other
    trials provoke one behaviour, so whatever they find goes to that behaviour's check.
    """

    def __init__(self, oracle: Oracle, check: str, seed: int):
        self.oracle = oracle
        self.check = check
        self.evidence: list[Evidence] = []
        self.exercised: Counter[str] = Counter()
        """Draws judged for each check."""
        self.guesses: Guesses = []
        """Settings that would explain what was seen."""
        self.situation = ""
        self._rng = np.random.default_rng(seed)
        self._count_tests: CountTests | None = None
        self._survival_tests = SurvivalTests()

    def _owner(self, check: str) -> str:
        return check if self.check == "draws" else self.check

    @property
    def where(self) -> str:
        oracle = self.oracle
        state = "full" if oracle.size == oracle.capacity else f"holding {oracle.size:,}"
        state = "wrapped" if oracle.added > oracle.capacity else state
        return ", ".join(filter(None, [f"capacity {oracle.capacity:,}", state, self.situation]))

    def contradict(self, check: str, text: str) -> None:
        """Note a plain contradiction; the first of each check is enough."""
        if check not in self.refuted(0):
            self.evidence.append(Evidence(check, f"{text} ({self.where})"))

    def refuted(self, threshold: float) -> set[str]:
        """The checks that have failed so far; at a threshold of 0, by plain contradiction."""
        return {found.check for found in self.evidence if found.refutes(threshold)}

    def begin(self, situation: str) -> None:
        self.situation = situation
        self._count_tests = CountTests(self.oracle.scheme.draw)
        self._batch_tests = BatchTests()
        self._bias_tests = BiasTests(self.oracle)

    def follow(self, method: str, *arguments: object) -> None:
        """Call the oracle's `add`, `update`, `pin` or `drop_spent`, as the subject has."""
        getattr(self.oracle, method)(*arguments)
        if self._count_tests is not None:
            self._count_tests.adaptive = True

    def follow_evictions(self, count: int, pinned: bool, signals: Signals, kept: Ints) -> None:
        """Follow adds to a full buffer whose victims are random, and which has `kept` these."""
        if self.oracle.scheme.evict == "random" and not pinned:
            self._survival_tests.add(self.oracle, count, kept)
        self.follow("add", count, pinned, signals, kept)

    def weigh_survival(self) -> None:
        tests = self._survival_tests
        self.evidence += tests.evidence(f"capacity {self.oracle.capacity:,}, {tests.offers:,} adds")
        if tests.offers:
            self.exercised[self.check] += self.exercised["contents"]

    def restart(self) -> None:
        """Follow a fresh subject."""
        self.oracle = Oracle(self.oracle.scheme, self.oracle.capacity, self.oracle.undrawable)

    def batches(self, items: Ints, weights: NDArray | None) -> None:
        """Take in consecutive batches, one a row."""
        oracle = self.oracle
        tests = self._count_tests
        slots = self._stored(items)
        if tests is None and self.check not in _ALWAYS_WEIGHED:
            oracle.steps += len(slots)
            oracle.drew(slots)
            return
        masks = None if tests is None else groups(oracle, oracle.distribution().chances)
        counts = np.zeros((3, oracle.size))
        for distribution, rows, betas in self._runs(slots):
            free = self._free_draws(distribution, slots[rows]) if distribution.certain else None
            if free is None:
                continue
            given = None if weights is None else weights[rows]
            self._weigh(distribution, slots[rows], given, betas)
            if tests is not None and free.size:
                simulated = self._count(distribution, free, counts)
                self._bias_tests.add(distribution, slots[rows], given, betas, simulated)
                tests.tight &= not distribution.mixed
        if tests is None or masks is None:
            return
        tests.adaptive |= oracle.moves_with_draws
        tests.add(oracle, masks, counts, len(slots))
        for check in {self._owner(name) for name in ("draws", "reachable", "batches", "weights")}:
            self.exercised[check] += items.size

    def _stored(self, items: Ints) -> Ints:
        slots = self.oracle.slots(items)
        self.exercised["contents"] += items.size
        if slots.min() >= 0:
            return slots
        item = int(items.flat[slots.argmin()])
        if not 0 <= item < self.oracle.added:
            raise Fault("contents", "a drawn tag was never added: an empty or a foreign slot")
        if check := self.oracle.gone.get(item):
            raise Fault(check, _GONE[check])
        rule = f"evict={self.oracle.scheme.evict!r}"
        age = self.oracle.added - 1 - item
        raise Fault("contents", f"an item that {rule} has evicted is drawn, at the age of {age:,}")

    def _runs(self, slots: Ints) -> Iterator[tuple[Distribution, slice, Floats]]:
        """Runs of batches from one distribution, with their β. `steps` is then at the run's end."""
        oracle = self.oracle
        start = 0
        while start < len(slots):
            distribution = oracle.distribution()
            if distribution.empty:
                raise Fault("reachable", "a batch is drawn, though the mass of every item is 0")
            betas: list[float] = []
            while start + len(betas) < len(slots) and oracle.distribution() is distribution:
                betas.append(value_at(oracle.scheme.beta, oracle.steps))
                oracle.steps += 1
                if oracle.moves_with_draws:
                    break
            stop = start + len(betas)
            yield distribution, slice(start, stop), np.array(betas)
            oracle.drew(slots[start:stop])
            start = stop

    def _free_draws(self, distribution: Distribution, slots: Ints) -> Ints | None:
        """The batches less their forced item; None if they are impossible."""
        batches, n = slots.shape
        if distribution.distinct and not np.diff(np.sort(slots)).all():
            self.contradict(self._owner("batches"), f"a batch of {n} holds one item twice")
            return None
        if distribution.newest is not None:
            is_newest = slots == distribution.newest
            if not is_newest.any(axis=1).all():
                self.contradict(self._owner("batches"), "a batch lacks the newest item")
                return None
            slots = slots[np.arange(n) != is_newest.argmax(axis=1)[:, None]].reshape(batches, -1)
        if not (chances := distribution.chances[slots]).all():
            name = name_item(self.oracle, self.oracle.items[slots.flat[chances.argmin()]])
            self.contradict(
                self._owner("reachable"), f"{name} is drawn, though its probability is 0"
            )
            return None
        return slots

    def _count(self, distribution: Distribution, slots: Ints, counts: Floats) -> Simulated | None:
        """Count free draws. Without replacement, returns the simulated batches too."""
        batches, n = slots.shape
        nominal = slots.size * distribution.free_chances
        counts[0] += np.bincount(slots.ravel(), minlength=len(nominal))
        counts[1] += nominal
        simulated = twins = None
        if distribution.distinct:
            simulated = distribution.simulate(self._rng, TWINS * batches, n)
            twins = simulated[0][:batches]
            counts[2] += np.bincount(simulated[0].ravel(), minlength=len(nominal)) / TWINS
        else:
            counts[2] += nominal
        if self.check == "draws":
            if self.oracle.scheme.draw in ("iid", "reweighted"):
                twins = distribution.independent(self._rng, slots.shape)
            self._batch_tests.add(distribution, slots, twins)
        return simulated

    def _weigh(
        self, distribution: Distribution, slots: Ints, weights: NDArray | None, betas: Floats
    ) -> None:
        check = self._owner("weights")
        if check in self.refuted(0) or not distribution.weights_certain:
            return
        given = np.ones(slots.shape) if weights is None else weights
        if wrong := wrong_weights(self.oracle, distribution, slots, given, betas):
            text, guesses = wrong
            if weights is None and not distribution.reweighted:
                text = f"no weights are returned, but β is {betas.max():g}: claim beta=0"
            self.guesses += guesses
            self.contradict(check, text)

    def end(self) -> None:
        oracle = self.oracle
        tests = self._count_tests
        where = self.where
        assert tests is not None
        if unstratified := self._batch_tests.unstratified():
            self.contradict("batches", unstratified)
            tests.tight = False
        found = list(tests.evidence(oracle, where))
        off = [e for e in found if self.check == e.check == "draws" and e.refutes(1e-3)]
        if off and (fit := tests.fit_alpha(oracle)):
            self.guesses += fit[1]
            found = [replace(e, exponent=f"{fit[0]} ({where})") if e in off else e for e in found]
        of_batches = self._batch_tests.tests(oracle.scheme.draw, oracle.items)
        found += [Evidence("batches", *finding) for finding in of_batches]
        found += [Evidence("unbiased", *finding) for finding in self._bias_tests.tests()]
        for e in found:
            self.evidence.append(replace(e, check=self._owner(e.check), text=f"{e.text} ({where})"))
        if self.check == "draws" and self._bias_tests.draws:
            self.exercised["unbiased"] += self._bias_tests.draws
        self._count_tests = None
        self.situation = ""
