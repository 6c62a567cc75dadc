"""Fixed-length sequences, and R2D2's priority for them (Kapturowski et al. 2019)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.support.arrays import to_numpy
from pertools.support.checks import real_number, whole_number
from pertools.writers.nstep import MAX_STEPS
from pertools.writers.window import Flags, field_names


@dataclass(frozen=True)
class Sequences:
    """Makes each item `length` consecutive steps of one episode, on a new first axis.

    A sequence starts every `length - overlap` steps. An episode's last one is padded with zeros,
    and a new field `mask` is True at the real steps. The fields in `first_only`, such as a
    recurrent state, are kept for the first step alone. `eta` mixes the errors that are given
    with steps, as in `sequence_errors`.
    """

    length: int
    overlap: int = 0
    _: KW_ONLY
    first_only: tuple[str, ...] = ()
    eta: float = 0.9

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1, MAX_STEPS)
        overlap = whole_number("overlap (less than the length)", self.overlap, 0, length - 1)
        object.__setattr__(self, "length", length)
        object.__setattr__(self, "overlap", overlap)
        object.__setattr__(self, "first_only", field_names("first_only", self.first_only))
        object.__setattr__(self, "eta", real_number("eta", self.eta, high=1))


def folded(steps: NDArray[Any], mask: Flags) -> NDArray[Any]:
    """Rows of steps as sequences, blank where the mask is False."""
    sequences = steps.reshape(*mask.shape, *steps.shape[1:])
    if not mask[:, -1].all():
        is_text = steps.dtype.hasobject and isinstance(steps[0], str)
        sequences[~mask] = "" if is_text else None if steps.dtype.hasobject else 0
    return sequences


def sequence_errors(
    errors: ArrayLike, mask: ArrayLike | None = None, *, eta: float = 0.9
) -> NDArray[np.float64]:
    """One error a sequence, for `update`: eta · max + (1 − eta) · mean of its steps' |errors|.

    `errors` has shape (sequences, steps). Steps outside `mask` play no part, whatever they hold;
    a sequence without any step gets 0.

    >>> sequence_errors([[1.0, -3.0, 99.0]], mask=[[True, True, False]])
    array([2.9])
    """
    eta, values = real_number("eta", eta, high=1), to_numpy(errors, "errors")
    if values.dtype.kind not in "fiub":
        raise TypeError(f"errors must be real numbers, not {values.dtype}")
    if values.ndim < 2 or values.shape[2:] not in ((), (1,)):
        raise ValueError(f"errors must have shape (sequences, steps), not {values.shape}")
    shape = values.shape[:2]
    real = np.ones(shape, bool) if mask is None else to_numpy(mask, "mask").astype(bool)
    if real.shape not in (shape, (*shape, 1)):
        raise ValueError(f"mask must have the errors' shape, {shape}, not {real.shape}")
    real = real.reshape(shape)
    sizes = np.where(real, np.abs(values.reshape(shape), dtype=np.float64), 0.0)
    if not np.isfinite(sizes).all():
        sequence, step = np.argwhere(~np.isfinite(sizes))[0]
        raise ValueError(
            f"errors must be finite, but step {step} of sequence {sequence} holds "
            f"{values.reshape(shape)[sequence, step]}"
        )
    mean = sizes.sum(1) / np.maximum(real.sum(1), 1)
    return eta * sizes.max(1, initial=0.0) + (1 - eta) * mean
