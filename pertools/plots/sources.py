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
_MAX_PREVIEW_BATCHES = 1024
_PASS_WEIGHTS = "the weights of its batches, as in weight_histogram(batch.weights)"
# What holds no priorities or tables itself, by an attribute that only it has.
_INSTEAD = {
    "errors_of": f"a LaBER keeps no priorities or weights: pass {_PASS_WEIGHTS}",
    "after_fork": "a client holds no items: pass the served buffer, in the server's process, or "
    f"its recorder's folder, or {_PASS_WEIGHTS}",
}
_NEEDS = dict.fromkeys(("staleness", "errors", "bias"), "true_errors=...") | {"groups": "by=..."}


class Values(NamedTuple):
    """Priorities or weights before binning. `ess` is the scheme's own ESS / N, if it is known."""

    values: Floats
    scheme: str = ""
    ess: float | None = None


def labelled(source: Source) -> Iterator[tuple[str, Source]]:
    """The sources in a dict or a `Mix`, with their labels. A lone source has the label ""."""
    if _is_mix(source):
        source = source.buffers
    elif not isinstance(source, Mapping) or _is_tables(source):
        yield "", source
        return
    if len({*map(str, source)}) < max(len(source), 1):
        raise ValueError(f"a dict of sources needs distinct labels, at least one: {[*source]}")
    for label, inner in source.items():
        for rest, found in labelled(inner):
            yield f"{label}: {rest}" if rest else str(label), found


def _is_mix(source: Source) -> bool:
    return hasattr(type(source), "buffers") and hasattr(type(source), "shares")


def check_weights_are_known(source: Source) -> None:
    """Only a recorder knows a `Mix`'s weights: a part's own next draws would be scaled apart."""
    if _is_mix(source) and not all(map(_has_recorded_draws, source.buffers.values())):
        raise ValueError(
            "a Mix scales its weights over all parts: give each part a recorder and draw from the "
            f"mix, or pass {_PASS_WEIGHTS}"
        )
    if isinstance(source, Mapping):
        for inner in source.values():
            check_weights_are_known(inner)


def _has_recorded_draws(source: Source) -> bool:
    return source.recorder is not None and len(source.recorder.batches()) > 0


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
    if hasattr(source, "findings") and names == ("summary",):
        return {"summary": source.summary()}
    if hasattr(source, "findings"):
        return {name: _by_task(source.table(name)) for name in names if name in source.names}
    if _sampler_of(source) is not None:
        return {} if source.recorder is None else tables_in(source.recorder, *names)
    if hasattr(source, "histograms"):
        return {name: getattr(source, name)() for name in names if name in recording.TABLES}
    for attribute, fix in _INSTEAD.items():
        if hasattr(source, attribute):
            raise TypeError(fix)
    raise TypeError(
        f"this figure takes a DataFrame of {names[0]}, a buffer or sampler, a Recorder or its "
        f"folder, a study's Results, or a dict of labels to these, not {type(source).__name__}"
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
    elif name == "summary":
        fix = "pass a study's Results, or statistics.summary(runs)"
    elif hasattr(source, "findings"):
        fix = f"the study recorded only {', '.join(source.names)}; see its [recorder] settings"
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
        if _has_recorded_draws(sampler):
            return None
        return Values(_next_weights(sampler, batch_size), scheme)
    items = sampler.columns()
    priorities = items["priority"][items["drawable"]]
    concentration = len(priorities) * np.square(items["probability"]).sum()
    return Values(priorities, scheme, 1 / concentration if concentration else None)


def _next_weights(sampler: Any, batch_size: int) -> Floats:
    """Many tries at the next batch, on copies, so that the original is untouched."""
    with sampler.lock:
        state = sampler.state()
        scheme = sampler.active_scheme
        beta = sampler.beta
        drawable = sampler.drawable
    if not drawable:
        return np.empty(0)
    if scheme.draw == "without_replacement":
        batch_size = min(batch_size, drawable)
    batches = min(-(-PREVIEW_DRAWS // batch_size), _MAX_PREVIEW_BATCHES)
    # Draws may change the distribution, as under `revisit`, so a copy gives only a small share of
    # its items. The copies together then take about the same time at any size.
    per_copy = max(1, len(state["history"]["serials"]) // (64 * batch_size))
    weights = []
    for index in range(batches):
        if index % per_copy == 0:
            twin = type(sampler).from_state(state, scheme)
            twin.reseed(index)
        weights.append(twin.sample(batch_size, beta=beta).weights)
    return np.concatenate(weights)


def on_user_steps(rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The rows with `global_step` as their step, if all have one, and the axis's label."""
    if "global_step" in rows and len(rows) and rows["global_step"].notna().all():
        return rows.assign(step=rows["global_step"]), "global step"
    return rows, "sample calls"
