"""A table of runs: checking it, splitting it into groups, and pairing arms with baselines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pertools.support.bootstrap import Floats
from pertools.support.checks import real_number, suggestion, whole_number

Names = str | Sequence[str]
_MAX_RESAMPLES = 100_000


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def checked(
    runs: Any, needed: list[str], confidence: float = 1, resamples: int = 1
) -> pd.DataFrame:
    """A copy in which exactly the failed runs have the score NaN."""
    if not isinstance(runs, pd.DataFrame):
        raise TypeError(
            f'runs must be a DataFrame, such as results.table("runs"), not {runs!r:.60}'
        )
    for name in ["seed", "score", *needed]:
        if name not in runs:
            raise ValueError(f"runs has no column {name!r}: {suggestion(name, map(str, runs))}")
    real_number("confidence", confidence, high=1, above=True)
    whole_number("resamples", resamples, 1, _MAX_RESAMPLES)
    scores = runs["score"].astype(float)
    usable = np.isfinite(scores) & (runs.get("status", "") != "failed")
    return runs.assign(score=scores.where(usable)).reset_index(drop=True)


def codes_of(frame: pd.DataFrame, columns: list[str]) -> Any:
    """For each row, the number of its combination of values, in order of first appearance."""
    codes = np.zeros(len(frame), np.int64)
    for name in columns:
        column, values = pd.factorize(frame[name], use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column)[0]
    return codes


def positions(codes: Any) -> list[Any]:
    """The positions that hold each code."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(codes) else []


def chunks(resamples: int, size: int) -> Iterator[int]:
    """Split the resamples so that none holds more than a few million numbers."""
    most, resamples = max(1, 2**22 // max(size, 1)), int(resamples)
    return (min(most, resamples - done) for done in range(0, resamples, most))


def failed_as_worst(runs: pd.DataFrame, within: list[str], higher_is_better: bool) -> Floats:
    worst = runs["score"].groupby(codes_of(runs, within))
    return runs["score"].fillna(worst.transform("min" if higher_is_better else "max")).to_numpy()


def with_settings(
    table: pd.DataFrame, runs: pd.DataFrame, by: list[str], firsts: list[int]
) -> pd.DataFrame:
    """Put the group's own columns first, and last those that are constant in every group."""
    group = codes_of(runs, by)
    first_of_group = np.unique(group, return_index=True)[1][group]
    skipped = {*by, *table, "seed", "score", "status", "error"}
    constant = []
    for name in runs:
        if name not in skipped:
            codes = pd.factorize(runs[name].astype(str))[0]
            constant += [name] * bool((codes == codes[first_of_group]).all())
    leaders = runs.iloc[firsts].reset_index(drop=True)
    return pd.concat([leaders[by], table, leaders[constant]], axis=1)


def pairs(
    runs: pd.DataFrame, baseline: str | Mapping[str, str], by: str, strata: list[str]
) -> Iterator[tuple[Any, Any, Any, list[list[Any]]]]:
    """For each arm: its baseline, the positions of both, and those by shared stratum."""
    stratum = codes_of(runs, strata)
    arms = {runs[by].iloc[members[0]]: members for members in positions(codes_of(runs, [by]))}
    baselines = baseline if isinstance(baseline, Mapping) else dict.fromkeys(arms, baseline)
    for arm, ours in arms.items():
        other = baselines.get(arm, arm)
        if other not in arms:
            raise ValueError(f"no {by} is called {other!r}: {suggestion(other, map(str, arms))}")
        theirs = arms[other]
        shared = np.intersect1d(stratum[ours], stratum[theirs])
        if other != arm and len(shared):
            sides = [[side[stratum[side] == code] for side in (ours, theirs)] for code in shared]
            yield other, ours, theirs, sides
