"""Which arms differ from their baselines, at an error rate that holds for all of them at once."""

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pertools.study.statistics import ranks
from pertools.study.statistics.runs import (
    Baselines,
    Names,
    checked,
    chunks,
    codes_of,
    failed_as_worst,
    listed,
    one_run_a_seed,
    pairs,
    with_settings,
)
from pertools.support.bootstrap import CONFIDENCE, RESAMPLES, Floats, iqm, percentile_interval
from pertools.support.checks import real_number, whole_number

COLUMNS = [
    "baseline", "difference", "low", "high", "verdict", "probability", "statistic",
    "mean_difference", "p_value", "level", "paired", "seeds", "failed",
]  # fmt: skip
# On normal scores, a run tells the rank tests about this much of what it tells a t-test. As the
# seed explains more of a score, ranks keep only a pair's sign, which tells less.
EFFICIENCY = 0.9
SIGN_EFFICIENCY = 0.58
MOST_SEEDS = 10**9


@dataclass(frozen=True)
class _Comparison:
    """An arm and its baseline: in each stratum, the positions of their runs in order of seed."""

    baseline: Any
    sides: list[list[Any]]
    seed: Any

    @cached_property
    def shared(self) -> list[list[Any]] | None:
        """`sides` without the baseline's further seeds, or None if it lacks one of the arm's."""
        kept = [[x, y[np.isin(self.seed[y], self.seed[x])]] for x, y in self.sides]
        return kept if all(len(x) == len(y) for x, y in kept) else None

    def is_paired(self, level: float) -> bool:
        seeds = {seed for x, _ in self.sides for seed in self.seed[x].tolist()}
        return self.shared is not None and _can_pair(len(seeds), level)


def _can_pair(seeds: int, level: float) -> bool:
    return 2.0 ** (1 - seeds) <= level / 4


def differences(
    runs: pd.DataFrame,
    baseline: Baselines,
    *,
    by: str = "arm",
    strata: Names = (),
    ratio: bool = False,
    higher_is_better: bool = True,
    confidence: float = CONFIDENCE,
    comparisons: int | None = None,
    looks: int = 1,
    resamples: int = RESAMPLES,
) -> pd.DataFrame:
    """A row per arm and baseline: the `probability` that the arm wins, and a `verdict`.

    The verdict is "better" or "worse" if the `p_value` of a rank test is at most the row's `level`,
    and else "unclear". The level is 1 − `confidence`, shared among all rows and looks. Runs are
    `paired` if the baseline has all of the arm's n `seeds` and 2^(1−n) is at most a quarter of the
    level. Only those seeds then count, and `probability` is the share of them that the arm wins.
    Ties count half, and strata count equally.

    `difference` is that of the IQMs, or of the means if the scores take two values or the IQMs are
    equal; `statistic` says which. `low` and `high` are a bootstrap interval for that row alone,
    and do not decide the verdict. `mean_difference` is always that of the means.

    A `failed` run loses to every finished one, and a verdict must also hold without such runs. An
    arm without a finished run is in no row.

    >>> import pandas as pd
    >>> runs = pd.DataFrame({"arm": ["a", "b"] * 5, "seed": range(10), "score": [0, 7] * 5})
    >>> differences(runs, "a")[["probability", "difference", "verdict"]].values.tolist()
    [[1.0, 7.0, 'better']]

    Args:
        strata: Columns, such as `"task"`, within which runs are compared. Normalise first.
        ratio: Divide instead of subtracting. `difference` is then a ratio, which the column
            `ratio` repeats. Default False.
        confidence: The chance that no verdict is false, and each interval's level. Default 0.95.
        resamples: Bootstrap resamples, or 0 for no intervals. Default 2,000.
    """
    strata = listed(strata)
    runs = checked(runs, [by, *strata], confidence, resamples or 1)
    if ratio and (runs["score"] <= 0).any():
        raise ValueError("ratio=True needs scores above 0")
    compared = _comparisons(runs, baseline, by, strata)
    level = _level(confidence, len(compared), comparisons, looks)
    scores = runs["score"].to_numpy()
    failed = np.isnan(scores)
    merit = np.where(failed, -np.inf, scores if higher_is_better else -scores)
    if failed.any():
        scores = failed_as_worst(runs, [by], strata, higher_is_better)
    rows = []
    for comparison in compared:
        paired = comparison.is_paired(level)
        # An arm that was stopped early keeps the verdict that it had then.
        sides = (comparison.shared if paired or looks > 1 else None) or comparison.sides
        seed = comparison.seed if paired else None
        probability, p_value = _test(merit, sides, seed)
        failures = sum(int(failed[side].sum()) for both in sides for side in both)
        if failures:
            without, p_without = _test(merit, _finished(sides, failed, paired), seed)
            p_value = max(p_value, p_without) if (without > 0.5) == (probability > 0.5) else 1.0
        verdict = "unclear" if p_value > level else "better" if probability > 0.5 else "worse"
        rows.append(
            _effect(scores, sides, seed, ratio, confidence, resamples)
            | {"baseline": comparison.baseline, "verdict": verdict, "probability": probability}
            | {"p_value": p_value, "level": level, "paired": paired, "failed": failures}
            | {"seeds": min(len(side) for both in sides for side in both)}
        )
    table = pd.DataFrame(rows, columns=COLUMNS)
    if ratio:
        table.insert(len(COLUMNS), "ratio", table["difference"])
    return with_settings(table, runs, [by], [c.sides[0][0][0] for c in compared])


