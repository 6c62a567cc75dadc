"""Results on several tasks: one scale for their scores, and rliable's curves over them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pertools.study.statistics.runs import (
    Names,
    as_numbers,
    checked,
    chunks,
    codes_of,
    listed,
    one_run_a_seed,
    positions,
    same_strata,
)
from pertools.support.bootstrap import CONFIDENCE, RESAMPLES, Floats, iqm, percentile_interval
from pertools.support.checks import suggestion

THRESHOLDS = 101
STEPS = 20


def normalize(
    runs: pd.DataFrame,
    ranges: Mapping[Any, Sequence[float] | None] | None = None,
    *,
    by: str = "task",
    higher_is_better: bool = True,
) -> pd.Series:
    """Each run's score on its task's scale from 0 to 1. A failed run has NaN.

    >>> import pandas as pd
    >>> runs = pd.DataFrame({"task": list("aabb"), "seed": 0, "score": [20, 260, -3, 5]})
    >>> normalize(runs, {"a": (20, 500)}).tolist()
    [0.0, 0.5, 0.0, 1.0]

    Args:
        runs: A row per run, with `seed`, `score` and `by`.
        ranges: By task, the scores that count as 0 and 1. By default those of its worst and best
            run; if they are equal, every run has 0.5.
        by: The column that names the tasks. Default `"task"`.
        higher_is_better: Which run is the best. Default True.
    """
    scores = checked(runs, [by])["score"]
    tasks = runs[by].unique().tolist()
    for task in ranges or ():
        if task not in tasks:
            raise ValueError(f"ranges has {task!r}, which no run has: {suggestion(task, tasks)}")
    normalized = np.full(len(runs), np.nan)
    for task, own in scores.groupby(runs[by].to_numpy(), dropna=False):
        ends = (ranges or {}).get(task)
        seen = (own.min(), own.max()) if higher_is_better else (own.max(), own.min())
        zero, one = seen if ends is None else ends
        normalized[own.index] = own * 0 + 0.5 if zero == one else (own - zero) / (one - zero) + 0.0
    return pd.Series(normalized, runs.index, name="normalized")


def performance_profile(
    runs: pd.DataFrame,
    thresholds: ArrayLike | None = None,
    *,
    by: str = "arm",
    strata: Names = (),
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per arm and `threshold`: the `share` of its runs above that, from `low` to `high`.

    Args:
        runs: A row per run, with `seed` and a normalised `score`. A failed run is above nothing.
        thresholds: By default 101, evenly over all the scores.
    """
    runs = checked(runs, [by, *listed(strata)], confidence, resamples)
    one_run_a_seed(runs, [by, *listed(strata), "arm", "task"])
    if thresholds is None:
        low, high = runs["score"].min(), runs["score"].max()
        thresholds = np.linspace(low - 0.01 * (high - low), high, THRESHOLDS)
    axis = pd.Series(np.atleast_1d(thresholds), dtype=float, name="threshold")
    above = np.less.outer(axis.to_numpy(), runs["score"].to_numpy())
    share: Any = partial(np.mean, axis=-1)
    table = _curves(runs, axis, above, share, by, listed(strata), confidence, resamples, seed)
    return table.rename(columns={"estimate": "share"})


def sample_efficiency(
    curves: pd.DataFrame,
    steps: ArrayLike | None = None,
    *,
    by: str = "arm",
    strata: Names = (),
    confidence: float = CONFIDENCE,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> pd.DataFrame:
    """A row per arm and `step`: the `iqm` over its runs of all tasks, from `low` to `high`.

    A run's curve is interpolated between its points, and keeps its last value after them. Rows
    that share a run and a step are averaged.

    Args:
        curves: A study's `curves`, with `seed`, `step` and a normalised `value`.
        steps: By default 20, evenly from where every run has begun to where the last ends.
    """
    strata = listed(strata)
    scored = curves.assign(score=0) if isinstance(curves, pd.DataFrame) else curves
    curves = checked(scored, [by, "step", "value", *strata], confidence, resamples)
    curves = curves.assign(step=as_numbers(curves, "step"), value=as_numbers(curves, "value"))
    curves = curves[np.isfinite(curves["step"]) & np.isfinite(curves["value"])]
    keys = [key for key in dict.fromkeys([by, *strata, "arm", "task", "seed"]) if key in curves]
    means = curves["value"].groupby(codes_of(curves, [*keys, "step"])).transform("mean")
    curves = curves.assign(value=means).drop_duplicates([*keys, "step"])
    curves = curves.sort_values("step", kind="stable")
    each_run = sorted(positions(codes_of(curves, keys)), key=lambda run: curves.index[run[0]])
    x, y = curves["step"].to_numpy(float), curves["value"].to_numpy(float)
    if steps is None:
        steps = np.linspace(max(x[run[0]] for run in each_run), x[-1], STEPS) if len(x) else []
    axis = pd.Series(np.unique(steps), dtype=float, name="step")
    values = np.array([np.interp(axis, x[run], y[run], left=np.nan) for run in each_run]).T
    runs = curves.iloc[[run[0] for run in each_run]]
    table = _curves(runs, axis, values, iqm, by, strata, confidence, resamples, seed)
    return table.rename(columns={"estimate": "iqm"})


def _curves(
    runs: pd.DataFrame,
    axis: pd.Series,
    values: Any,
    statistic: Callable[[Floats], Floats],
    by: str,
    strata: list[str],
    confidence: float,
    resamples: int,
    seed: int,
) -> pd.DataFrame:
    """The statistic of `values` (points × runs) for each arm, with a stratified interval."""
    same_strata(runs, [by], strata)
    stratum, tables = codes_of(runs, strata), []
    for members in positions(codes_of(runs, [by])):
        parts = [members[part] for part in positions(stratum[members])]
        low = high = np.nan
        if max(map(len, parts)) > 1:
            random = np.random.default_rng(seed)
            estimates = [
                statistic(values[:, np.hstack([random.choice(p, (count, len(p))) for p in parts])])
                for count in chunks(resamples, len(axis) * len(members))
            ]
            low, high = percentile_interval(np.hstack(estimates).T, confidence)
        first = runs.iloc[members[0]]
        estimate = {"estimate": statistic(values[:, members]), "low": low, "high": high}
        scheme = {"scheme": first["scheme"]} if "scheme" in runs else {}  # for its colour
        tables.append(pd.DataFrame({by: first[by], axis.name: axis, **estimate, **scheme}))
    if not tables:
        return pd.DataFrame(columns=[by, axis.name, "estimate", "low", "high"])
    return pd.concat(tables, ignore_index=True)
