"""What `StepWriter` and `EnvWriter` share: their settings, their name, and being restored."""

from collections.abc import Mapping
from itertools import count
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.buffer.protocols import Sink, Steps
from pertools.episodes.markers import Flags
from pertools.sampling.signals import SignalNames, Signals
from pertools.schemes.base import declared_signals
from pertools.storage import Layout, Structure
from pertools.support.arrays import check_range, reals, to_numpy
from pertools.support.checks import true_or_false, whole_number
from pertools.views.nstep import NStep, unclear_next_fields
from pertools.writers.cutting import Sequences, Shape
from pertools.writers.pending import SIGNAL, VERSION, Pending

MAX_ENVS = 2**24
_MAX_VALUE = float(np.finfo(np.float32).max)


class Writer:
    """A buffer, and the steps that are not yet its items. Its checkpoints carry those along."""

    OWN_FLAGS: ClassVar[tuple[str, ...]] = ()  # If it has any, its other fields are no markers.

    buffer: Sink
    _pending: Pending

    def __init__(
        self,
        buffer: Sink,
        n_step: NStep | None = None,
        sequences: Sequences | None = None,
        *,
        num_envs: int | None = None,
        name: str | None = None,
        pinned: bool = False,
    ) -> None:
        self._enter(buffer, Shape(n_step, sequences), name, num_envs=num_envs, pinned=pinned)

    def _enter(self, buffer: Sink, shape: Shape, name: str | None, **settings: Any) -> None:
        if not hasattr(type(buffer), "write_steps"):
            raise TypeError(
                f"{type(self).__name__} writes to a ReplayBuffer or a client, or to one part of a "
                f"Mix, not {buffer!r:.60}"
            )
        if not isinstance(name, str | None):
            raise TypeError(f"name must be text, not {name!r}")
        if "" in buffer.object_fields:
            raise ValueError(
                "a writer makes items with fields, but Objects() stores each item whole: name the "
                "fields that are objects, as in Objects('obs', 'next_obs')"
            )
        if settings["num_envs"] is not None:
            settings["num_envs"] = whole_number("num_envs", settings["num_envs"], 1, MAX_ENVS)
        settings["pinned"] = true_or_false("pinned", settings["pinned"])
        with buffer.lock:
            known: Any = buffer.writers.pending
            if name is None:
                base = type(self).__name__
                names = (base if number == 1 else f"{base}-{number}" for number in count(1))
                name = next(n for n in names if n not in known or known[n].is_waiting)
            pending = Pending(type(self), name, shape, settings)
            pending.check_eviction(buffer)
            if name in known:
                pending = _taken_over(known[name], pending)
            pending.hand_to(self, buffer)
            known[name] = pending

    @property
    def name(self) -> str:
        """Its name in `buffer.writers`."""
        return self._pending.name

    @property
    def num_envs(self) -> int | None:
        """The length of its steps' leading axis, or None if they have none."""
        return self._pending.num_envs

    @property
    def steps(self) -> int:
        """How many calls have given it a step. After Ctrl-C, this tells whether the last did."""
        return self._pending.progress.steps

    def __repr__(self) -> str:
        shape = self._pending.shape
        parts = [repr(part) for part in (shape.n_step, shape.sequences) if part]
        return f"{type(self).__name__}({', '.join([*parts, f'num_envs={self.num_envs}'])})"

    def discard(self) -> None:
        """Forget the steps that are not yet in the buffer, and end their episodes."""
        with self.buffer.lock:
            pending, everyone = self._pending, self._chosen(None)
            self.buffer.write_steps(self.name, pending.streams, Steps(None, np.arange(0), everyone))
            pending.discard()

    def _chosen(self, mask: ArrayLike | None) -> Flags:
        envs = self.num_envs or 1
        flags = np.ones(envs, bool) if mask is None else to_numpy(mask, "mask")
        if flags.dtype != bool or flags.size != envs:
            raise ValueError(
                f"mask must hold {envs} booleans, one for each environment, not {flags.dtype} of "
                f"shape {flags.shape}"
            )
        return flags.reshape(-1)

    def _values(self, errors: Any, signals: Signals, rows: int) -> dict[str, Any]:
        """The checked errors and signals of a step, as its ring keeps them."""
        given = {} if errors is None else {"errors": errors}
        if signals is not None:
            notes = self._pending.notes
            distinct = map(tuple, notes["distinct_signals"])
            names = SignalNames(declared_signals(self.buffer.scheme), (), distinct)
            names.check(signals)
            names.note(signals)
            notes["distinct_signals"] = sorted(names.distinct)
            given |= {f"{SIGNAL}{name}": values for name, values in signals.items()}
        for key, values in given.items():
            label = key if key == "errors" else f"the signal {key.removeprefix(SIGNAL)!r}"
            given[key] = reals(values, label, rows, "environment")
            check_range(given[key], label, -_MAX_VALUE, _MAX_VALUE)
        return given

    @classmethod
    def from_state(cls, buffer: ReplayBuffer, state: dict[str, Any]) -> Self:
        """Build a writer again on the loaded `buffer`, from its `state` in the checkpoint."""
        settings, saved = {"pinned": False} | state["settings"], state["pending"]
        n_step, sequences = settings.pop("n_step"), settings.pop("sequences")
        if saved["version"] == 1:
            n_step, saved = _upgraded(n_step, saved, buffer.layout)
        elif saved["version"] != VERSION:
            raise ValueError(f"writer format {saved['version']} is newer: upgrade pertools")
        shape = Shape(n_step and NStep(**n_step), sequences and Sequences(**sequences))
        pending = Pending(cls, state["name"], shape, settings)
        pending.resume(saved, buffer.object_fields)
        buffer.writers.pending[pending.name] = pending
        return pending.writer(buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.buffer, ReplayBuffer):  # A client's copy has no writers.
            raise TypeError("pass the client to the other process, and build its writer there")
        if self.buffer.writers.pending.get(self.name) is not self._pending:
            raise ValueError(f"this writer is no longer buffer.writers[{self.name!r}]")
        return _writer_of, (self.buffer, self.name)