def _comparisons(
    runs: pd.DataFrame, baseline: Baselines, by: str, strata: list[str]
) -> list[_Comparison]:
    one_run_a_seed(runs, [by, *strata])
    finished = runs["score"].notna().to_numpy()
    seed = codes_of(runs, ["seed"], sort=True)
    found = []
    for other, ours, theirs, sides in pairs(runs, baseline, by, strata):
        if finished[ours].any() and finished[theirs].any():
            ordered = [
                [side[np.argsort(seed[side])] for side in both]
                for both in sides
                if finished[np.concatenate(both)].any()
            ]
            found.append(_Comparison(other, ordered, seed))
    return found


def _level(confidence: float, rows: int, comparisons: int | None, looks: int) -> float:
    if comparisons is not None:
        rows = whole_number("comparisons", comparisons, rows)
    # Rounded, since 1 − 0.95 is not quite 0.05.
    return round(1 - confidence, 15) / (max(rows, 1) * whole_number("looks", looks, 1))


def _finished(sides: list[list[Any]], failed: Any, paired: bool) -> list[list[Any]]:
    kept = [
        [side[~(failed[x] | failed[y] if paired else failed[side])] for side in (x, y)]
        for x, y in sides
    ]
    return [[x, y] for x, y in kept if len(x) and len(y)]


def _test(merit: Floats, sides: list[list[Any]], seed: Any) -> tuple[float, float]:
    """The probability and its p-value. `seed` numbers every run's seed, if runs are paired."""
    if not sides:
        return 0.5, 1.0
    scores = [(merit[x], merit[y]) for x, y in sides]
    if seed is None:
        return ranks.unpaired(scores)
    return ranks.paired(scores, [seed[x] for x, _ in sides])


def _effect(
    scores: Floats,
    sides: list[list[Any]],
    seed: Any,
    ratio: bool,
    confidence: float,
    resamples: int,
) -> dict[str, Any]:
    ours, theirs = (scores[np.concatenate(side)] for side in zip(*sides, strict=True))
    two_values = len(np.unique(np.r_[ours, theirs])) <= 2
    by_mean = two_values or math.isclose(iqm(ours), iqm(theirs), rel_tol=1e-12)
    apart = np.divide if ratio else np.subtract

    def estimate(values: Floats) -> Floats:
        return values.mean(axis=-1) if by_mean else iqm(values)

    low = high = np.nan
    fewest = min(len(ours), len(theirs)) - len(sides) + 1
    if resamples and fewest > 1:
        random = np.random.default_rng(0)
        estimates = [
            apart(*(estimate(scores[drawn]) for drawn in _resampled(sides, seed, count, random)))
            for count in chunks(resamples, len(ours) + len(theirs))
        ]
        # Percentile intervals run narrow with few seeds, so they are widened as Student's t is.
        reach = special.stdtrit(fewest - 1, (1 + confidence) / 2) * math.sqrt(fewest / (fewest - 1))
        low, high = percentile_interval(np.concatenate(estimates), 2 * special.ndtr(reach) - 1)
    return {
        "difference": float(apart(estimate(ours), estimate(theirs))),
        "low": low,
        "high": high,
        "statistic": "mean" if by_mean else "iqm",
        "mean_difference": float(apart(ours.mean(), theirs.mean())),
    }


def _resampled(
    sides: list[list[Any]], seed: Any, count: int, random: np.random.Generator
) -> list[Any]:
    """For the arm and for the baseline, `count` rows of positions, drawn within each stratum."""
    if seed is None:
        drawn = [[random.choice(side, (count, len(side))) for side in both] for both in sides]
    else:
        # Strata that have the same seeds draw the same of them.
        seeds = [seed[x].tobytes() for x, _ in sides]
        sizes = {key: len(x) for key, (x, _) in zip(seeds, sides, strict=True)}
        picks = {key: random.integers(size, size=(count, size)) for key, size in sizes.items()}
        drawn = [[x[picks[key]], y[picks[key]]] for key, (x, y) in zip(seeds, sides, strict=True)]
    return [np.hstack(side) for side in zip(*drawn, strict=True)]


