"""Running one point with one seed, in whichever process."""

import gc
import math
import numbers
import platform
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

import pertools
from pertools.schemes import Proportional, RankBased
from pertools.study.definition.grid import Point
from pertools.study.folder import Outcome
from pertools.study.settings import BufferSettings, RecorderSettings
from pertools.study.trial import Trial
from pertools.support.checks import memory_limit

PACKAGES = ("numpy", "numba", "scipy", "pandas", "pyarrow")


def execute(point: Point, seed: int, recorder: RecorderSettings) -> Outcome:
    """Whatever the workload raises becomes a failed run. Its buffer is freed either way."""
    trial = Trial(point.scheme, seed, point.buffer, recorder)
    outcome = _outcome(point, trial)
    buffer = trial.release()
    if buffer and buffer() is not None:
        gc.collect()  # An agent that holds the buffer and gives it its errors makes a cycle.
    return outcome


def _outcome(point: Point, trial: Trial) -> Outcome:
    try:
        point.check_memory(memory_limit())
        returned = point.workload.run(trial)
        clock = trial.clock
        wall = perf_counter() - clock.start
        row, extras = _read_score(returned)
        tables = _tables(trial)
    except (Exception, SystemExit) as error:
        message = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        return Outcome.failure(message, traceback.format_exc())
    row |= _recorded_means(tables)
    row |= {f"{name}_returned" if name in row else name: value for name, value in extras.items()}
    timings = {"wall_seconds": wall, "buffer_share": clock.buffer / (wall - clock.watching)}
    used = [name for name in point.workload.packages if name in sys.modules]
    return Outcome(row, timings, versions(*used), tables=tables)


def _read_score(returned: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    values = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
    extras = {str(name): _scalar(name, value) for name, value in values.items()}
    score = extras.pop("score", None)
    if not isinstance(score, numbers.Real):
        raise TypeError(f"return a number, or a dict with a number as 'score', not {returned!r}")
    if not math.isfinite(score):
        raise ValueError(f"the score is {score}")
    status = "ok" if extras.pop("converged", True) else "unconverged"
    return {"score": float(score), "status": status, "error": ""}, extras


def _scalar(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"the returned {name} must be one number or text, not {value!r}")
    return value


def _tables(trial: Trial) -> dict[str, pa.Table]:
    tables = {name: pa.table(make()) for name, make in trial.tables.items()}
    if trial.curve:
        steps, values = np.array(trial.curve).T
        whole = np.array_equal(steps, steps.round()) and np.abs(steps).max() < 2**53
        tables["curves"] = pa.table(
            {"step": steps.astype(np.int64) if whole else steps, "value": values}
        )
    if trial.recorder is not None:
        for name, frame in trial.recorder.tables().items():
            if name == "groups":  # Labels of several kinds share one column.
                frame = frame.assign(group=frame["group"].map(str))
            if len(frame):
                tables[name] = pa.table({c: _array(frame[c]) for c in frame if c != "scheme"})
    return tables


def _array(column: Any) -> pa.Array:
    """Without pandas' own types, which differ between its versions."""
    values = column.to_numpy()
    return pa.array(values, from_pandas=values.dtype == object)


def _recorded_means(tables: dict[str, pa.Table]) -> dict[str, float | None]:
    means: dict[str, float | None] = {"ess_fraction": None, "weight_mean": None}
    if distribution := tables.get("distribution"):
        steps, ess = distribution["step"].to_numpy(), distribution["ess_fraction"].to_numpy()
        # Snapshots are unevenly spaced, so each stands for the steps since the one before.
        spans = np.diff(steps, prepend=0)
        means["ess_fraction"] = float(np.average(ess, weights=spans if spans.any() else None))
    if batches := tables.get("batches"):
        means["weight_mean"] = float(batches["weight_mean"].to_numpy().mean())
    return means


@cache
def versions(*extra: str) -> dict[str, str]:
    found = {"python": platform.python_version(), "pertools": pertools.__version__}
    for name in (*PACKAGES, *extra):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def warm_up() -> None:
    """Compile or load the kernels, so that no run's time includes that."""
    for scheme in (Proportional(), RankBased()):
        trial = Trial(scheme, 0, BufferSettings(capacity=4), RecorderSettings())
        buffer = trial.buffer(true_errors=lambda data: data["value"])
        buffer.extend({"value": np.arange(4.0)})
        buffer.add({"value": 1.0})
        batch = buffer.sample(2)
        buffer.update(batch.ids, batch.data["value"])
        _tables(trial)
