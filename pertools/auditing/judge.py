"""Follows what was done to one subject with an oracle, and collects the evidence against it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pertools.auditing import statistics
from pertools.auditing.estimates import explain_weights, exponent_of_draws
from pertools.auditing.evidence import Evidence, Fault
from pertools.auditing.law import Floats, Ints, Law
from pertools.auditing.oracle import Oracle, value_at
from pertools.auditing.structure import Structure
from pertools.auditing.tally import TWINS, Tally, name_item
from pertools.schemes import Schedule

WEIGHT_TOLERANCE = 1.5e-4
# Trials long enough to meet a rare fault, which the next update may cover up again.
_ALWAYS_WEIGHED = ("updates", "schedules", "drift")
_FLOAT32 = np.finfo(np.float32)


class Judge:
    """Draws are judged between `begin` and `end`; outside, only that their items are stored.

    In a trial of the "draws" check, each kind of evidence goes to the check of its name. Other
    trials provoke one behaviour, so whatever they find goes to that behaviour's check.
    """

    def __init__(self, oracle: Oracle, check: str, seed: int):
        self.oracle, self.check = oracle, check
        self.evidence: list[Evidence] = []
        self.exercised: Counter[str] = Counter()
        """Draws judged for each check."""
        self.guesses: list[tuple[str, float]] = []
        """Settings that would explain what was seen."""
        self.situation = ""
        self._rng = np.random.default_rng(seed)
        self._tally: Tally | None = None
        self._told: set[str] = set()

    def _owner(self, check: str) -> str:
        return check if self.check == "draws" else self.check

    @property
    def where(self) -> str:
        oracle = self.oracle
        if oracle.added >= oracle.capacity:
            state = "wrapped" if oracle.added > oracle.capacity else "full"
        else:
            state = f"holding {oracle.size:,}" if oracle.size else ""
        return ", ".join(filter(None, [f"capacity {oracle.capacity:,}", state, self.situation]))

    def contradict(self, check: str, text: str) -> None:
        """Note a plain contradiction; the first of each check is enough."""
        if check not in self._told:
            self._told.add(check)
            self.evidence.append(Evidence(check, f"{text} ({self.where})"))

    def begin(self, situation: str) -> None:
        self.situation = situation
        self._tally, self._structure = Tally(self.oracle.scheme.draw), Structure(self._rng)
        self._bias = np.zeros(4)

    def add(self, count: int) -> None:
        self.oracle.add(count)
        self._moved()

    def update(self, items: Ints, errors: Floats) -> None:
        self.oracle.update(items, errors)
        self._moved()

    def _moved(self) -> None:
        if self._tally is not None:
            self._tally.adaptive = True

    def batches(self, items: Ints, weights: NDArray | None) -> None:
        """Take in consecutive batches, one a row."""
        oracle, tally = self.oracle, self._tally
        slots = self._stored(items)
        if tally is None and self.check in _ALWAYS_WEIGHED:
            for law, rows in self._runs(slots):
                if law.certain:
                    self._weigh(law, slots[rows], None if weights is None else weights[rows])
            return
        if tally is None:
            oracle.drew(slots)
            oracle.steps += len(slots)
            return
        first, counts = oracle.law(), np.zeros((3, oracle.size))
        tally.adaptive |= "replays" in oracle.reads
        for law, rows in self._runs(slots):
            if not law.certain:
                continue
            free = self._free_draws(law, slots[rows])
            if free is None:
                continue
            self._weigh(law, slots[rows], None if weights is None else weights[rows])
            self._count(law, free, counts)
            tally.tight &= not law.plan.uniform
        tally.add(oracle, first.chances, counts, len(slots))
        for check in {self._owner(name) for name in ("draws", "reachable", "batches", "weights")}:
            self.exercised[check] += items.size

    def _stored(self, items: Ints) -> Ints:
        slots = self.oracle.slots(items)
        self.exercised["contents"] += items.size
        if slots.min() >= 0:
            return slots
        item, added = int(items.flat[slots.argmin()]), self.oracle.added
        if not 0 <= item < added:
            raise Fault("contents", "a drawn tag was never added: an empty or a foreign slot")
        since = added - 1 - item
        raise Fault(
            "contents",
            f"an item that evict={self.oracle.scheme.evict!r} has evicted is drawn, "
            f"{since:,} add{'s' * (since != 1)} after its own",
        )

    def _runs(self, slots: Ints) -> Iterator[tuple[Law, slice]]:
        """Split batches into runs under one law. `steps` is at a run's end while it is judged."""
        oracle, start = self.oracle, 0
        while start < len(slots):
            law, stop = oracle.law(), start + 1
            oracle.steps += 1
            while stop < len(slots) and "replays" not in oracle.reads and oracle.law() is law:
                oracle.steps += 1
                stop += 1
            yield law, slice(start, stop)
            oracle.drew(slots[start:stop])
            start = stop

    def _free_draws(self, law: Law, slots: Ints) -> Ints | None:
        """The batches less their forced item; None if the law cannot have produced them."""
        batches, n = slots.shape
        if law.draw == "without_replacement" and not np.diff(np.sort(slots)).all():
            self.contradict(self._owner("batches"), f"a batch of {n} holds one item twice")
            return None
        if law.newest is not None:
            is_newest = slots == law.newest
            if not is_newest.any(axis=1).all():
                self.contradict(self._owner("batches"), "a batch lacks the newest item")
                return None
            slots = slots[np.arange(n) != is_newest.argmax(axis=1)[:, None]].reshape(batches, -1)
        if not (chances := law.chances[slots]).all():
            name = name_item(self.oracle, self.oracle.items[slots.flat[chances.argmin()]])
            self.contradict(
                self._owner("reachable"), f"{name} is drawn, though its probability is 0"
            )
            return None
        return slots

    def _count(self, law: Law, slots: Ints, counts: Floats) -> None:
        batches, n = slots.shape
        if not n:
            return
        nominal = slots.size * law.free_chances
        counts[0] += np.bincount(slots.ravel(), minlength=len(nominal))
        counts[1] += nominal
        if law.draw == "without_replacement":
            twins = law.simulate(self._rng, TWINS * batches, n)
            counts[2] += np.bincount(twins.ravel(), minlength=len(nominal)) / TWINS
        else:
            counts[2] += nominal
        if self.check == "draws":
            self._structure.add(law, slots)

    def _weigh(self, law: Law, slots: Ints, weights: NDArray | None) -> None:
        oracle, beta = self.oracle, self.oracle.scheme.beta
        if weights is None and beta == 0:
            return
        steps = range(oracle.steps - len(slots), oracle.steps)
        betas = np.array([value_at(beta, step) for step in steps])
        due = law.weights(slots, betas)
        if weights is None:
            if np.abs(due - 1).max() > WEIGHT_TOLERANCE:
                self.guesses.append(("beta", 0.0))
                text = f"no weights are returned, but β is {betas.max():g}: claim beta=0"
                self.contradict(self._owner("weights"), text)
            return
        kind = np.finfo(np.float16) if weights.dtype == np.float16 else _FLOAT32
        tolerance = max(WEIGHT_TOLERANCE * max(1, law.alpha * betas.max()), 2 * float(kind.eps))
        seen = weights.astype(np.float64)
        bounded = np.minimum(due, float(kind.max))
        gaps = np.abs(np.minimum(seen, float(kind.max)) - bounded)
        wrong = ~(gaps <= tolerance * bounded + float(kind.tiny))
        if wrong.any() and self._owner("weights") not in self._told:
            row = int(wrong.any(axis=1).argmax())
            text, guesses = explain_weights(oracle, slots[row], seen[row], due[row], betas[row])
            if isinstance(beta, Schedule):
                text += f", on sample call {steps[row] + 1:,}"
            self.guesses += guesses
            self.contradict(self._owner("weights"), text)
        if self.check == "draws" and law.normalize == "none" and (betas == 1).all():
            self._add_bias(law, slots, seen)

    def _add_bias(self, law: Law, slots: Ints, weights: Floats) -> None:
        """Estimate the mean of 1 + the relative age, which is 1.5, with the subject's weights."""
        chances, size = law.chances, len(law.chances)
        if law.draw == "without_replacement" or law.newest is not None or not chances.all():
            return
        values = 1 + (self.oracle.items[:size].argsort().argsort() + 0.5) / size
        with np.errstate(over="ignore", invalid="ignore"):
            terms = values / (size * chances)
            variance = max(chances @ (terms - 1.5) ** 2, 0) * slots.size
            self._bias[:3] += slots.size, (weights * values[slots] - 1.5).sum(), variance
        self._bias[3] = max(self._bias[3], terms.max(), 1.5)
        self.exercised["unbiased"] += slots.size

    def end(self) -> None:
        oracle, tally, where = self.oracle, self._tally, self.where
        assert tally is not None
        if unstratified := self._structure.unstratified():
            self.contradict("batches", unstratified)
            tally.tight = False
        found = list(tally.evidence(oracle, self._owner("draws"), self._owner("reachable"), where))
        off = [e for e in found if e.check == "draws" and e.refutes(1e-3)]
        if off and not tally.adaptive and (fit := exponent_of_draws(oracle, tally)):
            self.guesses += fit.guesses
            found = [replace(e, exponent=f"{fit.text} ({where})") if e in off else e for e in found]
        self.evidence += found
        for text, p in self._structure.tests(oracle.scheme.draw, oracle.items):
            self.evidence.append(Evidence("batches", f"{text} ({where})", min(p, 1.0)))
        draws, gap, variance, reach = self._bias
        if draws and np.isfinite(self._bias).all():
            beyond = max(abs(gap) - 2 * WEIGHT_TOLERANCE * draws, 0)
            text = f"a weighted mean is {1 + gap / draws / 1.5:.4g} times the plain one ({where})"
            p = statistics.bernstein(beyond, variance, reach)
            self.evidence.append(Evidence("unbiased", text, p))
        self._tally, self.situation = None, ""
