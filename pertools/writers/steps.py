"""Steps given as dicts, from any source. A step happens whole or not at all."""

import copy
import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.episode_ends import EndFlags
from pertools.schemes.base import declared_signals
from pertools.storage import Field, Layout
from pertools.support.arrays import check_range, reals, to_numpy
from pertools.support.checks import true_or_false, whole_number
from pertools.views import NStep
from pertools.writers.base import Writer
from pertools.writers.cutting import Cutter, Due, Sequences
from pertools.writers.links import store_steps
from pertools.writers.ring import Flags, Indices, Labels, Leaves, StepRing, fields_of

PENDING_VERSION = 1
MAX_ENVS = 2**24
_NONE: Mapping[str, Any] = MappingProxyType({})
_MAX_ERROR = float(np.finfo(np.float32).max)


class Progress(NamedTuple):
    """All that a writer knows. It is replaced whole, so an interrupt never leaves half a step."""

    length: Indices  # steps of each environment's episode so far
    start: Indices  # the step at which its next item starts
    previous: Indices  # the id of its last item, or -1; kept only for a buffer that links steps
    steps: int = 0
    with_errors: bool = False
    cutter: Cutter | None = None  # made at the first step
    held: Any = None  # what an `EnvWriter` keeps from one call to the next


class EpisodeWriter(Writer):
    """What `StepWriter` and `EnvWriter` share: each environment's pending steps."""

    buffer: Any  # or a client

    def __init__(
        self,
        buffer: ReplayBuffer,
        n_step: NStep | None = None,
        sequences: Sequences | None = None,
        *,
        num_envs: int | None = None,
        name: str | None = None,
        pinned: bool = False,
    ) -> None:
        restored = isinstance(sequences, dict)  # A checkpoint keeps the two parts' keywords.
        n_step = NStep(**n_step) if isinstance(n_step, dict) else n_step
        sequences = Sequences(**sequences) if isinstance(sequences, dict) else sequences
        if not isinstance(n_step, NStep | None) or not isinstance(sequences, Sequences | None):
            raise TypeError(
                "a writer takes n_step=NStep(n, gamma) and sequences=Sequences(length), not "
                f"n_step={n_step!r:.60} and sequences={sequences!r:.60}"
            )
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, 1, MAX_ENVS)
        self._n_step, self._sequences, self.num_envs = n_step, sequences, num_envs
        self._span = (sequences.length if sequences else 1) + (n_step.n - 1 if n_step else 0)
        self._envs, self._pinned = num_envs or 1, true_or_false("pinned", pinned)
        self._is_remote = hasattr(buffer, "write_steps")  # a client, which knows no ids
        self._objects: frozenset[str] = getattr(buffer, "object_fields", frozenset())
        if "" in self._objects:
            raise ValueError(
                "a writer makes items with fields, but Objects() stores each item whole: name the "
                "fields that are objects, as in Objects('obs', 'next_obs')"
            )
        zeros = np.zeros(self._envs, np.int64)
        self._progress = Progress(zeros, zeros, zeros - 1)
        self._labels: Labels = {}
        self._trusted: tuple[Any, Any] = (None, None)  # a cutter, and a layout that holds its items
        if isinstance(buffer, ReplayBuffer) and not restored:  # A checkpoint must always load.
            self._check_eviction(buffer)
        super().__init__(buffer, name)

    @property
    def steps(self) -> int:
        """How many calls have given it a step. After Ctrl-C, this tells whether the last did."""
        return self._progress.steps

    def __repr__(self) -> str:
        parts = [repr(part) for part in (self._n_step, self._sequences) if part]
        return f"{type(self).__name__}({', '.join([*parts, f'num_envs={self.num_envs}'])})"

    def discard(self) -> None:
        """Forget the steps that are not yet in the buffer."""
        with self.buffer.lock:
            zeros = np.zeros(self._envs, np.int64)
            self._progress = Progress(zeros, zeros, zeros - 1, *self._progress[3:])
            if self._is_remote:
                self.buffer.cut(self.name)

    def settings(self) -> dict[str, Any]:
        """The keywords that build this writer again, apart from the buffer and the name."""
        parts = {"n_step": self._n_step, "sequences": self._sequences}
        described = {key: part and dataclasses.asdict(part) for key, part in parts.items()}
        return described | {"num_envs": self.num_envs} | ({"pinned": True} if self._pinned else {})

    def pending(self) -> Any:
        """A copy of the steps that are not yet items."""
        saved: dict[str, Any] = self._progress._asdict() | {"version": PENDING_VERSION}
        if (cutter := saved.pop("cutter")) is not None:
            ring, cells = cutter.ring, self._pending_cells()
            saved["fields"] = ring.structure.unflatten(iter(ring.take(cells)))
            saved["errors"] = ring.errors[cells]
            if ring.options:
                saved["options"] = {name: array[cells] for name, array in ring.options.items()}
        return copy.deepcopy(saved | ({"labels": self._labels} if self._labels else {}))

    def resume(self, pending: Any) -> None:
        """Hold saved steps in place of its own.

        Args:
            pending: What `pending` returned.
        """
        if pending["version"] != PENDING_VERSION:
            raise ValueError(f"writer format {pending['version']} is newer: upgrade pertools")
        saved = copy.deepcopy(pending)
        self._progress = Progress(**{key: saved[key] for key in Progress._fields if key in saved})
        self._labels = saved.get("labels", {})
        if "fields" in saved:
            cells = self._pending_cells()
            ring = self._ring_for(saved["fields"], len(cells))
            ring.put(cells, ring.structure.flatten(saved["fields"]), saved["errors"])
            ring.put_options(cells, saved.get("options", {}))
            self._progress = self._progress._replace(cutter=self._cutter_for(ring))

    def _pending_cells(self) -> Indices:
        count, start, span = self._progress.length, self._progress.start, self._span
        envs, offsets = (np.arange(span) < (count - start)[:, None]).nonzero()
        return envs * span + (start[envs] + offsets) % span

    def _ring_for(self, steps: Mapping[str, Any], count: int | None) -> StepRing:
        return StepRing(*fields_of(steps, count, self._objects), self._envs, self._span)

    def _cutter_for(self, ring: StepRing) -> Cutter:
        return Cutter(ring, self._end_flags(ring).among(ring.fields), self._n_step, self._sequences)

    def _end_flags(self, ring: StepRing) -> EndFlags:
        return self.buffer.end_flags

    def _check_eviction(self, buffer: ReplayBuffer) -> None:
        if self._sequences and self._sequences.overlap and buffer.scheme.evict != "oldest":
            raise ValueError(
                f"overlapping sequences need evict='oldest', but {buffer.scheme!r} does not evict "
                "in order; change that keyword, or use overlap=0"
            )

    def _chosen(self, mask: ArrayLike | None) -> Flags:
        flags = np.ones(self._envs, bool) if mask is None else to_numpy(mask, "mask")
        if flags.dtype != bool or flags.size != self._envs:
            raise ValueError(
                f"mask must hold {self._envs} booleans, one for each environment, not "
                f"{flags.dtype} of shape {flags.shape}"
            )
        return flags.reshape(-1)

    def _read(self, step: Mapping[str, Any]) -> tuple[Cutter, Leaves]:
        """A step's checked leaves, and the cutter whose ring can hold them."""
        cutter = self._progress.cutter
        known = cutter.ring if cutter else self._ring_for(step, self.num_envs)
        ring, leaves = known.read(step, self.num_envs, self._labels)
        return cutter if cutter and ring is known else self._cutter_for(ring), leaves

    def _write(
        self,
        cutter: Cutter,
        leaves: Leaves,
        errors: ArrayLike | None,
        ended: Flags,
        active: Flags | None = None,
        held: Any = None,
        options: Mapping[str, Any] = _NONE,
    ) -> Any:
        """Take one step of the `active` environments, and store the items that it completes."""
        count, start, previous, steps, with_errors, _, _ = self._progress
        checked: Any = np.nan
        if errors is not None:
            checked, with_errors = reals(errors, "errors", self._envs, "environment"), True
            check_range(checked, "errors", -_MAX_ERROR, _MAX_ERROR)
        ring, cells = cutter.ring, cutter.ring.origins + count % self._span
        ring.put(cells, leaves, checked)
        if options or ring.options:
            ring.put_options(cells, options)
        layout = self.buffer.layout
        if self._span > 1 and self._trusted != (cutter, layout):
            self._check_early(cutter, layout, active)
        count = count + (1 if active is None else active)
        progress = Progress(count, start, previous, steps + 1, with_errors, cutter, held)
        return self._advance(progress, ended)

    def _check_early(self, cutter: Cutter, layout: Layout | None, active: Flags | None) -> None:
        """Refuse now a step that the buffer would refuse later, and then again at every step."""
        envs = np.arange(self._envs) if active is None else active.nonzero()[0]
        if len(envs):
            now = self._progress.length[envs]
            items, _ = cutter.items(Due(envs, now, now), False)
            self.buffer.check(items)
            if layout and all(map(_holds_any, layout.fields, layout.structure.flatten(items))):
                self._trusted = cutter, layout

    def _advance(self, progress: Progress, ended: Flags) -> Any:
        """Store the items that are due, and make `progress` the writer's."""
        buffer, (count, start, previous), cutter = self.buffer, progress[:3], progress.cutter
        self._check_eviction(buffer)
        if cutter is None:
            self._progress = progress
            return None if self._is_remote else np.zeros(0, np.int64)
        ends = ended if np.count_nonzero(ended) else None
        due, start = cutter.due(count, start, ends)
        items, errors = cutter.items(due, progress.with_errors) if len(due.envs) else (None, None)
        options = self._options_of(cutter.ring, due) if cutter.ring.options else {}
        if self._pinned:
            options["pinned"] = True
        counter = buffer if self._is_remote else buffer.sampler
        ids, previous, added = None, previous.copy(), counter.added
        after = Progress(count if ends is None else count * ~ends, start, previous, *progress[3:])
        try:
            if not self._is_remote:
                ids = store_steps(buffer, previous, items, errors, due.envs, ends, **options)
            elif items is not None or ends is not None:
                buffer.write_steps(self.name, items, errors, due.envs, ends, **options)
            self._progress = after
        except BaseException:
            if counter.added != added:  # It came once the items were in.
                self._progress = after
            raise
        return ids

    def _options_of(self, ring: StepRing, due: Due) -> dict[str, Any]:
        """The `signals` and `pinned` of these items, which are those of their first steps."""
        cells = ring.origins[due.envs] + due.starts % ring.span
        given = {name: array[cells] for name, array in ring.options.items()}
        pinned = given.pop("pinned", np.zeros(0)) == 1
        signals = {
            name: np.where(np.isnan(given[name]), default, given[name])
            for name, default in declared_signals(self.buffer.scheme).items()
            if name in given and not np.isnan(given[name]).all()
        }
        options: dict[str, Any] = {"signals": signals} if signals else {}
        return options | ({"pinned": bool(pinned.all()) or pinned} if pinned.any() else {})


