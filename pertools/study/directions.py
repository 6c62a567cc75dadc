"""Which way a score is better. In a study that mixes workloads, that depends on the task."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from pertools.study.folder import Meta


def is_higher_better(meta: Meta, task: object) -> bool:
    return meta["higher_is_better"] != (task in meta.get("opposite_tasks", ()))


def each_way(meta: Meta, statistic: Callable[..., Any], runs: pd.DataFrame, **options: Any) -> Any:
    """`statistic` of `runs`, with the right `higher_is_better`. It must not pool over tasks."""
    if "opposite_tasks" not in meta:
        return statistic(runs, higher_is_better=meta["higher_is_better"], **options)
    ways = runs["task"].astype(object).map(lambda task: is_higher_better(meta, task))
    parts = [
        statistic(rows, higher_is_better=bool(higher), **options)
        for higher, rows in runs.groupby(ways, sort=False)
    ]
    # A series has a value for each run, and a table has rows of its own.
    whole = pd.concat(parts, ignore_index=isinstance(parts[0], pd.DataFrame))
    return whole.reindex(runs.index) if isinstance(whole, pd.Series) else whole


def which_is_better(meta: Meta) -> str:
    """Such as "higher is better", or "higher is better (lower on a, b)"."""
    usual, other = ("higher", "lower") if meta["higher_is_better"] else ("lower", "higher")
    opposite = ", ".join(meta.get("opposite_tasks", ()))
    return f"{usual} is better" + f" ({other} on {opposite})" * bool(opposite)
