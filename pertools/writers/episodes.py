"""What both writers share: pending steps, and a step that either happens whole or not at all."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.storage.parts import Objects
from pertools.storage.structure import Structure
from pertools.support.arrays import check_range, reals, to_numpy
from pertools.support.checks import whole_number
from pertools.writers.base import Writer
from pertools.writers.cutting import Cut, Cutter, Due
from pertools.writers.window import Flags, Indices, Labels, Leaves, Window

PENDING_VERSION = 1
MAX_ENVS = 2**24
_MAX_ERROR = float(np.finfo(np.float32).max)


class Progress(NamedTuple):
    """All that a writer knows. It is replaced whole, so an interrupt never leaves half a step."""

    length: Indices  # steps of each environment's episode so far
    start: Indices  # the step at which its next item starts
    previous: Indices  # the id of its last item, or -1; kept only for a scheme that needs it
    steps: int = 0
    with_errors: bool = False
    cutter: Cutter | None = None
    held: Any = None  # a subclass's own


class EpisodeWriter(Writer):
    _guesses_flags = True

    def __init__(
        self,
        buffer: ReplayBuffer,
        n_step: Any,
        sequences: Any,
        num_envs: int | None,
        name: str | None,
    ) -> None:
        self.num_envs = (
            None if num_envs is None else whole_number("num_envs", num_envs, 1, MAX_ENVS)
        )
        self._envs, self._cut = self.num_envs or 1, Cut.of(n_step, sequences)
        self._progress = self._blank()
        self._labels: Labels = {}
        # A checkpoint, which gives a dict, must load whatever scheme was set before it.
        if isinstance(buffer, ReplayBuffer) and not isinstance(sequences, dict):
            self._check_scheme(buffer)
        parts = [part for part in getattr(buffer, "_parts", ()) if isinstance(part, Objects)]
        self._objects = frozenset(name for part in parts for name in part.fields or ("",))
        if "" in self._objects:
            raise ValueError(
                "a writer makes items with fields, but Objects() stores each item whole: name the "
                "fields that are objects, as in Objects('obs', 'next_obs')"
            )
        super().__init__(buffer, name)

    @property
    def steps(self) -> int:
        """How many calls have given it a step. After Ctrl-C, this tells whether the last did."""
        return self._progress.steps

    def __repr__(self) -> str:
        parts = [repr(part) for part in (self._cut.n_step, self._cut.sequences) if part]
        return f"{type(self).__name__}({', '.join([*parts, f'num_envs={self.num_envs}'])})"

    def discard(self) -> None:
        """Forget the steps that are not yet in the buffer."""
        with self.buffer.lock:
            blank = self._blank()
            self._progress = self._progress._replace(
                length=blank.length, start=blank.start, previous=blank.previous
            )

    def settings(self) -> dict[str, Any]:
        parts = {"n_step": self._cut.n_step, "sequences": self._cut.sequences}
        described = {key: part and dataclasses.asdict(part) for key, part in parts.items()}
        return described | {"num_envs": self.num_envs}

    def pending(self) -> Any:
        saved: dict[str, Any] = self._progress._asdict() | {"version": PENDING_VERSION}
        cutter: Any = saved.pop("cutter")
        if cutter is not None:
            window, live = cutter.window, self._live_cells()
            saved["fields"] = window.structure.unflatten(iter(window.take(live)))
            saved["errors"] = window.errors[live]
        return copy.deepcopy(saved | ({"labels": self._labels} if self._labels else {}))

    def resume(self, pending: Any) -> None:
        if pending["version"] != PENDING_VERSION:
            raise ValueError(f"writer format {pending['version']} is newer: upgrade pertools")
        saved = copy.deepcopy(pending)
        self._progress = Progress(**{key: saved[key] for key in Progress._fields if key in saved})
        self._labels = saved.get("labels", {})
        if "fields" in saved:
            cells = self._live_cells()
            window = self._window_like(saved["fields"], len(cells))
            window.put(cells, window.structure.flatten(saved["fields"]), saved["errors"])
            self._progress = self._progress._replace(cutter=self._cutter(window))

    def _blank(self) -> Progress:
        zeros = np.zeros(self._envs, np.int64)
        return Progress(zeros, zeros, zeros - 1)

    def _window_like(self, rows: Mapping[str, Any], count: int | None) -> Window:
        return Window.like(rows, count, self._envs, self._cut.span, self._objects)

    def _cutter(self, window: Window) -> Cutter:
        flags = self.buffer.end_flags.among(window.fields, guess=self._guesses_flags)
        return Cutter(self._cut, window, flags)

    def _live_cells(self) -> Indices:
        count, start, span = self._progress.length, self._progress.start, self._cut.span
        envs, offsets = (np.arange(span) < (count - start)[:, None]).nonzero()
        return envs * span + (start[envs] + offsets) % span

    def _check_scheme(self, buffer: ReplayBuffer) -> None:
        if self._cut.overlap and buffer.scheme.evict != "oldest":
            raise ValueError(
                f"overlapping sequences need evict='oldest', but {buffer.scheme!r} does not evict "
                "in order; change that keyword, or use overlap=0"
            )

    def _chosen(self, mask: ArrayLike | None) -> Flags:
        if mask is None:
            return np.ones(self._envs, bool)
        flags = to_numpy(mask, "mask")
        if flags.dtype != bool or flags.size != self._envs:
            raise ValueError(
                f"mask must hold {self._envs} booleans, one for each environment, not "
                f"{flags.dtype} of shape {flags.shape}"
            )
        return flags.reshape(-1)

    def _read(self, step: Mapping[str, Any]) -> tuple[Cutter, Leaves]:
        """A step's checked leaves, and the cutter whose window can hold them."""
        cutter = self._progress.cutter
        known = cutter.window if cutter else self._window_like(step, self.num_envs)
        window, leaves = known.read(step, self.num_envs, self._labels)
        if cutter is None or window is not known:
            cutter = self._cutter(window)
        return cutter, leaves

    def _write(
        self,
        cutter: Cutter,
        leaves: Leaves,
        errors: ArrayLike | None,
        ended: Flags,
        active: Flags | None = None,
        held: Any = None,
    ) -> Indices:
        """Take one step of the `active` environments, and store the items that it completes."""
        count, start, previous, steps, with_errors, _, _ = self._progress
        checked: Any = np.nan
        if errors is not None:
            checked, with_errors = reals(errors, "errors", self._envs, "environment"), True
            check_range(checked, "errors", -_MAX_ERROR, _MAX_ERROR)
        window = cutter.window
        window.put(window.origins + count % window.span, leaves, checked)
        if cutter.picky is not False and window.span > 1:
            self._try_out(cutter, np.arange(self._envs) if active is None else active.nonzero()[0])
        count = count + (1 if active is None else active)
        progress = Progress(count, start, previous, steps + 1, with_errors, cutter, held)
        return self._advance(progress, ended)

    def _try_out(self, cutter: Cutter, envs: Indices) -> None:
        """Refuse now a step that the buffer would refuse later, and then again at every step."""
        if not len(envs):
            return
        now = self._progress.length[envs]
        items, _ = cutter.items(Due(envs, now, now), False)
        self.buffer.check(items)
        if cutter.picky is None:
            cutter.picky = _refuses_extremes(self.buffer, items)

    def _advance(self, progress: Progress, ended: Flags) -> Indices:
        """Store the items that are due, and make `progress` the writer's."""
        buffer, (count, start, previous), rest = self.buffer, progress[:3], progress[3:]
        self._check_scheme(buffer)
        any_ended = np.count_nonzero(ended)
        due, start = self._cut.due(count, start, ended if any_ended else None)
        if any_ended:
            count, previous = count * ~ended, np.where(ended, -1, previous)
        after, sampler = Progress(count, start, previous, *rest), buffer.sampler
        if progress.cutter is None or not len(due.envs):
            self._progress = after
            return np.zeros(0, np.int64)
        items, errors = progress.cutter.items(due, progress.with_errors)
        follows = progress.previous[due.envs] if sampler.tracks_episodes else None
        added = sampler.added
        try:
            ids = buffer.extend(items, errors, follows=follows)
            self._progress = after if follows is None else self._linked(after, due, ids, ended)
        except BaseException:
            if sampler.added != added:  # Interrupted once the items were in.
                if follows is not None:
                    after = self._linked(after, due, self._newest(len(due.envs)), ended)
                self._progress = after
            raise
        return ids

    def _linked(self, progress: Progress, due: Due, ids: Indices, ended: Flags) -> Progress:
        """Tell the sampler which of these items follow each other, and note each one's last."""
        again = (due.envs[1:] == due.envs[:-1]).nonzero()[0]
        if len(again):
            self.buffer.sampler.link(ids[again + 1], ids[again])
        previous = progress.previous.copy()
        previous[due.envs] = ids
        previous[ended] = -1
        return progress._replace(previous=previous)

    def _newest(self, n: int) -> Indices:
        """The ids of the last n items added; -1 for those that did not fit."""
        kept = min(n, self.buffer.capacity)
        return np.concatenate([np.full(n - kept, -1), self.buffer.ids(np.arange(-kept, 0))])


def _refuses_extremes(buffer: ReplayBuffer, items: dict[str, Any]) -> bool:
    """Whether the buffer's dtypes are narrower than the items', or it refuses NaN."""
    structure = Structure.of(items)
    for extreme in ("min", "max", "nan"):
        leaves = [leaf[:1].copy() for leaf in structure.flatten(items)]
        for leaf in leaves:
            if leaf.dtype.kind == "f":
                leaf[...] = getattr(np.finfo(leaf.dtype), extreme, np.nan)
            elif leaf.dtype.kind in "iu":
                leaf[...] = getattr(np.iinfo(leaf.dtype), extreme, 0)
        try:
            buffer.check(structure.unflatten(iter(leaves)))
        except ValueError:
            return True
    return False
