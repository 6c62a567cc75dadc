"""Checks of what people pass to a sampler, and its conversion to what the kernels take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pertools.sampling.evaluator import is_plain_vector
from pertools.sampling.state import Ids
from pertools.schemes import Scheme
from pertools.schemes.base import Floats, check_keywords
from pertools.support.arrays import integers, reals, to_numpy

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def checked_scheme(scheme: Scheme) -> Scheme:
    if isinstance(scheme, type) and issubclass(scheme, Scheme):
        raise TypeError(f"scheme must be an instance: write {scheme.__name__}(), with brackets")
    if not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a Scheme such as Proportional(), not {scheme!r}")
    check_keywords(scheme)  # A subclass may have replaced __post_init__.
    return scheme


def as_errors(errors: Any, count: int, per: str, reduce: str | None = None) -> Floats:
    """One float64 error for each of `count` items, which a message calls `per`."""
    if reduce is not None:
        if reduce not in ("mean", "max"):
            raise ValueError(f"reduce must be 'mean', 'max' or None, not {reduce!r}")
        several = to_numpy(errors, "errors")
        if several.ndim > 1 and not len(several):
            errors = several.ravel()
        elif several.ndim > 1 and several.size and several.dtype.kind in "fiub":
            # Sizes, not signed errors, which would cancel.
            sizes = np.abs(several.astype(np.float64)).reshape(len(several), -1)
            errors = sizes.mean(axis=1) if reduce == "mean" else sizes.max(axis=1)
    elif is_plain_vector(errors, _FLOAT64) and len(errors) == count:
        return errors
    elif type(errors) is np.ndarray and errors.shape == (count,) and errors.dtype.kind == "f":
        return errors.astype(_FLOAT64, "C")
    return reals(errors, "errors", count, per)


def check_signals(signals: Any) -> None:
    if not isinstance(signals, dict | Mapping | None):
        raise TypeError(f"signals must be a dict such as {{'std': stds}}, not {signals!r:.60}")


def as_ids(ids: Any) -> Ids:
    return ids if is_plain_vector(ids, _INT64) else integers(ids, "ids")


def stream_position(seed: Any) -> int:
    """A position in the kernels' random stream, from anything that seeds NumPy."""
    try:
        if isinstance(seed, bool):
            raise TypeError
        return int(np.random.default_rng(seed).integers(-(2**63), 2**63))
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed must be None or an integer from 0 up, not {seed!r}") from None
