"""Tests of the draws from one phase: each item's count, and how the draws of a batch relate."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pertools.auditing import statistics
from pertools.auditing.oracle import Distribution, Floats, Ints, Oracle
from pertools.auditing.report import Counts, Evidence
from pertools.schemes import RankBased, Schedule, Scheme, Uniform
from pertools.schemes.base import replaces

Guesses = list[tuple[str, float]]
_ITERATIONS = 30
# Draws without replacement have no closed form, so each batch is compared with simulated ones.
TWINS = 2
# Widens p-values where earlier draws change the distribution, so that counts are not binomial.
ADAPTIVE_MARGIN = 10
_CUTS = np.array([1e-5, 1e-3, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9])
GROUPS = (
    "the newest item is",
    "the oldest item is",
    "items that have had no error yet are",
    "the items of the last update are",
    "items with a negative error are",
    *(f"the least likely items (up to {100 * cut:g}% of the mass) are" for cut in _CUTS),
    *(f"the oldest items (up to {100 * cut:g}% of the mass) are" for cut in _CUTS),
)


def _groups(oracle: Oracle, chances: Floats) -> NDArray[np.bool_]:
    """A row for each of GROUPS. They are fixed before the draws that they count."""
    size = oracle.size
    masks = np.zeros((len(GROUPS), size), bool)
    by_age = oracle.items[:size].argsort()
    errors = oracle.errors[:size]
    masks[0, by_age[-1]] = masks[1, by_age[0]] = True
    masks[2:5] = np.isnan(errors), oracle.just_updated[:size], errors < 0
    for row, order in ((5, chances.argsort(kind="stable")), (5 + len(_CUTS), by_age)):
        below = np.empty(size)
        below[order] = chances[order].cumsum()
        masks[row : row + len(_CUTS)] = below <= _CUTS[:, None]
    return masks


def name_item(oracle: Oracle, item: int) -> str:
    slot = int(oracle.slots(np.array([item]))[0])
    if slot < 0:
        return f"item number {item + 1:,}"
    older = int((oracle.items[: oracle.size] < item).sum())
    if older in (0, oracle.size - 1):
        return "the newest item" if older == oracle.size - 1 else "the oldest item"
    error = oracle.errors[slot]
    had = "no error yet" if np.isnan(error) else f"error {error:.3g}"
    return f"item {older + 1:,} of {oracle.size:,} by age ({had})"


class CountTests:
    """Counts have three rows: observed, nominal (Σ n·P), and expected, which may be simulated."""

    def __init__(self, draw: str):
        self.simulated = draw == "without_replacement"
        self.tight = draw == "stratified"
        """Whether each item's count is as steady as strata make it."""
        self.adaptive = False
        self.batches = 0
        self._items = np.zeros((3, 0))
        self._groups = np.zeros((3, len(GROUPS)))

    def add(self, oracle: Oracle, chances: Floats, counts: Floats, batches: int) -> None:
        """`counts` has the three rows by slot; `chances` are those before the first batch."""
        if self._items.shape[1] < oracle.added:
            self._items = np.pad(self._items, ((0, 0), (0, oracle.added)))
        self._items[:, oracle.items[: oracle.size]] += counts
        self._groups += np.einsum("rs,gs->rg", counts, _groups(oracle, chances))
        self.batches += batches

    def by_slot(self, oracle: Oracle) -> Floats:
        return self._items[0, oracle.items[: oracle.size]]

    def evidence(
        self, oracle: Oracle, draws_check: str, reach_check: str, situation: str
    ) -> Iterator[Evidence]:
        items = np.flatnonzero(self._items[1] > 0)
        if not len(items):
            return
        observed, nominal, expected = self._items[:, items]
        counts = Counts(situation, expected, observed)
        draws = observed.sum()
        margin = ADAPTIVE_MARGIN if self.adaptive else 1

        def found(check: str, text: str, p: float) -> Evidence:
            return Evidence(check, f"{text} ({situation})", min(float(p), 1.0), counts)

        def times(seen: float, due: float) -> str:
            drawn = "once" if seen == 1 else f"{seen:,.0f} times"
            return f"drawn {drawn} where {due:{',.0f' if due > 10 else '.2g'}} are expected"

        missed = np.where(observed == 0, nominal - statistics.ROUNDING * draws, 0)
        worst = int(missed.argmax())
        due = expected[worst] if expected[worst] > 1 else nominal[worst]
        text = f"{name_item(oracle, items[worst])} is never drawn, where {due:,.0f} are expected"
        if (others := int((missed > 10).sum()) - 1) > 0:
            text += f"; nor {'is 1 other' if others == 1 else f'are {others:,} others'}"
        yield found(reach_check, text, len(items) * np.exp(-missed[worst]))
        if not self.adaptive and len(items) > 100:
            yield found(reach_check, *self._starved(observed, nominal, items))

        seen, _, due = self._groups
        p = self._tails(seen, due, draws) * margin
        # Tails that underflow to 0 are told apart by the size of the gap.
        worst = int(np.lexsort((-np.abs(np.sqrt(seen) - np.sqrt(due)), p))[0])
        text = f"{GROUPS[worst]} {times(seen[worst], due[worst])}"
        of_group = found(draws_check, text, len(GROUPS) * p[worst])

        # Only the furthest few can hold the smallest p, and exact tails are slow.
        far = np.argsort(-np.abs(np.sqrt(observed) - np.sqrt(expected)))[:64]
        p = self._tails(observed[far], expected[far], draws) * margin
        if self.tight:
            gaps = observed - expected
            far = np.append(far, np.abs(gaps).argmax())
            p = 2 * np.append(p, statistics.stratified(gaps[far[-1]], self.batches, draws))
        worst = far[p.argmin()]
        text = f"{name_item(oracle, items[worst])} is {times(observed[worst], expected[worst])}"
        of_item = found(draws_check, text, len(items) * p.min())
        yield from sorted([of_group, of_item], key=lambda evidence: evidence.p or 0)

        if not self.adaptive:
            cells = statistics.pool(nominal)
            seen, due = statistics.pooled(cells, observed), statistics.pooled(cells, expected)
            fit = (
                statistics.same_counts(seen, TWINS * due, 1 / (1 + TWINS))
                if self.simulated
                else statistics.goodness_of_fit(seen, due)
            )
            moved = np.abs(seen - due).sum() / (2 * draws)
            text = f"counts differ from the expected ones beyond chance, by {moved:.1%} of draws"
            yield found(draws_check, text, fit)

    def _tails(self, observed: Floats, expected: Floats, draws: float) -> Floats:
        if self.simulated:
            return statistics.binomial(observed, observed + TWINS * expected, 1 / (1 + TWINS))
        return statistics.binomial(observed, draws, expected / draws)

    @staticmethod
    def _starved(observed: Floats, nominal: Floats, items: Ints) -> tuple[str, float]:
        """Rounding starves many small items a little, so count those that were never seen."""
        small = nominal <= nominal.mean()
        newer = items > np.median(items)
        parts = {
            "items": np.ones(len(items), bool),
            "small items in the older half": small & ~newer,
            "small items in the newer half": small & newer,
        }
        results = []
        for name, part in parts.items():
            if part.any():
                unseen, due = observed[part] == 0, nominal[part]
                text = (
                    f"{unseen.mean():.1%} of the {name} are never drawn, "
                    f"where {np.exp(-due).mean():.1%} is expected"
                )
                results.append((text, len(parts) * statistics.too_many_unseen(unseen.sum(), due)))
        return min(results, key=lambda result: result[1])


