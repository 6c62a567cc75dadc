"""Estimates with bootstrap intervals: an arm's score, its chance to win, a factor's effect."""

import numpy as np
import pandas as pd

from pertools.plots.text import level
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
    positions,
    same_strata,
    with_settings,
)
from pertools.support.bootstrap import (
    CONFIDENCE,
    RESAMPLES,
    Floats,
    iqm,
    percentile_interval,
)

ENOUGH_SEEDS = 10
"""With fewer, percentile intervals are too narrow to conclude from."""


def summary(
    runs: pd.DataFrame,
    *,
    by: Names = "arm",
    strata: Names = (),
    higher_is_better: bool = True,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per group: the interquartile mean `iqm` of its scores, from `low` to `high`.

    A failed run takes the worst score of its group and stratum. Columns that are constant within
    every group, such as an arm's settings, are carried along, and `ess_fraction` and `weight_mean`
    are averaged. With two strata or more, `median` is that of their means.

    >>> import pandas as pd
    >>> runs = pd.DataFrame({"arm": "a", "seed": range(4), "score": [1, 2, 3, 100]})
    >>> summary(runs)["iqm"].item()
    2.5

    Args:
        by: The column or columns to group by. Default `"arm"`.
    """
    by, strata = listed(by), listed(strata)
    runs = checked(runs, [*by, *strata], confidence, resamples)
    one_run_a_seed(runs, [*by, *strata, "arm", "task"])
    same_strata(runs, by, strata)
    scores = failed_as_worst(runs, by, strata, higher_is_better)
    stratum, seeds = codes_of(runs, strata), codes_of(runs, ["seed"])
    failed = runs["score"].isna().to_numpy()
    unconverged = (runs.get("status", pd.Series("", runs.index)) == "unconverged").to_numpy()
    rows, firsts = [], []
    for members in positions(codes_of(runs, by)):
        scored = members[~np.isnan(scores[members])]
        parts = [np.sort(scores[scored[part]]) for part in positions(stratum[scored])]
        estimate = low = high = mean = median = np.nan
        if parts:
            values = scores[scored]
            estimate, mean = float(iqm(values)), values.mean()
            median = np.median([part.mean() for part in parts] if len(parts) > 1 else values)
        finished = len(np.unique(seeds[members[~failed[members]]]))
        if finished > 1 and max(map(len, parts)) > 1:
            random = np.random.default_rng(seed)
            estimates = [
                iqm(np.hstack([random.choice(part, (count, len(part))) for part in parts]))
                for count in chunks(resamples, len(scored))
            ]
            low, high = percentile_interval(np.concatenate(estimates), confidence)
        counts = len(members), failed[members].sum(), unconverged[members].sum()
        rows.append((estimate, low, high, mean, median, *counts, finished))
        firsts.append(members[0])
    columns = ["iqm", "low", "high", "mean", "median", "runs", "failed", "unconverged", "seeds"]
    table = pd.DataFrame(rows, columns=columns)
    table["enough_seeds"] = table["seeds"] >= ENOUGH_SEEDS
    grouped = runs.groupby(codes_of(runs, by))
    for name in ("ess_fraction", "weight_mean"):
        if name in runs:
            table[name] = grouped[name].mean().to_numpy(float)
    return with_settings(table, runs, by, firsts)


def improvement(
    runs: pd.DataFrame,
    baseline: Baselines,
    *,
    by: str = "arm",
    strata: Names = (),
    higher_is_better: bool = True,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per arm: the `probability` that a run of it beats a run of the baseline.

    Ties count half, and strata count equally. `paired` is the share of shared seeds it wins.
    The intervals describe one comparison each, and run narrow; `differences` makes claims.
    """
    strata = listed(strata)
    runs = checked(runs, [by, *strata], confidence, resamples)
    one_run_a_seed(runs, [by, *strata, "arm"])
    merit = (runs["score"] * (1 if higher_is_better else -1)).fillna(-np.inf).to_numpy()
    pair = codes_of(runs, [*strata, "seed"])
    rows, firsts = [], []
    for other, ours, theirs, sides in pairs(runs, baseline, by, strata):
        random = np.random.default_rng(seed)
        wins = np.mean([_wins(merit[x], merit[y], resamples, random) for x, y in sides], axis=0)
        fewest = min(len(side) for task in sides for side in task)
        low, high = percentile_interval(wins[1:], confidence) if fewest > 1 else (np.nan, np.nan)
        _, left, right = np.intersect1d(pair[ours], pair[theirs], return_indices=True)
        x, y = merit[ours[left]], merit[theirs[right]]
        paired = np.mean((x > y) + (x == y) / 2) if len(x) else np.nan
        rows.append((other, wins[0], low, high, paired, fewest, fewest >= ENOUGH_SEEDS))
        firsts.append(ours[0])
    columns = ["baseline", "probability", "low", "high", "paired", "seeds", "enough_seeds"]
    return with_settings(pd.DataFrame(rows, columns=columns), runs, [by], firsts)


def _wins(x: Floats, y: Floats, resamples: int, random: np.random.Generator) -> Floats:
    """P(X > Y) + P(X = Y) / 2: first of the scores themselves, then of each resample."""
    x, y = np.sort(x), np.sort(y)
    below, not_above = np.searchsorted(y, x, "left"), np.searchsorted(y, x, "right")
    wins = [np.array([(below + not_above).mean()])]
    for count in chunks(resamples, len(x) + len(y)):
        of_x, of_y = (random.multinomial(n, np.full(n, 1 / n), count) for n in (len(x), len(y)))
        running = np.pad(np.cumsum(of_y, axis=1), ((0, 0), (1, 0)))
        wins.append((of_x * (running[:, below] + running[:, not_above])).mean(axis=1))
    return np.concatenate(wins) / (2 * len(y))


def factor_effects(
    runs: pd.DataFrame,
    factors: Names,
    *,
    strata: Names = (),
    ratio: bool = False,
    higher_is_better: bool = True,
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per level of each factor: how far it moves an arm's IQM from the average.

    These are the main effects of an additive fit to the arms' IQMs. `span` is the distance between
    a factor's best and worst level. Levels are compared only among arms of one `name`, so an arm
    that the grid does not spread (uniform replay has no α) confounds nothing. Seeds are resampled
    for all arms together, since arms share them.

    Args:
        runs: A row per run, with `arm`, `seed`, `score` and the factors.
        factors: Their columns. `"name"` gives the effect of the scheme beside the others.
        strata: Columns, such as `"task"`, that tell apart the runs of one arm and seed.
        ratio: Fit the IQMs' logarithms, so that effects are factors. Default False.
    """
    factors, strata = listed(factors), listed(strata)
    runs = checked(runs, ["arm", *factors, *strata], confidence, resamples)
    one_run_a_seed(runs, ["arm", *strata])
    same_strata(runs, ["arm"], strata)
    runs["score"] = failed_as_worst(runs, ["arm"], strata, higher_is_better)
    runs = runs[runs["score"].notna()].reset_index(drop=True)
    if ratio and (runs["score"] <= 0).any():
        raise ValueError("ratio=True needs scores above 0")
    columns = ["factor", "level", "effect", "low", "high", "span"]
    levels, design = _design(runs.drop_duplicates("arm"), factors)
    if not levels:
        return pd.DataFrame(columns=columns)
    arm, shared_seed = codes_of(runs, ["arm"]), codes_of(runs, ["seed"])
    seeds = shared_seed.max() + 1
    stratum, arms = codes_of(runs, strata), arm.max() + 1
    scores = np.full((arms, seeds, stratum.max() + 1), np.nan)
    scores[arm, shared_seed, stratum] = runs["score"]
    random = np.random.default_rng(seed)
    observed = iqm(scores.reshape(arms, -1))
    estimates = np.hstack(
        [observed[:, None]]
        + [
            iqm(scores[:, random.integers(seeds, size=(count, seeds))].reshape(arms, count, -1))
            for count in chunks(resamples, scores.size)
        ]
    )
    estimates = np.where(np.isnan(estimates), observed[:, None], estimates)
    fitted = np.log(estimates) if ratio else estimates
    effects = np.linalg.pinv(design, rcond=1e-10) @ (fitted - fitted.mean(axis=0))
    effects[np.abs(effects) < 1e-12 * np.abs(fitted).max()] = 0  # rounding, not an effect
    table = pd.DataFrame(levels, columns=columns[:2])
    table["effect"] = effects[:, 0]
    ends = percentile_interval(effects[:, 1:].T, confidence) if seeds > 1 else (np.nan, np.nan)
    table["low"], table["high"] = ends
    table["span"] = table.groupby("factor")["effect"].transform(np.ptp)
    if ratio:
        table[columns[2:]] = np.exp(table[columns[2:]])
    return table


def _design(arms: pd.DataFrame, factors: list[str]) -> tuple[list[tuple[str, str]], Floats]:
    """The levels that can be compared, and for each a centred indicator over the arms."""
    levels, indicators = [], []
    everyone = np.zeros(len(arms), np.int64)
    family = codes_of(arms, ["name"]) if "name" in arms else everyone
    for factor in factors:
        numeric = pd.api.types.is_numeric_dtype(arms[factor])
        codes = pd.factorize(arms[factor], sort=numeric, use_na_sentinel=False)[0]
        varies_in_family = (pd.Series(codes).groupby(family).nunique() > 1).any()
        # A setting that only follows the name cannot be told apart from it.
        beside_name = "name" in factors and factor != "name"
        within = family if varies_in_family or beside_name else everyone
        for members in positions(codes):
            indicator = (codes == codes[members[0]]).astype(float)
            indicator -= (np.bincount(within, indicator) / np.bincount(within))[within]
            if indicator.any():
                levels.append((factor, level(arms[factor].iloc[members[0]])))
                indicators.append(indicator)
    return levels, np.array(indicators).T
