"""How episodes are cut into items: which are complete after a step, and what they hold."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.episodes import Markers
from pertools.episodes.markers import Flags
from pertools.sampling.arguments import Ids
from pertools.storage import leaves_under
from pertools.support.arrays import to_numpy
from pertools.support.checks import real_number, whole_number
from pertools.support.frozen import REQUIRED, Checked, setting
from pertools.views.fields import MAX_STEPS, as_dict, field_names
from pertools.views.nstep import NStep, Returns
from pertools.views.window import windows_at
from pertools.writers.ring import StepRing


@dataclass(frozen=True)
class Sequences(Checked):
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

    length: int = setting(REQUIRED, whole_number, 1, MAX_STEPS)
    overlap: int = setting(0, whole_number)
    _: KW_ONLY
    first_only: tuple[str, ...] = setting((), field_names)
    eta: float = setting(0.9, real_number, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("overlap (less than the length)", self.overlap, 0, self.length - 1)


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


class Shape:
    """What a writer makes of steps. Without sequences, an item is a sequence of one step."""

    def __init__(self, n_step: NStep | None, sequences: Sequences | None) -> None:
        if not isinstance(n_step, NStep | None) or not isinstance(sequences, Sequences | None):
            raise TypeError(
                "a writer takes n_step=NStep(n, gamma) and sequences=Sequences(length), not "
                f"n_step={n_step!r:.60} and sequences={sequences!r:.60}"
            )
        self.n_step = n_step
        self.sequences = sequences
        self.reshapes = bool(n_step or sequences)  # whether an item differs from its step
        length = sequences.length if sequences else 1
        self.span = length + (n_step.n - 1 if n_step else 0)  # the most steps in one item
        self._overlap = sequences.overlap if sequences else 0
        self._stride = length - self._overlap

    def due(self, first: Ids, start: Ids, count: Ids, ended: Flags | None) -> tuple[Ids, Ids, Ids]:
        """The complete items' environments and first steps, and where the next items start.

        Steps are counted for each environment: its episode began at `first`, its next item starts
        at `start`, and it has had `count`.
        """
        overlap, stride = self._overlap, self._stride
        full = count - start == self.span
        if ended is None:
            (envs,) = full.nonzero()
            if len(envs) == len(count):
                return envs, start, start + stride
            return envs, start[envs], start + full * stride
        # An ended episode gives every item that holds a step which no earlier item held.
        unseen = np.maximum(count - start - overlap, (start == first) & (count > first))
        envs = np.arange(len(count)).repeat(np.where(ended, -(-unseen // stride), full))
        nth = np.arange(len(envs)) - envs.searchsorted(envs)
        return envs, start[envs] + nth * stride, np.where(ended, count, start + full * stride)


class Cutter:
    """Makes items of the steps in a ring, with the readers of the views."""

    def __init__(
        self, shape: Shape, markers: Markers, not_markers: tuple[str, ...], finds_ends: bool
    ) -> None:
        self.markers = markers
        self.not_markers = not_markers  # fields that the buffer must not read as markers either
        self.finds_ends = finds_ends  # whether anything depends on where episodes end
        self._n_step = n_step = shape.n_step
        self._sequences = sequences = shape.sequences
        layout = markers.layout
        self._nest = as_dict("NStep", layout, ["discount"] if n_step else [])
        as_dict("Sequences", layout, ["mask"] if sequences else [])
        self._returns = n_step and Returns(markers, n_step.reward, n_step.from_last)
        first_only = sequences.first_only if sequences else ()
        self._first_only = leaves_under("Sequences", first_only, layout.names)
        is_numbers = all(layout.fields[leaf].is_numeric for leaf in markers.leaves)
        self._expected = markers.expectations() if is_numbers else None

    def just_goes_on(self, ring: StepRing, cells: Ids) -> bool:
        """Whether the bytes of these steps show at a glance that none ends or begins an episode."""
        if self._expected is None:
            return False
        constants, pairs = self._expected
        columns = ring.store.rows.columns
        for leaf, value in constants.items():
            if columns[leaf][cells].tobytes() != value.tobytes() * len(cells):
                return False
        before = ring.predecessors[cells]
        return all(columns[i][cells].tobytes() == columns[j][before].tobytes() for i, j in pairs)

    def items(self, ring: StepRing, cells: Ids, count: Ids | None) -> tuple[dict[str, Any], Any]:
        """The items that start in these cells, and their errors: NaN where a step lacks one.

        Unless all items are whole, `count` says how many steps each environment has had.
        """
        n_step, sequences = self._n_step, self._sequences
        added: dict[str, Any] = {}
        links = ring.links(count) if n_step or sequences else None
        if sequences:
            cells, mask = windows_at(links, cells, 0, sequences.length)
        if n_step and self._returns:
            leaves, discount = self._returns.read(n_step, ring.store, links, cells.ravel())
            if sequences:
                leaves = [leaf.reshape(cells.shape + leaf.shape[1:]) for leaf in leaves]
            added["discount"] = discount.reshape(cells.shape)
        else:
            leaves = ring.store.take(cells)
        errors = ring.values["errors"][cells] if "errors" in ring.values else None
        if sequences:
            leaves = [
                leaf[:, 0] if i in self._first_only else leaf for i, leaf in enumerate(leaves)
            ]
            added["mask"] = mask
            if errors is not None:
                mixed = sequence_errors(np.nan_to_num(errors), mask, eta=sequences.eta)
                errors = np.where((np.isnan(errors) & mask).any(1), np.nan, mixed)
        return self._nest(leaves) | added, errors
