"""A table of runs: checking it, splitting it into groups, and pairing arms with baselines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pertools.support.bootstrap import Floats
from pertools.support.checks import a_few, real_number, suggestion, whole_number

Names = str | Sequence[str]
Baselines = Names | Mapping[str, Names]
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
    scores = as_numbers(runs, "score")
    usable = np.isfinite(scores) & (runs.get("status", "") != "failed")
    return runs.assign(score=scores.where(usable)).reset_index(drop=True)


def as_numbers(table: pd.DataFrame, name: str) -> pd.Series:
    """A column as floats, though it may hold text or objects, as it does after `explode`."""
    try:
        return pd.to_numeric(table[name]).astype(float)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the column {name!r} must hold one number a row: {error}") from None


def one_run_a_seed(runs: pd.DataFrame, keys: list[str]) -> None:
    """Refuse rows that share a seed, since they would count as independent runs."""
    keys = [*dict.fromkeys(key for key in keys if key in runs), "seed"]
    run = codes_of(runs, keys)
    counts = np.bincount(run)
    if (counts > 1).any():
        rows = runs[run == np.argmax(counts > 1)]
        which = ", ".join(f"{key} {rows[key].iloc[0]}" for key in keys)
        raise ValueError(
            f"{len(rows):,} rows have {which}, but a seed is one run. If they are of different "
            'tasks, name that column, as in strata="task". If they are episodes or steps, average '
            f'them first: runs.groupby({keys}, as_index=False)["score"].mean()'
        )


def same_strata(runs: pd.DataFrame, by: list[str], strata: list[str]) -> None:
    """Refuse groups that are pooled over different tasks, since those cannot be compared."""
    # The arms of a group are its own, and no other group is expected to have them.
    strata = [name for name in strata if name not in ("arm", *by)]
    stratum = codes_of(runs, strata)
    for members in positions(codes_of(runs, by)) if strata else ():
        lacking = runs[~np.isin(stratum, stratum[members])].drop_duplicates(strata)
        if len(lacking):
            names = [" ".join(map(str, row)) for row in lacking[strata].to_numpy()]
            raise ValueError(
                f"{' '.join(map(str, runs[by].iloc[members[0]]))} has no run with the "
                f"{' and '.join(strata)} {a_few(names)}, so its pooled score cannot be compared: "
                "keep only the rows of those that all arms have"
            )


def codes_of(frame: pd.DataFrame, columns: list[str], *, sort: bool = False) -> Any:
    """For each row, the number of its combination of values, by default in order of appearance."""
    codes = np.zeros(len(frame), np.int64)
    for name in columns:
        column, values = pd.factorize(frame[name], sort=sort, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column, sort=sort)[0]
    return codes


def positions(codes: Any) -> list[Any]:
    """The positions that hold each code."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(codes) else []


def chunks(resamples: int, size: int) -> Iterator[int]:
    """Split the resamples so that none holds more than a few million numbers."""
    most, resamples = max(1, 2**22 // max(size, 1)), int(resamples)
    return (min(most, resamples - done) for done in range(0, resamples, most))


def failed_as_worst(
    runs: pd.DataFrame, by: list[str], strata: list[str], higher_is_better: bool
) -> Floats:
    """The scores, in which a failed run has the worst of its group and stratum.

    Where a group failed throughout a stratum, that is the worst of any group there. A group
    without any finished run keeps NaN.
    """
    scores = runs["score"]
    worst = "min" if higher_is_better else "max"
    tasks = [name for name in strata if name != "arm"]
    own, anyones, somewhere = (
        scores.groupby(codes_of(runs, keys)).transform(worst)
        for keys in ([*by, *strata], tasks, [*by, *(set(strata) - set(tasks))])
    )
    return scores.fillna(own).fillna(anyones.where(somewhere.notna())).to_numpy()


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
            codes = pd.factorize(runs[name].astype(object).map(str))[0]
            constant += [name] * bool((codes == codes[first_of_group]).all())
    leaders = runs.iloc[firsts].reset_index(drop=True)
    return pd.concat([leaders[by], table, leaders[constant]], axis=1)


def pairs(
    runs: pd.DataFrame, baseline: Baselines, by: str, strata: list[str]
) -> Iterator[tuple[Any, Any, Any, list[list[Any]]]]:
    """For each arm and baseline: the baseline, the positions of both, and those by stratum."""
    stratum = codes_of(runs, strata)
    labels = runs[by].to_numpy(object)
    arms = {labels[members[0]]: members for members in positions(codes_of(runs, [by]))}
    if isinstance(baseline, Mapping):
        rivals = {arm: _several(others) for arm, others in baseline.items()}
    else:
        others = _several(baseline)
        rivals = {arm: [] if arm in others else others for arm in arms}
    for arm, ours in arms.items():
        for other in rivals.get(arm, ()):
            if other not in arms:
                known = suggestion(other, map(str, arms))
                raise ValueError(f"no {by} is called {other!r}: {known}")
            if other == arm:
                continue
            theirs = arms[other]
            codes = np.unique(stratum[ours])
            if not np.array_equal(codes, np.unique(stratum[theirs])):
                same_strata(runs.iloc[np.r_[ours, theirs]], [by], strata)
            sides = [[side[stratum[side] == code] for side in (ours, theirs)] for code in codes]
            if sides := [both for both in sides if len(both[1])]:
                yield other, ours, theirs, sides


def _several(baseline: Any) -> list[Any]:
    names = list(dict.fromkeys(baseline)) if pd.api.types.is_list_like(baseline) else [baseline]
    if not names:
        raise ValueError("the list of baselines is empty: name one arm or more")
    return names