def _log_bases(oracle: Oracle) -> Floats | None:
    """The logarithm of what α is the exponent of, where the mass is a plain power."""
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
    for _ in range(_ITERATIONS):
        left = np.exp(-t * chances)
        t += (n - (1 - left).sum()) / max(chances @ left, 1e-300)
    return -np.expm1(-t * chances)


def fit_alpha(oracle: Oracle, tests: CountTests) -> tuple[str, Guesses] | None:
    """The maximum-likelihood α, if it is not the claimed one and does fit the counts."""
    bases = _log_bases(oracle)
    observed = tests.by_slot(oracle)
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
    for _ in range(_ITERATIONS):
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


MIN_BATCHES = 30
_DENSE_CELLS = 1 << 22


def _repeats(batches: Ints) -> Floats:
    return (np.diff(batches) == 0).sum(axis=1, dtype=np.float64)


def _neighbours(batches: Ints) -> Floats:
    return (np.diff(batches) == 1).sum(axis=1, dtype=np.float64)


def _shared(first: Ints, second: Ints) -> Floats:
    """How many distinct items each pair of sorted rows has in common."""
    both = np.sort(np.hstack([first, second]))
    return _repeats(both) - _repeats(first) - _repeats(second)


class BatchTests:
    """Collects the free draws of batches from one state of the buffer."""

    def __init__(self) -> None:
        self._drawn: list[Ints] = []
        self._simulated: list[Ints] = []
        self._lowest: Floats | float = np.inf
        self._highest: Floats | float = -np.inf
        self._allowed = self._likeliest = 0.0

    def add(self, distribution: Distribution, slots: Ints, simulated: Ints | None) -> None:
        """Stratified batches come without `simulated` ones: they have exact bounds."""
        batches, n = slots.shape
        chances = distribution.free_chances
        self._drawn.append(slots)
        self._likeliest = max(self._likeliest, float(chances.max()))
        if simulated is not None:
            self._simulated.append(simulated)
        elif batches * len(chances) <= _DENSE_CELLS:
            cells = (slots + len(chances) * np.arange(batches)[:, None]).ravel()
            counts = np.bincount(cells, minlength=batches * len(chances)).reshape(batches, -1)
            self._lowest = np.minimum(self._lowest, counts.min(axis=0) - n * chances)
            self._highest = np.maximum(self._highest, counts.max(axis=0) - n * chances)
            # Strata keep a count within 2 of n·P. A mixture may toss a coin for each draw.
            coins = distribution.plan.uniform * n * self._likeliest
            self._allowed = max(self._allowed, 4.01 + (8 + 12 * math.sqrt(coins) if coins else 0))

    def unstratified(self) -> str | None:
        swing = float(np.max(self._highest - self._lowest))
        if swing <= self._allowed:
            return None
        return (
            f"batches are not stratified: one item's count swings by {swing:.0f} from batch to "
            f"batch, where strata allow under {self._allowed:.0f}"
        )

    def tests(self, draw: str, items: Ints) -> Iterator[tuple[str, float]]:
        """Pairs of a finding and its p-value. `items` gives the item in each slot."""
        if len({slots.shape[1] for slots in self._drawn}) != 1:
            return
        drawn = np.sort(items[np.concatenate(self._drawn)])
        if len(drawn) < MIN_BATCHES:
            return
        yield self._recurring(drawn, draw)
        if len(self._drawn) == 1:
            yield self._serial(drawn)
        if self._simulated and drawn.shape[1] > 1:
            yield self._against(drawn, np.sort(items[np.concatenate(self._simulated)]), draw)

    def _recurring(self, drawn: Ints, draw: str) -> tuple[str, float]:
        batches, n = drawn.shape
        distinct = len({row.tobytes() for row in drawn})
        # No batch is likelier than (n · largest P)^n, under strata or independent draws.
        each = n * self._likeliest
        if draw == "without_replacement":
            each = each / (1 - each) if each < 0.5 else 1
        p = 1.0 if distinct == batches or each >= 1 else batches**2 / 2 * each**n
        return f"whole batches recur: {batches:,} calls gave {distinct:,} different ones", p

    @staticmethod
    def _serial(drawn: Ints) -> tuple[str, float]:
        """Independent batches overlap with the next as much as with a distant one."""
        third = len(drawn) // 3
        first, far = drawn[: 2 * third : 2], drawn[2 * third : 3 * third]
        near, distant = _shared(first, drawn[1 : 2 * third : 2]), _shared(first, far)
        text = (
            f"batches depend on each other: one shares {near.mean():.2f} items with the next "
            f"and {distant.mean():.2f} with a distant one"
        )
        return text, statistics.symmetric(near - distant)

    @staticmethod
    def _against(drawn: Ints, simulated: Ints, draw: str) -> tuple[str, float]:
        centre = (drawn.mean() + simulated.mean()) / 2
        measures = {
            "repeated items": _repeats,
            "pairs of items that were added one after the other": _neighbours,
            "as the distance of its mean age from the usual": lambda rows: np.abs(
                rows.mean(axis=1) - centre
            ),
        }
        results = []
        for name, measure in measures.items():
            seen, due = measure(drawn), measure(simulated)
            text = f"a batch has {seen.mean():.3g} {name}, where {draw} draws have {due.mean():.3g}"
            results.append((text, len(measures) * statistics.symmetric(seen - due)))
        return min(results, key=lambda result: result[1])
