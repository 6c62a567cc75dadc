"""Tests of the draws from one phase: each item's count, and how the draws of a batch relate."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, softmax

from pertools.auditing import statistics
from pertools.auditing.oracle import Distribution, Floats, Ints, Oracle
from pertools.auditing.report import Counts, Evidence
from pertools.schemes import RankBased, Schedule, Scheme, Uniform
from pertools.schemes.base import replaces

Guesses = list[tuple[str, float]]
Finding = tuple[str, float]  # what was seen, and its p-value
# Draws without replacement have no closed form, so each batch is compared with simulated ones.
TWINS = 2
# Widens p-values where earlier draws change the distribution, so that counts are not binomial.
ADAPTIVE_MARGIN = 10
MIN_BATCHES = 30
_DENSE_CELLS = 1 << 22
_CUTS = np.array([1e-5, 1e-3, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9])
GROUPS = (
    "the newest item is",
    "the oldest item is",
    "items that have had no error yet are",
    "the items of the last update are",
    "items with a negative error are",
    "the items that were just drawn or added are",
    "items with one draw left are",
    *(f"the least likely items (up to {100 * cut:g}% of the mass) are" for cut in _CUTS),
    *(f"the oldest items (up to {100 * cut:g}% of the mass) are" for cut in _CUTS),
)


def groups(oracle: Oracle, chances: Floats) -> NDArray[np.bool_]:
    """A row for each of GROUPS. They are fixed before the draws that they count."""
    size = oracle.size
    masks = np.zeros((len(GROUPS), size), bool)
    by_age = oracle.items[:size].argsort()
    errors = oracle.errors[:size]
    masks[0, by_age[-1]] = masks[1, by_age[0]] = True
    masks[2:5] = np.isnan(errors), oracle.just_updated[:size], errors < 0
    masks[5:7] = oracle.staleness() == 0, oracle.draws_left() == 1
    for row, order in ((7, chances.argsort(kind="stable")), (7 + len(_CUTS), by_age)):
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

    def add(self, oracle: Oracle, masks: NDArray[np.bool_], counts: Floats, batches: int) -> None:
        """`counts` has the three rows by slot, and `masks` the `groups` before the first batch."""
        if self._items.shape[1] < oracle.added:
            self._items = np.pad(self._items, ((0, 0), (0, oracle.added)))
        self._items[:, oracle.items[: oracle.size]] += counts
        self._groups += np.einsum("rs,gs->rg", counts, masks)
        self.batches += batches

    def evidence(self, oracle: Oracle, situation: str) -> Iterator[Evidence]:
        items = np.flatnonzero(self._items[1] > 0)
        if not len(items):
            return
        observed, nominal, expected = self._items[:, items]
        found = partial(Evidence, counts=Counts(situation, expected, observed))
        draws = observed.sum()
        margin = ADAPTIVE_MARGIN if self.adaptive else 1

        def times(seen: float, due: float) -> str:
            drawn = "once" if seen == 1 else f"{seen:,.0f} times"
            return f"drawn {drawn} where {due:{',.0f' if due > 10 else '.2g'}} are expected"

        missed = np.where(observed == 0, nominal - statistics.ROUNDING * draws, 0)
        worst = int(missed.argmax())
        due = expected[worst] if expected[worst] > 1 else nominal[worst]
        text = f"{name_item(oracle, items[worst])} is never drawn, where {due:,.0f} are expected"
        if (others := int((missed > 10).sum()) - 1) > 0:
            text += f"; likewise {others:,} more"
        yield found("reachable", text, len(items) * np.exp(-missed[worst]))
        if not self.adaptive and len(items) > 100:
            yield found("reachable", *_strongest(*_starved(observed, nominal, items)))

        seen, _, due = self._groups
        p = self._tails(seen, due, draws) * margin
        # Tails that underflow to 0 are told apart by the size of the gap.
        worst = int(np.lexsort((-np.abs(np.sqrt(seen) - np.sqrt(due)), p))[0])
        text = f"{GROUPS[worst]} {times(seen[worst], due[worst])}"
        of_group = found("draws", text, len(GROUPS) * p[worst])

        # Only the furthest few can hold the smallest p, and exact tails are slow.
        far = np.argsort(-np.abs(np.sqrt(observed) - np.sqrt(expected)))[:64]
        p = self._tails(observed[far], expected[far], draws) * margin
        if self.tight:
            gaps = observed - expected
            far = np.append(far, np.abs(gaps).argmax())
            p = 2 * np.append(p, statistics.stratified(gaps[far[-1]], self.batches, draws))
        worst = far[p.argmin()]
        text = f"{name_item(oracle, items[worst])} is {times(observed[worst], expected[worst])}"
        of_item = found("draws", text, len(items) * p.min())
        yield from sorted([of_group, of_item], key=lambda evidence: evidence.p or 0)

        if not self.adaptive:
            if self.simulated:
                cells = statistics.pool(nominal)
                fit = statistics.same_counts(observed, TWINS * expected, 1 / (1 + TWINS), cells)
            else:
                fit = statistics.goodness_of_fit(observed, expected)
            text = "the counts of all items together differ from the expected ones beyond chance"
            yield found("draws", text, fit)

    def _tails(self, observed: Floats, expected: Floats, draws: float) -> Floats:
        if self.simulated:
            return statistics.binomial(observed, observed + TWINS * expected, 1 / (1 + TWINS))
        return statistics.binomial(observed, draws, expected / draws)

    def fit_alpha(self, oracle: Oracle) -> tuple[str, Guesses] | None:
        """The maximum-likelihood α, if it is not the claimed one and does fit the counts."""
        from scipy.optimize import brentq

        bases = None if self.adaptive or self.simulated else _log_bases(oracle)
        if bases is None or np.ptp(bases) < 1e-3 or not 5 <= len(bases) <= 10_000:
            return None
        observed = self._items[0, oracle.items[: oracle.size][oracle.eligible()]]
        claimed = oracle.active.alpha

        def expected(alpha: float) -> Floats:
            return observed.sum() * softmax(alpha * bases)

        try:
            alpha = brentq(lambda a: (observed - expected(a)) @ bases, -4, 4 + 2 * claimed)
        except ValueError:  # No α in that range fits.
            return None
        fitted = expected(alpha)
        information = fitted @ (bases - np.average(bases, weights=fitted)) ** 2
        error = 1 / math.sqrt(information) if information > 0 else math.inf
        if abs(alpha - claimed) < 3 * error or statistics.goodness_of_fit(observed, fitted) < 1e-3:
            return None
        digits = 2 if error >= 0.005 else 3
        shown = f"{alpha:z.{digits}f} ± {max(error, 0.001):.{digits}f}"
        guesses = [("alpha", round(max(alpha, 0), places)) for places in (1, 2)]
        return f"draws follow α = {shown}, not {claimed:g}", guesses


def _strongest(*findings: Finding) -> Finding:
    """Several tests as one, by Bonferroni's correction."""
    text, p = min(findings, key=lambda finding: finding[1])
    return text, len(findings) * p


