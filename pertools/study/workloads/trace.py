"""Recorded TD errors streamed through a buffer, to see a scheme without training anything."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer import ReplayBuffer
from pertools.schemes import Scheme
from pertools.schemes.spec import keywords
from pertools.study.settings import BufferSettings, Labels, count, several, text
from pertools.study.trial import Trial
from pertools.study.workloads.base import Workload, buffer_sizes, check_enough, enough_items
from pertools.study.workloads.trace_file import Column, read_errors
from pertools.support.checks import real_number, true_or_false, whole_number
from pertools.support.frozen import setting, store

CURVE_POINTS = 50


@dataclass(frozen=True)
class _Content:
    """A trace's errors, equal to any other with the same values. It travels to the workers."""

    digest: str
    errors: NDArray[np.float64] = field(compare=False, repr=False)


@lru_cache(maxsize=8)
def _parse(path: Path, column: Column, file_digest: str) -> _Content:
    errors = read_errors(path, column)
    errors.flags.writeable = False
    return _Content(hashlib.sha256(errors.data).hexdigest(), errors)


@dataclass(frozen=True, kw_only=True)
class Trace(Workload):
    """Streams recorded TD errors through a buffer, with no learning.

    The score is the mean |δ| of what was replayed over the mean |δ| of the trace: it measures
    concentration, not merit. A `capacity` below the trace's length shows eviction at work. For a
    scheme that spreads priorities, as `PSER` does, each pass is one episode.

    The table `runs` also has `never_replayed`, the share of the trace that was never drawn;
    `final_ess_fraction`, 1 / (N·ΣP²) of the buffer at the end; `trace_ess_fraction`, the same for
    the whole trace with every error known; and `trace_top1_share`, the share of the absolute error
    that the largest 1% hold.

    Text may have any usual separator and encoding, decimal commas, a title, blank lines and `#`
    comments, and is held in memory while it is read. A value that is missing or not finite is
    refused with its line. So is `1,234`, unless another value of its column shows the comma to be
    decimal, and a column with both commas and points. NPY files are read without unpickling.

    Args:
        path: A CSV, NPY or Parquet file.
        column: The errors' column, by name or by position from 0. By default the one called
            `td_error`, `error`, `delta` or the like, or else the only one that is no row number.
        batch_size: Default 32.
        adds_per_batch: Items added before each batch. Default 4.
        passes: Times through the trace. Default 1.
        known_errors: Whether items are added with their errors. By default they have the scheme's
            `initial` until they are drawn.
        target_ess: Effective sample sizes over N, for which the `alphas` table gives the α. Default
            0.05, 0.1, 0.25 and 0.5.
        folder: Where a relative `path` is looked for before the working directory.
    """

    path: str | os.PathLike[str] = field(kw_only=False)
    column: Column = None
    batch_size: int = setting(32, count)
    adds_per_batch: int = setting(4, count)
    passes: int = setting(1, whole_number, 1, 2**31)
    known_errors: bool = setting(False, true_or_false)
    target_ess: tuple[float, ...] = setting(
        (0.05, 0.1, 0.25, 0.5), several, partial(real_number, high=1, above=True)
    )
    # Where a relative path starts: a study file's folder. It is not a setting.
    folder: str | os.PathLike[str] = field(default=".", compare=False, repr=False)
    content: _Content = field(init=False, repr=False)

    kind = "trace"
    fresh_every = 100
    labels = Labels(
        score_label="replayed |δ| ÷ the trace's mean",
        curve_label="replayed |δ| ÷ the trace's mean",
        step_label="items added",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        path = os.fspath(self.path) if isinstance(self.path, os.PathLike) else self.path
        store(self, path=text("path", path))
        if self.column is not None and not isinstance(self.column, str):
            store(self, column=whole_number("column", self.column))
        given = Path(self.path).expanduser()
        beside = Path(self.folder, given)
        found = given if given.exists() and not beside.exists() else beside
        if not found.is_file():
            raise FileNotFoundError(f"there is no trace file at {found}")
        with found.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        store(self, content=_parse(found, self.column, digest))

    @property
    def errors(self) -> NDArray[np.float64]:
        """The signed errors as read from the file."""
        return self.content.errors

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings().items() if name != "folder"}

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "path": self.content.digest, "column": None}

    def default_capacity(self) -> int:
        return len(self.errors)

    def check(self, scheme: Scheme, buffer: BufferSettings) -> None:
        items = len(self.errors) * self.passes
        check_enough(scheme, buffer, items=items, batch_size=self.batch_size)

    def sizes(self, buffer: BufferSettings) -> dict[str, int]:
        return buffer_sizes(buffer, item_bytes=8, batch_size=self.batch_size)

    def run(self, trial: Trial) -> dict[str, Any]:
        errors = self.errors
        stride = self.adds_per_batch
        total = len(errors) * self.passes
        batches = -(-total // stride)
        every = max(batches // 25, 1)
        buffer = trial.buffer(true_errors=lambda data: data["error"], every=every)
        needed = enough_items(trial, self.batch_size)
        sizes = np.abs(errors)
        mean_size = sizes.mean() or 1.0
        replayed = np.zeros(len(errors), dtype=bool)
        lifts = np.full(batches, np.nan)  # each batch's mean |δ| over the trace's
        logged = 0

        for step, first in enumerate(range(0, total, stride), 1):
            positions = np.arange(first, min(first + stride, total)) % len(errors)
            new = errors[positions]
            items = {"position": positions, "error": new, "done": positions == len(errors) - 1}
            buffer.extend(items, new if self.known_errors else None)
            if len(buffer) < needed:
                continue
            batch = buffer.sample(self.batch_size)
            buffer.update(batch.ids, batch.data["error"])
            replayed[batch.data["position"]] = True
            lifts[step - 1] = sizes[batch.data["position"]].mean() / mean_size
            if step % max(batches // CURVE_POINTS, 1) == 0 or step == batches:
                trial.log(first + len(positions), np.nanmean(lifts[logged:step]))
                logged = step

        if "alpha" in keywords(trial.scheme) and self.target_ess:
            trial.tables["alphas"] = lambda: self._alphas(trial.scheme)
        largest = np.sort(sizes)[-max(len(sizes) // 100, 1) :]
        return {
            "score": np.nanmean(lifts),
            "never_replayed": 1 - replayed.mean(),
            "final_ess_fraction": _stored_ess_fraction(buffer),
            "trace_ess_fraction": ess_fraction(errors, trial.scheme),
            "trace_top1_share": largest.sum() / sizes.sum() if sizes.any() else np.nan,
        }

    def _alphas(self, scheme: Scheme) -> dict[str, list[float]]:
        alphas = [alpha_for_ess(self.errors, scheme, target) for target in self.target_ess]
        return {"target_ess": list(self.target_ess), "alpha": alphas}


def _stored_ess_fraction(buffer: ReplayBuffer) -> float:
    probabilities = buffer.sampler.columns()["probability"]
    return float(1 / (len(probabilities) * (probabilities @ probabilities)))


def _filled(errors: ArrayLike, scheme: Scheme) -> ReplayBuffer:
    values = np.asarray(errors)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"errors must have one axis and some values, not shape {values.shape}")
    buffer = ReplayBuffer(len(values), scheme, seed=0, end_flags={})
    buffer.extend({"position": np.arange(len(values))}, values)
    return buffer


def ess_fraction(errors: ArrayLike, scheme: Scheme) -> float:
    """The effective sample size over N, 1 / (N · ΣP²), of a buffer that holds just these errors.

    >>> import pertools as pt
    >>> round(pt.study.ess_fraction([1, 3], pt.Proportional(alpha=1)), 3)
    0.8

    Args:
        errors: One TD error an item.
        scheme: The scheme that turns them into probabilities.
    """
    return _stored_ess_fraction(_filled(errors, scheme))


def alpha_for_ess(errors: ArrayLike, scheme: Scheme, target: float) -> float:
    """The α at which `ess_fraction` is `target`, or NaN if none from 0 to 16 gives it.

    Args:
        errors: One TD error an item.
        scheme: The scheme whose α is varied.
        target: The wanted effective sample size over N, above 0 and at most 1.
    """
    # Half a second to import, which every worker would pay.
    from scipy.optimize import brentq

    target = real_number("target", target, high=1, above=True)
    if "alpha" not in keywords(scheme):
        return np.nan
    buffer = _filled(errors, scheme)

    def excess(alpha: float) -> float:
        buffer.set_scheme(replace(scheme, alpha=alpha))
        return _stored_ess_fraction(buffer) - target

    # Some rules for new items refuse an α of exactly 0.
    low = 1e-9
    if (at_zero := excess(low)) < 1e-9:
        return 0.0 if at_zero > -1e-9 else np.nan
    # The smallest bracket, since a needlessly large α may overflow.
    high = next((alpha for alpha in (1.0, 2.0, 4.0, 8.0, 16.0) if excess(alpha) <= 0), None)
    return np.nan if high is None else float(brentq(excess, low, high, xtol=1e-6))
