"""The p-values behind the checks. Each is exact or errs towards passing, unless it says so."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from pertools.auditing.oracle import Floats, Ints

# Below this expected count, the far tail of a G statistic is no longer that of a chi-square.
POOLED_CELL = 30
# How far float32 rounding may move an item's probability.
ROUNDING = 5e-7


def binomial(hits: ArrayLike, trials: ArrayLike, share: ArrayLike) -> Floats:
    """Two-sided tails. They also bound independent draws whose chances differ, such as strata."""
    hits, trials = np.asarray(hits, np.float64), np.asarray(trials, np.float64)
    high, low = np.clip(np.add(share, ROUNDING), 0, 1), np.clip(np.subtract(share, ROUNDING), 0, 1)
    misses = trials - hits
    above = np.where(hits > 0, special.betainc(np.maximum(hits, 1), misses + 1, high), 1)
    below = np.where(misses > 0, special.betaincc(hits + 1, np.maximum(misses, 1), low), 1)
    return np.minimum(2 * np.minimum(above, below), 1)


def stratified(gaps: Floats, batches: int, draws: int) -> Floats:
    """Hoeffding's bound: of a stratified batch, only an item's two edge strata are chance."""
    beyond = np.maximum(np.abs(gaps) - 2 * ROUNDING * draws, 0)
    return np.minimum(2 * np.exp(-(beyond**2) / batches), 1)


def pool(expected: Floats) -> Ints:
    """A cell for each item, such that sparse items share one with their like."""
    order = expected.argsort(kind="stable")
    running = expected[order].cumsum()
    sparse = int(expected[order].searchsorted(POOLED_CELL))
    # Each sparse item adds under POOLED_CELL, so cuts twice as far apart leave no cell short.
    ordered = np.arange(len(order)) - sparse
    if sparse:
        whole = int(running[sparse - 1] // (2 * POOLED_CELL))
        ordered += whole
        ordered[:sparse] = np.minimum(running[:sparse] // (2 * POOLED_CELL), max(whole - 1, 0))
    cells = np.empty_like(ordered)
    cells[order] = ordered
    return cells


def goodness_of_fit(observed: Floats, expected: Floats) -> float:
    """The G test of counts, which it pools (asymptotic)."""
    cells = pool(expected)
    gaps = special.kl_div(np.bincount(cells, observed), np.bincount(cells, expected))
    return float(special.chdtrc(len(gaps) - 1, 2 * gaps.sum())) if len(gaps) > 1 else 1.0


def same_counts(observed: Floats, simulated: Floats, share: float, cells: Ints) -> float:
    """The G test that `observed` is `share` of both counts in every cell (asymptotic)."""
    seen, twins = np.bincount(cells, observed), np.bincount(cells, simulated)
    both = seen + twins
    gap = special.kl_div(seen, share * both) + special.kl_div(twins, (1 - share) * both)
    return float(special.chdtrc(len(both), 2 * gap.sum()))


def symmetric(differences: Floats) -> float:
    """That each difference is as likely as its negative (the normal limit of a sign-flip test)."""
    scale = math.sqrt(float(np.square(differences).sum()))
    return float(2 * special.ndtr(-abs(differences.sum()) / scale)) if scale else 1.0


def bernstein(gap: float, variance: float, reach: float) -> float:
    """That a sum of centred terms, each within `reach` of 0, is `gap` from 0 or further."""
    spread = 2 * (variance + reach * abs(gap) / 3)
    return min(1.0, 2 * math.exp(-(gap**2) / spread)) if spread else 1.0