def _starved(observed: Floats, nominal: Floats, items: Ints) -> Iterator[Finding]:
    """Rounding starves many small items a little, so count those that were never seen."""
    small = nominal <= nominal.mean()
    newer = items > np.median(items)
    parts = {
        "items": np.ones(len(items), bool),
        "small items in the older half": small & ~newer,
        "small items in the newer half": small & newer,
    }
    for name, part in parts.items():
        if part.any():
            unseen = observed[part] == 0
            # Under every kind of draw, an item stays unseen with a chance of at most e^-expected.
            due = np.exp(-nominal[part]).mean()
            text = f"{unseen.mean():.1%} of the {name} are never drawn, where {due:.1%} is expected"
            yield text, bdtrc(unseen.sum() - 1, len(unseen), due)


def _log_bases(oracle: Oracle) -> Floats | None:
    """The logarithm of what α is the exponent of, where the mass is a plain power."""
    scheme = oracle.scheme
    if replaces(scheme, "plan") or isinstance(scheme.alpha, Schedule) or oracle.fade:
        return None
    if scheme.draw == "reweighted":
        return None
    if type(scheme).mass is RankBased.mass:
        return -np.log(oracle.ranks[oracle.eligible()])
    priorities = oracle.priorities[: oracle.size][oracle.eligible()]
    plain = type(scheme).mass in (Scheme.mass, Uniform.mass)
    return np.log(priorities) if plain and priorities.all() else None


