"""Follows one subject with an oracle, collects the evidence, and says what it does instead."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pertools.auditing import statistics
from pertools.auditing.draws import TWINS, BatchTests, CountTests, name_item
from pertools.auditing.oracle import Floats, Ints, Law, Oracle, value_at
from pertools.auditing.report import Evidence, Fault
from pertools.schemes import RankBased, Schedule, Scheme, Uniform
from pertools.schemes.base import replaces

Guesses = list[tuple[str, float]]
_BISECTIONS = 30
WEIGHT_TOLERANCE = 1.5e-4
# Trials long enough to meet a rare fault, which the next update may cover up again.
_ALWAYS_WEIGHED = ("updates", "schedules", "drift", "fading")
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
        self.guesses: Guesses = []
        """Settings that would explain what was seen."""
        self.situation = ""
        self._rng = np.random.default_rng(seed)
        self._count_tests: CountTests | None = None
        self._contradicted: set[str] = set()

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
        if check not in self._contradicted:
            self._contradicted.add(check)
            self.evidence.append(Evidence(check, f"{text} ({self.where})"))

    def begin(self, situation: str) -> None:
        self.situation = situation
        self._count_tests = CountTests(self.oracle.scheme.draw)
        self._batch_tests = BatchTests(self._rng)
        self._bias = np.zeros(4)

    def follow(self, method: str, *arguments: object) -> None:
        """Make the oracle's `add`, `update` or `pin`, as the subject has."""
        getattr(self.oracle, method)(*arguments)
        if self._count_tests is not None:
            self._count_tests.adaptive = True

    def batches(self, items: Ints, weights: NDArray | None) -> None:
        """Take in consecutive batches, one a row."""
        oracle, tests = self.oracle, self._count_tests
        slots = self._stored(items)
        if tests is None and self.check in _ALWAYS_WEIGHED:
            for law, rows in self._runs(slots):
                if law.certain:
                    self._weigh(law, slots[rows], None if weights is None else weights[rows])
            return
        if tests is None:
            oracle.drew(slots)
            oracle.steps += len(slots)
            return
        first, counts = oracle.law(), np.zeros((3, oracle.size))
        tests.adaptive |= "replays" in oracle.reads
        for law, rows in self._runs(slots):
            if not law.certain:
                continue
            free = self._free_draws(law, slots[rows])
            if free is None:
                continue
            self._weigh(law, slots[rows], None if weights is None else weights[rows])
            self._count(law, free, counts)
            tests.tight &= not law.plan.uniform
        tests.add(oracle, first.chances, counts, len(slots))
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
            self._batch_tests.add(law, slots)

    def _weigh(self, law: Law, slots: Ints, weights: NDArray | None) -> None:
        oracle, beta = self.oracle, self.oracle.scheme.beta
        if (weights is None and beta == 0) or not law.weights_certain:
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
        if wrong.any() and self._owner("weights") not in self._contradicted:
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
        oracle, tests, where = self.oracle, self._count_tests, self.where
        assert tests is not None
        if unstratified := self._batch_tests.unstratified():
            self.contradict("batches", unstratified)
            tests.tight = False
        found = list(tests.evidence(oracle, self._owner("draws"), self._owner("reachable"), where))
        off = [e for e in found if e.check == "draws" and e.refutes(1e-3)]
        if off and not tests.adaptive and (fit := exponent_of_draws(oracle, tests)):
            self.guesses += fit[1]
            found = [replace(e, exponent=f"{fit[0]} ({where})") if e in off else e for e in found]
        self.evidence += found
        for text, p in self._batch_tests.tests(oracle.scheme.draw, oracle.items):
            self.evidence.append(Evidence("batches", f"{text} ({where})", min(p, 1.0)))
        draws, gap, variance, reach = self._bias
        if draws and np.isfinite(self._bias).all():
            beyond = max(abs(gap) - 2 * WEIGHT_TOLERANCE * draws, 0)
            text = f"a weighted mean is {1 + gap / draws / 1.5:.4g} times the plain one ({where})"
            p = statistics.bernstein(beyond, variance, reach)
            self.evidence.append(Evidence("unbiased", text, p))
        self._count_tests, self.situation = None, ""


