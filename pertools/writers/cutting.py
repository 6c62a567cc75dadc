"""Which items are complete after a step, and what they hold. Nothing here changes any state."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools.episode_ends import FlagFields
from pertools.writers.nstep import NStep, Returns
from pertools.writers.sequences import Sequences, folded, sequence_errors
from pertools.writers.window import Flags, Indices, Window


class Due(NamedTuple):
    """Complete items, ordered by environment and then by time."""

    envs: Indices
    starts: Indices
    last: Indices | None  # the last step of each one's episode so far; None if none has ended


class Cut(NamedTuple):
    """How episodes become items. Without sequences, an item is a sequence of one step."""

    n_step: NStep | None
    sequences: Sequences | None
    overlap: int
    stride: int
    span: int  # the steps that one item reads

    @classmethod
    def of(cls, n_step: Any, sequences: Any) -> "Cut":
        """From the two parts, or from their keywords as a checkpoint keeps them."""
        n_step = NStep(**n_step) if isinstance(n_step, dict) else n_step
        sequences = Sequences(**sequences) if isinstance(sequences, dict) else sequences
        if not isinstance(n_step, NStep | None) or not isinstance(sequences, Sequences | None):
            raise TypeError(
                "a writer takes n_step=NStep(n, gamma) and sequences=Sequences(length), not "
                f"n_step={n_step!r:.60} and sequences={sequences!r:.60}"
            )
        length, overlap = (sequences.length, sequences.overlap) if sequences else (1, 0)
        span = length + (n_step.n - 1 if n_step else 0)
        return cls(n_step, sequences, overlap, length - overlap, span)

    def due(self, count: Indices, start: Indices, ended: Flags | None) -> tuple[Due, Indices]:
        """Given each episode's steps and its next item's start: the due items and new starts."""
        full = count - start == self.span
        if ended is None:
            envs = full.nonzero()[0]
            return Due(envs, start[envs], None), start + full * self.stride
        # An ended episode gives every item that holds a step which no earlier item held.
        unseen = np.maximum(count - start - self.overlap, (start == 0) & (count > 0))
        number = np.where(ended, -(-unseen // self.stride), full)
        envs = np.arange(len(count)).repeat(number)
        nth = np.arange(len(envs)) - envs.searchsorted(envs)
        due = Due(envs, start[envs] + nth * self.stride, count[envs] - 1)
        return due, (start + full * self.stride) * ~ended


class Cutter:
    """A `Cut` at work on one window."""

    def __init__(self, cut: Cut, window: Window, flags: FlagFields) -> None:
        self.window, self.sequences, self.flags = window, cut.sequences, flags
        if not flags.leaves:
            raise ValueError(
                "a step needs a 'terminated' (or 'done') field, with one flag for each "
                f"environment, to tell where episodes end, but this one has "
                f"{list(window.structure.keys)}; name yours with ReplayBuffer(..., end_flags=...)"
            )
        self.picky: bool | None = None  # whether the buffer refuses values that the window holds
        for part, name in ((cut.n_step, "discount"), (cut.sequences, "mask")):
            if part and name in window.structure.keys:
                raise ValueError(f"{type(part).__name__} adds the field {name!r}; rename yours")
        self.returns = cut.n_step and Returns(cut.n_step, window, flags)
        self.first_only = window.leaves(cut.sequences.first_only) if cut.sequences else []

    def items(self, due: Due, with_errors: bool) -> tuple[dict[str, Any], NDArray[Any] | None]:
        """The items with a leading axis, and their errors if every step of them has one."""
        window, (envs, times, last), mask = self.window, due, None
        origins, added = window.origins[envs], {}
        if self.sequences:
            length = self.sequences.length
            times = times[:, None] + np.arange(length)
            if last is None:
                mask = np.ones(times.shape, bool)
            else:
                mask = times <= last[:, None]
                times, last = np.minimum(times, last[:, None]), last.repeat(length)
            times, origins = times.reshape(-1), origins.repeat(length)
        if self.returns:
            leaves, added["discount"] = self.returns.gather(origins, times, last)
        else:
            leaves = window.take(origins + times % window.span)
        errors = window.errors[origins + times % window.span] if with_errors else None
        if errors is not None and np.isnan(errors).any():
            errors = None
        if self.sequences and mask is not None:
            leaves = [
                steps[::length] if leaf in self.first_only else folded(steps, mask)
                for leaf, steps in enumerate(leaves)
            ]
            added = {name: folded(steps, mask) for name, steps in added.items()} | {"mask": mask}
            if errors is not None:
                errors = sequence_errors(errors.reshape(mask.shape), mask, eta=self.sequences.eta)
        return window.structure.unflatten(iter(leaves)) | added, errors
