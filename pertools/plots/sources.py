"""From whatever a user has at hand to the table, or the values, that a figure draws.

Buffers, recorders and `Results` are known by their methods, so that figures load no kernel.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pertools.plots import style
from pertools.support import recording
from pertools.support.arrays import is_array, reals, to_numpy
from pertools.support.bootstrap import Floats

# A table, a buffer, a sampler, a recorder, its folder, `Results`, or a dict of labels to these.
Source = Any
PREVIEW_DRAWS = 2**15
_NEEDS = dict.fromkeys(("staleness", "errors", "bias"), "true_errors=...") | {"groups": "by=..."}


class Values(NamedTuple):
    """Priorities or weights before binning. `ess` is the scheme's own ESS / N, if it is known."""

    values: Floats
    scheme: str = ""
    ess: float | None = None


def labelled(source: Source) -> Iterator[tuple[str, Source]]:
    """The sources in a dict, with their labels. A lone source has the label ""."""
    if not isinstance(source, Mapping) or _is_tables(source):
        yield "", source
        return
    if len({*map(str, source)}) < max(len(source), 1):
        raise ValueError(f"a dict of sources needs distinct labels, at least one: {[*source]}")
    for label, inner in source.items():
        for rest, found in labelled(inner):
            yield f"{label}: {rest}" if rest else str(label), found


def _is_tables(source: Mapping[Any, Any]) -> bool:
    are_frames = all(isinstance(value, pd.DataFrame) for value in source.values())
    return bool(source) and are_frames and source.keys() <= {*recording.TABLES, "curves"}


def _sampler_of(source: Source) -> Any:
    sampler = getattr(source, "sampler", source)
    return sampler if hasattr(sampler, "slot_mask") else None


def tables_in(source: Source, *names: str) -> dict[str, pd.DataFrame]:
    """Those of these tables that one source has."""
    if isinstance(source, pd.DataFrame):
        return {names[0]: source}
    if isinstance(source, str | os.PathLike):
        return recording.read_tables(source, names)
    if isinstance(source, Mapping):
        return {name: source[name] for name in names if name in source}
    if hasattr(source, "findings"):
        return {name: _by_task(source.table(name)) for name in names if name in source.names}
    if _sampler_of(source) is not None:
        return {} if source.recorder is None else tables_in(source.recorder, *names)
    if hasattr(source, "histograms"):
        return {name: getattr(source, name)() for name in names if name in recording.TABLES}
    raise TypeError(
        f"this figure takes a DataFrame of {names[0]}, a buffer or sampler, a Recorder or its "
        f"folder, a study's Results, or a dict of labels to these, not {type(source).__name__}. "
        "For a Mix, pass its parts"
    )


def _by_task(table: pd.DataFrame) -> pd.DataFrame:
    """Runs on different tasks are not pooled."""
    if "task" not in table or table["task"].nunique() < 2:
        return table
    return table.assign(arm=table["arm"].astype(str) + " on " + table["task"].astype(str))


def missing(source: Source, name: str) -> ValueError:
    """The error that says what would give this table."""
    needs = _NEEDS.get(name, "")
    if name == "curves":
        fix = "pass a study's Results, or a DataFrame of step and value"
    elif hasattr(source, "findings"):
        fix = f"the study recorded only {', '.join(source.names)}; see its [record] settings"
    else:
        fix = f"give the buffer recorder=pt.Recorder({needs}), and draw from it"
    kind = source if isinstance(source, str | os.PathLike) else f"this {type(source).__name__}"
    return ValueError(f"{kind} has no table {name!r}: {fix}")


def with_label(rows: pd.DataFrame, label: str) -> pd.DataFrame:
    """One source's rows, ready to be joined with those of others."""
    if not label:
        return rows
    has_arms = "arm" in rows and rows["arm"].nunique() > 1
    return rows.drop(columns="variant", errors="ignore").assign(
        arm=f"{label}: " + rows["arm"].astype(str) if has_arms else label,
        seed=rows.get("seed", 0),
        scheme=rows.get("scheme", rows.attrs.get("scheme") or "Proportional"),
    )


def table(source: Source, name: str, columns: Iterable[str]) -> pd.DataFrame:
    """The table of this name, with an arm for each label."""
    parts = []
    for label, one in labelled(source):
        if (rows := tables_in(one, name).get(name)) is None:
            raise missing(one, name)
        style.require(rows, columns, f"a table of {name}")
        parts.append(with_label(rows, label))
    return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)


def values_in(source: Source, quantity: str, batch_size: int) -> Values | None:
    """The "priority" or "weight" values of an array or a buffer. None if they are in a table."""
    if isinstance(source, pd.DataFrame):
        return None
    if isinstance(source, list | tuple | pd.Series) or is_array(source):
        flat = to_numpy(source, "the array").reshape(-1)
        values = reals(flat, "the array", len(flat), "value")
        if (bad := ~np.isfinite(values) | (values < 0)).any():
            raise ValueError(f"a {quantity} is finite and not negative, unlike {values[bad][0]}")
        return Values(values)
    if (sampler := _sampler_of(source)) is None:
        return None
    scheme = type(sampler.scheme).__name__
    if quantity == "weight":
        if sampler.recorder is not None and len(sampler.recorder.batches()):
            return None
        return Values(_next_weights(sampler, batch_size), scheme)
    items = sampler.columns()
    priorities = items["priority"][items["drawable"]]
    concentration = len(priorities) * np.square(items["probability"]).sum()
    return Values(priorities, scheme, 1 / concentration if concentration else None)


def _next_weights(sampler: Any, batch_size: int) -> Floats:
    """Drawn from a copy, so that they hold under every scheme and the original is untouched."""
    with sampler.lock:
        twin = type(sampler).from_state(sampler.state(), sampler.scheme)
    beta = twin.beta
    weights = [np.empty(0)]
    for _ in range(min(-(-PREVIEW_DRAWS // batch_size), 1024)):
        if not twin.drawable or (len(weights) > 1 and twin.drawable < twin.min_size):
            break
        is_distinct = twin.scheme.draw == "without_replacement"
        n = min(batch_size, twin.drawable) if is_distinct else batch_size
        weights.append(twin.sample(n, beta=beta).weights)
    return np.concatenate(weights)


def on_user_steps(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The rows with `global_step` as their step, if all have one, and the axis's label."""
    if "global_step" in rows and len(rows) and rows["global_step"].notna().all():
        return rows.assign(step=rows["global_step"]), "global step"
    return rows, "sample calls"