def checked_signals(signals: Any, count: int) -> dict[str, Any]:
    """`count` finite numbers for each name."""
    if not isinstance(signals, Mapping | None):
        raise TypeError(f"signals must be a dict such as {{'std': stds}}, not {signals!r:.60}")
    checked = {}
    for name, values in (signals or {}).items():
        checked[name] = reals(values, f"the signal {name!r}", count, "environment")
        check_range(checked[name], f"the signal {name!r}", -_MAX_ERROR, _MAX_ERROR)
    checked.pop("pinned", None)  # No scheme can declare that.
    return checked


def _holds_any(field: Field, leaf: Any) -> bool:
    """Whether a buffer's field takes every value of this leaf's dtype."""
    if not field.is_numeric:
        return field.kind == "object" and not field.began_as_none
    alike = leaf.dtype.kind in ("b", field.dtype.kind)
    return alike and np.can_cast(leaf.dtype, field.dtype) and not field.finite


class StepWriter(EpisodeWriter):
    """Turns steps into a buffer's items, keeping environments and episodes apart.

    A step is a dict, nested or not, with an end flag such as `terminated`, `truncated` or `done`.

    >>> buffer = ReplayBuffer(100)
    >>> writer = StepWriter(buffer, NStep(2, gamma=0.5))
    >>> for t in range(3):
    ...     ids = writer.add({"obs": t, "reward": 1.0, "next_obs": t + 1, "terminated": t == 2})
    >>> items = buffer.get(buffer.ids())
    >>> items["reward"], items["next_obs"], items["discount"]
    (array([1.5, 1.5, 1. ]), array([2, 3, 3]), array([0.25, 0.  , 0.  ]))

    Args:
        buffer: Where the items go. With a client of `serve` in its place, no call returns ids.
        n_step: An `NStep`, to store n-step returns. By default each step is an item.
        sequences: A `Sequences`, to store sequences of steps, or of n-step returns.
        num_envs: The length of the leading axis that every field then has. By default there is one
            environment and no such axis.
        name: Its name in `buffer.writers`; by default `StepWriter`, `StepWriter-2` and so on. Built
            on a loaded buffer, a writer takes over the steps that were saved under its name.
        pinned: With `True` all of its items are pinned, as for demonstrations; by default `False`.
    """

    def add(
        self,
        step: Any,
        errors: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
        pinned: bool = False,
    ) -> Indices:
        """Take a copy of one step, and return the ids of the items that it completes.

        Args:
            step: A dict or a NamedTuple.
            errors: One for each environment, which gives its item the first priority.
            mask: True for the environments that have stepped; by default all. The rows of the
                others are passed over.
            signals: For each name, a number an environment. An item gets those of its first step.
            pinned: With `True` the items that start at this step are pinned.
        """
        if type(step) is not dict:
            step = step._asdict() if hasattr(step, "_asdict") else step
            if not isinstance(step, Mapping):
                raise TypeError(f"a step is a dict or a NamedTuple, not a {type(step).__name__}")
        options = {} if signals is None else checked_signals(signals, self._envs)
        if pinned is not False:
            options["pinned"] = true_or_false("pinned", pinned)
        with self.buffer.lock:
            if self._progress.cutter is None:
                self._labels = {}  # A first step that was refused settles nothing.
            cutter, leaves = self._read(step)
            ended, active = cutter.flags.ended(leaves), None if mask is None else self._chosen(mask)
            ended = ended if active is None else ended & active
            return self._write(cutter, leaves, errors, ended, active, None, options)

    def end_episode(self, mask: ArrayLike | None = None) -> Indices:
        """Cut running episodes, as a time limit would, and return the ids of their last items.

        Args:
            mask: True for the environments whose episodes end; by default all.
        """
        with self.buffer.lock:
            return self._advance(self._progress, self._chosen(mask))
