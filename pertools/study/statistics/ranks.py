"""Rank tests of whether one arm's runs tend to beat another's.

Two tests must agree. A permutation test is exact when the arms are alike, whatever the scores'
distribution, but takes a difference in spread for one in centre. Brunner and Munzel's test allows
for the spread, but only approximately. Neither draws random numbers, so a p-value can be as small
as the seeds allow.

Each function takes a pair of arrays for every stratum, in which a higher score is better.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from scipy import special

from pertools.support.bootstrap import Floats

Sides = Sequence[tuple[Floats, Floats]]
# A permutation distribution that takes more additions than this is taken as normal.
EXACT_WORK = 2e7
EXACT_PAIRS = 2500


def smallest_p(seeds: Sequence[int]) -> float:
    """The p-value of winning every pair of unpaired runs, with these seeds in each stratum."""
    return 2 * math.exp(-sum(math.lgamma(2 * n + 1) - 2 * math.lgamma(n + 1) for n in seeds))


def unpaired(sides: Sides) -> tuple[float, float]:
    """The probability that a run of the first arm wins, and the two-sided p-value of one half."""
    wins = [(_beaten(x, y) / len(y), _beaten(y, x) / len(x)) for x, y in sides]
    probability = float(np.mean([ours.mean() for ours, _ in wins]))
    lead = len(sides) * (probability - 0.5)
    samples = [sample for pair in wins for sample in pair if len(sample) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    freedoms = np.array([len(sample) - 1 for sample in samples])
    studentized = _t_test(lead, variances, freedoms)
    # A few runs may all fall on one side by their own spread, however many the other arm has.
    floor = smallest_p([min(len(x), len(y)) for x, y in sides])
    return probability, min(1.0, max(_shuffled(sides, lead), studentized, floor))


def paired(sides: Sides, seeds: Sequence[Floats]) -> tuple[float, float]:
    """The share of seeds that the first arm wins, and the two-sided p-value of one half.

    `seeds` numbers each stratum's pairs from 0. A seed's pairs in all strata are swapped together.
    """
    signs = [(x > y).astype(float) - (x < y) for x, y in sides]
    probability = 0.5 + float(np.mean([sign.mean() for sign in signs])) / 2
    seed = np.concatenate(seeds).astype(np.int64)

    def by_seed(parts: list[Floats]) -> Floats:
        return np.bincount(seed, np.concatenate(parts))[np.unique(seed)].astype(float)

    gaps = by_seed([_beaten(x, np.r_[x, y]) - _beaten(y, np.r_[x, y]) for x, y in sides])
    if gaps.sum() * (probability - 0.5) <= 0:
        return probability, 1.0
    leads = by_seed([_beaten(x, y) - _beaten(y, x) for x, y in sides])
    count = len(leads)
    variance = leads.var(ddof=1) / count if count > 1 else 0.0
    studentized = _t_test(leads.mean() / 2, np.array([variance]), np.array([count - 1]))
    # The sign test allows for any spread too, and sees a small gain that every seed shows.
    return probability, min(1.0, max(_swapped(gaps), min(studentized, _swapped(by_seed(signs)))))


def _beaten(x: Floats, y: Floats) -> Floats:
    """For each of `x`, how many of `y` lie below it. A tie counts half."""
    y = np.sort(y)
    return (np.searchsorted(y, x, "left") + np.searchsorted(y, x, "right")) / 2


def _t_test(lead: float, variances: Floats, freedoms: Floats) -> float:
    """Brunner and Munzel's test, from the parts of the lead's variance.

    Without any variance, as when the arms do not overlap, the permutation test decides alone.
    """
    total = variances.sum()
    if total == 0:
        return 0.0
    freedom = total**2 / (variances**2 / freedoms).sum()
    return float(2 * special.stdtr(freedom, -abs(lead) / math.sqrt(total)))


def _normal(lead: float, variance: float) -> float:
    return math.erfc(max(lead, 0) / math.sqrt(2 * variance)) if variance else 1.0


def _swapped(gaps: Floats) -> float:
    """The chance of a sum as far from 0, were each of these multiples of ½ given a random sign."""
    halves = np.rint(2 * gaps[gaps != 0]).astype(np.int64)
    if not len(halves):
        return 1.0
    steps = halves // np.gcd.reduce(halves)
    total = int(np.abs(steps).sum())
    lead = abs(int(steps.sum()))
    if total * len(steps) > EXACT_WORK:
        return _normal(lead - 1, float(np.square(steps, dtype=float).sum()))
    # The chance of each sum of the steps that go against the lead, up to the observed one.
    chances = np.zeros((total - lead) // 2 + 1)
    chances[0] = 1
    for step in np.abs(steps).tolist():
        chances[step:] += chances[:-step]
        chances /= 2
    return float(2 * chances.sum())


def _shuffled(sides: Sides, lead: float) -> float:
    """The chance of a `lead` as large, were each stratum's runs dealt to the arms at random."""
    ranks = [_beaten(np.r_[x, y], np.r_[x, y]) for x, y in sides]
    pairs = np.array([len(x) * len(y) for x, y in sides])
    if len(set(pairs)) > 1 or pairs.sum() > EXACT_PAIRS:
        variance = sum(r.var(ddof=1) / (len(r) * n) for r, n in zip(ranks, pairs, strict=True))
        return _normal(abs(lead) - 0.5 / pairs.max(), variance)
    each = (
        _chances_of_wins(tuple(np.unique(r, return_counts=True)[1].tolist()), len(x))
        for r, (x, _) in zip(ranks, sides, strict=True)
    )
    chances = reduce(np.convolve, each)
    distance = np.abs(np.arange(len(chances)) - pairs.sum())
    return float(chances[distance >= round(2 * abs(lead) * pairs[0])].sum())


@lru_cache(maxsize=256)
def _chances_of_wins(ties: tuple[int, ...], ours: int) -> Floats:
    """The distribution of twice Mann and Whitney's U, for groups of tied scores of these sizes."""
    theirs = sum(ties) - ours
    if ours > theirs:
        return _chances_of_wins(ties, theirs)[::-1]
    width = 2 * ours * theirs + 1
    # By how many of the runs so far are ours, and twice the pairs that those have won.
    ways = np.zeros((ours + 1, width))
    ways[0, 0] = 1
    dealt = 0
    for size in ties:
        before = ways
        ways = np.zeros_like(before)
        for had in range(max(0, dealt - theirs), min(ours, dealt) + 1):
            for new in range(max(0, dealt + size - had - theirs), min(size, ours - had) + 1):
                won = new * (2 * (dealt - had) + size - new)
                ways[had + new, won:] += float(math.comb(size, new)) * before[had, : width - won]
        dealt += size
    return ways[ours] / ways[ours].sum()