def _log_bases(oracle: Oracle) -> Floats | None:
    """The logarithm of what α is the exponent of, where the law is a plain power."""
    scheme = oracle.scheme
    if replaces(scheme, "plan") or isinstance(scheme.alpha, Schedule) or oracle.fade:
        return None
    if type(scheme).mass is RankBased.mass:
        return -np.log(oracle.ranks)
    priorities = oracle.priorities[: oracle.size]
    plain = type(scheme).mass in (Scheme.mass, Uniform.mass)
    return np.log(priorities) if plain and priorities.all() else None


def _inclusion(chances: Floats, n: float) -> Floats:
    """Nearly the chance to be among n draws without replacement: 1 − e^(−tP), summing to n."""
    t = n
    for _ in range(_BISECTIONS):
        left = np.exp(-t * chances)
        t += (n - (1 - left).sum()) / max(chances @ left, 1e-300)
    return -np.expm1(-t * chances)


def exponent_of_draws(oracle: Oracle, tests: CountTests) -> tuple[str, Guesses] | None:
    """The maximum-likelihood α, if it is not the claimed one and does fit the counts."""
    bases, observed = _log_bases(oracle), tests.by_slot(oracle)
    if bases is None or np.ptp(bases) < 1e-3 or not 5 <= len(bases) <= 10_000:
        return None
    draws = observed.sum()

    def expected(alpha: float) -> Floats:
        chances = np.exp(alpha * bases - (alpha * bases).max())
        chances /= chances.sum()
        if tests.simulated:
            return tests.batches * _inclusion(chances, draws / tests.batches)
        return draws * chances

    low, high = -4.0, 4.0 + 2 * oracle.scheme.alpha
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if (observed - expected(middle)) @ bases > 0 else (low, middle)
    fitted = expected(low)
    information = (expected(low + 1e-3) - fitted) @ bases / 1e-3
    cells = statistics.pool(fitted)
    fit = statistics.goodness_of_fit(
        statistics.pooled(cells, observed), statistics.pooled(cells, fitted)
    )
    error = 1 / math.sqrt(information) if information > 0 else math.inf
    if not fit > 1e-3 or abs(low - oracle.scheme.alpha) < 3 * error:
        return None
    digits = 2 if error >= 0.005 else 3
    shown = f"{round(low, digits) + 0:.{digits}f} ± {max(error, 0.001):.{digits}f}"
    guesses = [("alpha", round(max(low, 0), places)) for places in (1, 2)]
    return f"draws follow α = {shown}, not {oracle.scheme.alpha:g}", guesses


def explain_weights(
    oracle: Oracle, slots: Ints, seen: Floats, due: Floats, beta: float
) -> tuple[str, Guesses]:
    """What is wrong with the weights of one batch."""
    usable = np.isfinite(seen) & (seen > 0)
    if not usable.all():
        at = int(usable.argmin())
        return f"a weight is {seen[at]:g}, where {due[at]:.4g} is expected", []
    logs, due_logs = np.log(seen), np.log(np.clip(due, 1e-300, 1e300))
    if np.ptp(logs - due_logs) < 1e-4:
        ratio = math.exp(min((logs - due_logs).mean(), 700))
        how = f"normalize={oracle.scheme.normalize!r}"
        return f"all weights of a batch are {ratio:.5g} times those of {how}", []
    if len(np.unique(due_logs.round(3))) >= 4:
        slope, offset = np.polyfit(due_logs, logs, 1)
        if np.abs(offset + slope * due_logs - logs).max() < 1e-4:
            alpha, found = oracle.active.alpha, round(slope * beta, 5) + 0
            text = (
                f"weights follow β = {found:.5g}, not {beta:.5g}, "
                f"or else α = {round(slope * alpha, 5) + 0:.4g}, not {alpha:g}"
            )
            return text, [("beta", round(found, 4)), ("alpha", round(slope * alpha, 4))]
    # Normalising moves all weights with one, so blame the item that stands out from the rest.
    gaps = logs - due_logs
    _, distinct = np.unique(slots, return_index=True)
    at = int(np.abs(gaps - np.median(gaps[distinct])).argmax())
    if abs(gaps[at]) < 1e-4:
        at = int(np.abs(gaps).argmax())
    name = name_item(oracle, oracle.items[slots[at]])
    return f"{name} has the weight {seen[at]:.5g}, where {due[at]:.5g} is expected", []