def _writer_of(buffer: ReplayBuffer, name: str) -> Writer:
    writer = buffer.writers[name]
    writer._pending.is_waiting = False  # The copy has an owner, so no new writer may take it over.
    return writer


def _taken_over(saved: Pending, new: Pending) -> Pending:
    if not saved.is_waiting:
        raise ValueError(f"the buffer already has a writer named {new.name!r}: pick another")
    old, wanted = saved.keywords(), new.keywords()
    for n_step in filter(None, (old["n_step"], wanted["n_step"])):
        n_step["from_last"] = n_step["from_last"] or ()
    if saved.kind is not new.kind or old != wanted:
        raise ValueError(
            f"the buffer was saved with a {saved.kind.__name__} of {old}, not {wanted}; use those "
            f"settings, or drop its pending steps with `del buffer.writers[{new.name!r}]`"
        )
    saved.is_waiting = False
    return saved


def _upgraded(
    n_step: dict[str, Any] | None, saved: Mapping[str, Any], layout: Layout | None
) -> tuple[Any, dict[str, Any]]:
    """The `NStep` and the pending steps of version 1, in the present form."""
    length = saved["length"]
    # It kept no step that was already stored, so the next one has none to be held against.
    first = np.where(length > saved["start"], 0, length)
    new: dict[str, Any] = {"first": first, "refused": None, "gaps": None}
    if "fields" in saved:
        structure = Structure.of(saved["fields"])
        leaves = dict(zip(structure.names(), structure.flatten(saved["fields"]), strict=True))
        texts = [name for name, v in leaves.items() if len(v) and isinstance(v[0], str)]
        new["texts"] = [f.name for f in layout.fields if f.kind == "text"] if layout else texts
        options = saved.get("options", {}).items()
        new["values"] = {k if k == "pinned" else f"{SIGNAL}{k}": v for k, v in options}
        new["values"]["errors"] = saved["errors"]
        if n_step:  # It took every field whose name begins with "next" from the last step.
            unclear = unclear_next_fields(list(leaves), n_step["reward"])
            n_step = n_step | {"from_last": tuple(dict.fromkeys([*n_step["from_last"], *unclear]))}
    return n_step, {**saved, **new}