def fewest_seeds(level: float, strata: int = 1) -> int:
    """With fewer seeds than this, no scores give a verdict."""
    return next(n for n in itertools.count(1) if ranks.smallest_p([n] * strata) <= level)


def seeds_needed(
    runs: pd.DataFrame,
    baseline: Baselines,
    difference: float | Mapping[Any, float],
    power: float = 0.8,
    *,
    by: str = "arm",
    strata: Names = (),
    confidence: float = CONFIDENCE,
    comparisons: int | None = None,
    looks: int = 1,
) -> pd.DataFrame:
    """A row per arm: the `seeds` in all that it and its baseline each need to show a difference.

    `runs` is a pilot study, whose finished runs give the spread. The count is for normal scores of
    that spread, at the row's `level` in `differences`, and is as uncertain as the pilot is small.

    >>> import pandas as pd
    >>> runs = pd.DataFrame({"arm": list("aaabbb"), "seed": range(6), "score": [1, 2, 3] * 2})
    >>> seeds_needed(runs, "a", difference=1)["seeds"].item()
    19

    Args:
        difference: The shift to detect, in the score's units, or a mapping with one for each arm.
        power: The chance of a verdict if the shift is real. Default 0.8.
        strata: Columns, such as `"task"`, within which runs are compared. Normalise first.
        confidence: The chance that no verdict is false. Default 0.95.
    """
    strata = listed(strata)
    runs = checked(runs, [by, *strata], confidence)
    if not 0 < real_number("power", power) < 1 or confidence == 1:
        raise ValueError("power and confidence must lie between 0 and 1, such as 0.8 and 0.95")
    compared = _comparisons(runs, baseline, by, strata)
    level = _level(confidence, len(compared), comparisons, looks)
    scores = runs["score"].to_numpy()
    rows = []
    for comparison in compared:
        arm = runs[by].iloc[comparison.sides[0][0][0]]
        shift = difference.get(arm) if isinstance(difference, Mapping) else difference
        if real_number(f"the difference for {arm}", shift, -math.inf) == 0:
            raise ValueError("no number of seeds detects a difference of 0: give the least of note")
        needed = _seeds_for(comparison, scores, abs(shift or 0), level, power)
        if needed is None:
            raise ValueError(
                f"{arm} and {comparison.baseline} each need 2 finished runs to show their spread"
            )
        rows.append((comparison.baseline, needed, level))
    table = pd.DataFrame(rows, columns=["baseline", "seeds", "level"])
    return with_settings(table, runs, [by], [c.sides[0][0][0] for c in compared])


def _seeds_for(
    comparison: _Comparison, scores: Floats, shift: float, level: float, power: float
) -> int | None:
    failed = np.isnan(scores)
    apart = _finished(comparison.sides, failed, paired=False)
    variances = [
        scores[x].var(ddof=1) + scores[y].var(ddof=1) for x, y in apart if min(len(x), len(y)) > 1
    ]
    if not variances:
        return None
    together = _finished(comparison.shared or [], failed, paired=True)
    of_pairs = [(scores[x] - scores[y]).var(ddof=1) for x, y in together if len(x) > 1]
    strata = len(comparison.sides)
    unpaired = float(np.mean(variances))
    within = float(np.mean(of_pairs or variances))
    left = min(1, math.sqrt(within / unpaired)) if unpaired else 1
    efficiency = np.interp(left, [0.05, 0.6], [SIGN_EFFICIENCY, EFFICIENCY])

    def is_enough(seeds: int) -> bool:
        paired = bool(of_pairs) and _can_pair(seeds, level)
        variance = (
            within / (efficiency * (seeds - 1)) if paired else unpaired / (EFFICIENCY * seeds)
        )
        freedom = seeds - 1 if paired else 2 * strata * (seeds - 1)
        critical = -special.stdtrit(freedom, level / 2)
        # The normal approximation of a noncentral t.
        margin = special.ndtri(power) * math.sqrt(1 + critical**2 / (2 * freedom))
        return bool(shift >= (critical + margin) * math.sqrt(variance / strata))

    counts = range(max(2, fewest_seeds(level, strata)), MOST_SEEDS)
    return counts.start + bisect.bisect_left(counts, True, key=is_enough)
