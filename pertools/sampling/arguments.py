"""Checks of what people pass to a sampler, and its conversion to what the kernels take."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import ENDS, PINNED
from pertools.native.cpython import PLAIN
from pertools.schemes import Scheme
from pertools.schemes.base import Floats, check_keywords
from pertools.support.arrays import integers, is_array, reals, to_numpy
from pertools.support.checks import true_or_false

Ids = NDArray[np.int64]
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


def is_plain_vector(values: Any, dtype: np.dtype[Any]) -> bool:
    """Whether the kernels can take it as it is."""
    is_vector = type(values) is np.ndarray and values.dtype is dtype and values.ndim == 1
    return is_vector and values.flags.num & PLAIN == PLAIN


def as_ids(ids: Any, largest: int) -> Ids:
    """Ids as int64. A narrower dtype is refused if it could not have held the `largest` so far."""
    if is_plain_vector(ids, _INT64):
        return ids
    given = to_numpy(ids, "ids")
    if given.dtype.kind in "iu" and given.size and largest > np.iinfo(given.dtype).max:
        raise ValueError(
            f"these ids are {given.dtype}, so they were cut to {8 * given.itemsize} bits, as "
            "jax.jit does by default, and ids here need 64: keep them outside the function, or "
            "enable jax_enable_x64"
        )
    return integers(given, "ids")


def unmasked(ids: Any, mask: Any) -> tuple[Any, Callable[[Any, str], Any]]:
    """The ids where `mask` is true, and `pick(values, name)` for whatever comes with them."""
    ids = to_numpy(ids, "ids")
    real = to_numpy(mask, "mask")
    if real.shape != ids.shape or not np.isin(real, (0, 1)).all():
        raise ValueError(
            f"mask must be true or false for each id, in their shape {ids.shape}, not {real.dtype} "
            f"of shape {real.shape}"
        )
    real = real.astype(bool)

    def pick(values: Any, name: str) -> Any:
        values = values if is_array(values) else to_numpy(values, name)
        if tuple(values.shape[: ids.ndim]) != ids.shape:
            raise ValueError(
                f"{name} must begin with the ids' shape, {ids.shape}, not {tuple(values.shape)}"
            )
        return values[real]

    return ids[real], pick


def unmasked_update(ids: Any, errors: Any, signals: Any, mask: Any) -> tuple[Any, Any, Any]:
    ids, pick = unmasked(ids, mask)
    if hasattr(signals, "items"):
        signals = {name: pick(values, f"the signal {name!r}") for name, values in signals.items()}
    return ids, None if errors is None else pick(errors, "errors"), signals


def as_marks(count: int, pinned: bool, ends: Any = None) -> NDArray[np.uint8] | None:
    """The kernels' marks for `count` new items, or None if they have none."""
    if pinned is False and ends is None:
        return None
    marks = np.full(count, PINNED * true_or_false("pinned", pinned), np.uint8)
    if ends is not None:
        marks[reals(ends, "ends", count, "item") != 0] |= ENDS
    return marks


def as_follows(follows: Any, count: int, largest: int) -> Ids | None:
    if follows is not None and len(follows := as_ids(follows, largest)) != count:
        raise ValueError(f"follows must hold {count} ids (or -1 for none), not {len(follows)}")
    return follows


def stream_position(seed: Any) -> int:
    """A position in the kernels' random stream, from anything that seeds NumPy."""
    try:
        if isinstance(seed, bool):
            raise TypeError
        return int(np.random.default_rng(seed).integers(-(2**63), 2**63))
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed must be None or an integer from 0 up, not {seed!r}") from None
