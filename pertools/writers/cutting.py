"""How episodes are cut into items: which are complete after a step, and what they hold."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.episode_ends import FlagFields
from pertools.storage import leaves_under
from pertools.support.arrays import to_numpy
from pertools.support.checks import real_number, whole_number
from pertools.views.fields import MAX_STEPS, field_names
from pertools.views.nstep import NStep, Returns, Sources
from pertools.writers.ring import Flags, Indices, Leaves, StepRing


@dataclass(frozen=True)
class Sequences:
    """Makes each item of a writer `length` consecutive steps of one episode, on a new first axis.

    An episode's last sequence is padded with zeros, and a new field `mask` is true at real steps.

    Args:
        length: The steps in a sequence, from 1 to 100,000.
        overlap: The steps that it shares with the one before; by default 0. An overlap needs a
            scheme with `evict="oldest"`.
        first_only: Fields to keep for the first step alone, such as a recurrent state.
        eta: How the errors that are given with steps are mixed, as in `sequence_errors`; by
            default 0.9.
    """

    length: int
    overlap: int = 0
    _: KW_ONLY
    first_only: tuple[str, ...] = ()
    eta: float = 0.9

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1, MAX_STEPS)
        vars(self).update(
            length=length,
            overlap=whole_number("overlap (less than the length)", self.overlap, 0, length - 1),
            first_only=field_names("first_only", self.first_only),
            eta=real_number("eta", self.eta, high=1),
        )


def sequence_errors(
    errors: ArrayLike, mask: ArrayLike | None = None, *, eta: float = 0.9
) -> NDArray[np.float64]:
    """One error a sequence, as in R2D2: eta · max + (1 − eta) · mean of its steps' |errors|.

    >>> sequence_errors([[1.0, -3.0, 99.0]], mask=[[True, True, False]])
    array([2.9])

    Args:
        errors: Signed errors, of shape (sequences, steps).
        mask: True at the real steps; by default all are. The others play no part, whatever they
            hold, and a sequence without any gets 0.
        eta: The weight of the largest error, from 0 to 1; by default 0.9.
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


class Due(NamedTuple):
    """Complete items, ordered by environment and then by time."""

    envs: Indices
    starts: Indices
    last: Indices | None  # the last step of each one's episode so far; None if none has ended


class Cutter:
    """Makes items of the steps in a ring. Without sequences, an item is a sequence of one step."""

    def __init__(
        self, ring: StepRing, flags: FlagFields, n_step: NStep | None, sequences: Sequences | None
    ) -> None:
        self.ring, self.flags, self.sequences = ring, flags, sequences
        if not flags.leaves:
            raise ValueError(
                "a step needs a 'terminated' (or 'done') field, with one flag for each "
                f"environment, to tell where episodes end, but this one has "
                f"{list(ring.structure.keys)}; name yours with ReplayBuffer(..., end_flags=...)"
            )
        for part, name in ((n_step, "discount"), (sequences, "mask")):
            if part and name in ring.structure.keys:
                raise ValueError(f"{type(part).__name__} adds the field {name!r}; rename yours")
        self.returns = n_step and Returns(
            n_step, Sources.of(ring.fields, flags, n_step.reward, n_step.from_last)
        )
        self.ahead = np.arange(n_step.n if n_step else 1)[:, None]
        first_only = sequences.first_only if sequences else ()
        self.first_only = leaves_under("Sequences", first_only, ring.names)
        self.length, self.overlap = (sequences.length, sequences.overlap) if sequences else (1, 0)

    def due(self, count: Indices, start: Indices, ended: Flags | None) -> tuple[Due, Indices]:
        """Given each episode's steps and its next item's start: the due items and new starts."""
        full, stride = count - start == self.ring.span, self.length - self.overlap
        if ended is None:
            envs = full.nonzero()[0]
            return Due(envs, start[envs], None), start + full * stride
        # An ended episode gives every item that holds a step which no earlier item held.
        unseen = np.maximum(count - start - self.overlap, (start == 0) & (count > 0))
        envs = np.arange(len(count)).repeat(np.where(ended, -(-unseen // stride), full))
        nth = np.arange(len(envs)) - envs.searchsorted(envs)
        due = Due(envs, start[envs] + nth * stride, count[envs] - 1)
        return due, (start + full * stride) * ~ended

    def items(self, due: Due, with_errors: bool) -> tuple[dict[str, Any], NDArray[Any] | None]:
        """The items with a leading axis, and their errors if every step of them has one."""
        ring, (envs, times, last), length = self.ring, due, self.length
        origins, added = ring.origins[envs], {}
        if self.sequences:
            times = times[:, None] + np.arange(length)
            mask = np.ones(times.shape, bool) if last is None else times <= last[:, None]
            if last is not None:
                times, last = np.minimum(times, last[:, None]), last.repeat(length)
            times, origins = times.reshape(-1), origins.repeat(length)
        if self.returns:
            leaves, added["discount"] = self._n_steps(self.returns, origins, times, last)
        else:
            leaves = ring.take(origins + times % ring.span)
        errors = ring.errors[origins + times % ring.span] if with_errors else None
        if errors is not None and np.isnan(errors).any():
            errors = None
        if self.sequences:
            leaves = [
                steps[::length] if leaf in self.first_only else _folded(steps, mask)
                for leaf, steps in enumerate(leaves)
            ]
            added = {name: _folded(steps, mask) for name, steps in added.items()} | {"mask": mask}
            if errors is not None:
                errors = sequence_errors(errors.reshape(mask.shape), mask, eta=self.sequences.eta)
        return ring.structure.unflatten(iter(leaves)) | added, errors

    def _n_steps(
        self, returns: Returns, origins: Indices, times: Indices, last: Indices | None
    ) -> tuple[Leaves, NDArray[Any]]:
        """The leaves and discounts of the n-step items that start at `times`."""
        reached, reward, from_last = times + self.ahead, returns.reward, returns.from_last
        cells = origins + (reached if last is None else np.minimum(reached, last)) % self.ring.span
        first, final = cells[0], cells[-1]
        leaves = [
            array.take(cells if leaf == reward else final if leaf in from_last else first, 0)
            for leaf, array in enumerate(self.ring.arrays)
        ]
        if last is None:
            discount = returns.discounts[-1:].repeat(len(times))
        else:
            leaves[reward][reached > last] = 0
            discount = returns.discounts[np.minimum(last - times + 1, len(reached))]
            if (terminal := self.flags.terminal(leaves)) is not None:
                discount[terminal] = 0
        leaves[reward] = returns.total(leaves[reward])
        return leaves, discount


def _folded(steps: NDArray[Any], mask: Flags) -> NDArray[Any]:
    """Rows of steps as sequences, blank where the mask is False."""
    sequences = steps.reshape(*mask.shape, *steps.shape[1:])
    if not mask[:, -1].all():
        is_text = steps.dtype.hasobject and isinstance(steps[0], str)
        sequences[~mask] = "" if is_text else None if steps.dtype.hasobject else 0
    return sequences
