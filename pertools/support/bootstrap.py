"""The interquartile mean and its bootstrap, shared by the figures and the study's statistics."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 2000
CONFIDENCE = 0.95


def iqm(values: Floats) -> Floats:
    """The mean of the middle half along the last axis (a quarter, rounded down, cut at each end).

    NaN stands for no value.
    """
    ordered = np.sort(values, axis=-1)
    count = np.count_nonzero(~np.isnan(ordered), axis=-1)[..., None]
    rank = np.arange(ordered.shape[-1])
    middle = (rank >= count // 4) & (rank < count - count // 4)
    with np.errstate(invalid="ignore"):
        return np.where(middle, ordered, 0).sum(axis=-1) / middle.sum(axis=-1)


def percentile_interval(estimates: Floats, confidence: float = CONFIDENCE) -> Floats:
    """The low and high ends, from bootstrap estimates along the first axis."""
    with np.errstate(invalid="ignore"):
        return np.quantile(estimates, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)


@lru_cache(maxsize=8)
def _resampling_weights(count: int) -> Floats:
    """A resample's IQM is a weighted mean of the sorted values, with weights free of the data."""
    picks = np.sort(np.random.default_rng(0).integers(count, size=(RESAMPLES // 4, count)))
    middle = picks[:, count // 4 : count - count // 4]
    return np.array([np.bincount(row, minlength=count) for row in middle]) / middle.shape[1]


def band(values: Floats) -> tuple[Floats, Floats, Floats]:
    """For each row of points × seeds: the IQM and its 95% interval, NaN with under two seeds."""
    ordered = np.sort(values, axis=1)
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    ends = np.full((2, len(values)), np.nan)
    for count in np.unique(counts[counts > 1]):
        rows = counts == count
        ends[:, rows] = percentile_interval(_resampling_weights(count) @ ordered[rows, :count].T)
    return iqm(values), ends[0], ends[1]