def _pairs(batches: Ints, apart: int = 0) -> Floats:
    """How many neighbours in each sorted row are so far apart; by default its repeats."""
    return (np.diff(batches) == apart).sum(axis=1, dtype=np.float64)


def _shared(first: Ints, second: Ints) -> Floats:
    """How many distinct items each pair of sorted rows has in common."""
    return _pairs(np.sort(np.hstack([first, second]))) - _pairs(first) - _pairs(second)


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
        is_same_size = np.shape(self._lowest) in ((), chances.shape)  # Items may be spent.
        self._drawn.append(slots)
        self._likeliest = max(self._likeliest, float(chances.max()))
        if simulated is not None:
            self._simulated.append(simulated)
        elif batches * len(chances) <= _DENSE_CELLS and is_same_size:
            cells = (slots + len(chances) * np.arange(batches)[:, None]).ravel()
            counts = np.bincount(cells, minlength=batches * len(chances)).reshape(batches, -1)
            self._lowest = np.minimum(self._lowest, counts.min(axis=0) - n * chances)
            self._highest = np.maximum(self._highest, counts.max(axis=0) - n * chances)
            # Strata keep a count within 2 of n·P. A mixture may toss a coin for each draw.
            coins = distribution.mixed * n * self._likeliest
            self._allowed = max(self._allowed, 4.01 + (8 + 12 * math.sqrt(coins) if coins else 0))

    def unstratified(self) -> str | None:
        swing = float(np.max(self._highest - self._lowest))
        if swing <= self._allowed:
            return None
        return (
            f"batches are not stratified: one item's count swings by {swing:.0f} from batch to "
            f"batch, where strata allow under {self._allowed:.0f}"
        )

    def tests(self, draw: str, items: Ints) -> Iterator[Finding]:
        """`items` gives the item in each slot."""
        if len({slots.shape[1] for slots in self._drawn}) != 1:
            return
        drawn = np.sort(items[np.concatenate(self._drawn)])
        if len(drawn) < MIN_BATCHES:
            return
        yield self._recurring(drawn, draw)
        if len(self._drawn) == 1:
            yield _serial(drawn)
        if self._simulated and drawn.shape[1] > 1:
            simulated = np.sort(items[np.concatenate(self._simulated)])
            yield _strongest(*_against(drawn, simulated, draw))

    def _recurring(self, drawn: Ints, draw: str) -> Finding:
        batches, n = drawn.shape
        distinct = len({row.tobytes() for row in drawn})
        # No batch is likelier than (n · largest P)^n, under strata or independent draws.
        each = n * self._likeliest
        if draw == "without_replacement":
            each = each / (1 - each) if each < 0.5 else 1
        p = 1.0 if distinct == batches or each >= 1 else batches**2 / 2 * each**n
        return f"whole batches recur: {batches:,} calls gave {distinct:,} different ones", p


def _serial(drawn: Ints) -> Finding:
    """Independent batches overlap with the next as much as with a distant one."""
    third = len(drawn) // 3
    first, far = drawn[: 2 * third : 2], drawn[2 * third : 3 * third]
    near, distant = _shared(first, drawn[1 : 2 * third : 2]), _shared(first, far)
    text = (
        f"batches depend on each other: one shares {near.mean():.2f} items with the next "
        f"and {distant.mean():.2f} with a distant one"
    )
    return text, statistics.symmetric(near - distant)


def _against(drawn: Ints, simulated: Ints, draw: str) -> Iterator[Finding]:
    both = np.vstack([drawn, simulated])
    measures = {
        "repeated items": _pairs(both),
        "pairs of items that were added one after the other": _pairs(both, apart=1),
        "as the distance of its mean age from the usual": np.abs(both.mean(axis=1) - both.mean()),
    }
    for name, values in measures.items():
        seen, due = np.split(values, 2)
        text = f"a batch has {seen.mean():.3g} {name}, where {draw} draws have {due.mean():.3g}"
        yield text, statistics.symmetric(seen - due)
