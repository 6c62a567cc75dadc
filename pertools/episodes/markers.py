"""The markers among a step's fields, and what they say of each step."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pertools.episodes.flags import FLAGS, WELL_KNOWN, EndFlags, likely_meaning, may_be_end_flag
from pertools.episodes.observations import are_comparable, differ, observation_pairs
from pertools.storage import Layout
from pertools.support.arrays import as_dict, to_numpy
from pertools.support.checks import a_few, suggestion

Flags = NDArray[np.bool_]
Columns = Any  # a dict or list: the values of leaves, by index, each with a leading axis
MAX_GAPS = 8  # among the last GAP_WINDOW links of a stream
GAP_WINDOW = 64
_ABSENT = object()


class Marker(NamedTuple):
    """A leaf of a step, or what lies `inside` it: a labelled column, or keys of an object."""

    name: str
    leaf: int
    dtype: np.dtype[Any]
    size: int
    inside: int | tuple[Any, ...] | None = None

    def read(self, columns: Columns) -> Any:
        values = columns[self.leaf]
        if isinstance(self.inside, tuple):
            parts = [to_numpy(_part(value, self.inside), self.name) for value in values]
            return np.array(parts).reshape(len(values), self.size)
        return values if self.inside is None else values[:, self.inside]


class Markers:
    """Reads the ends of episodes from steps of one layout.

    Args:
        flags: What the buffer has been told.
        layout: The steps' fields.
        first: One step's objects, by leaf, since markers may lie within those. Without it, the
            declared ones are taken to be there.

    Attributes:
        pairs: The leaves of the observation that are compared, each with that of the next one.
        end_markers: Those that tell how a step ends.
        marker_leaves: The leaves of all markers.
        leaves: All that is read of a step.
        leaves_before: All that is read of the step before it.
    """

    def __init__(self, flags: EndFlags, layout: Layout, first: Columns | None = None) -> None:
        self.flags = flags
        self.layout = layout
        self._candidates = list(_candidates(layout, flags, first or {}))
        self._found = [
            (marker, meaning)
            for marker in self._candidates
            if (meaning := flags.meanings.get(marker.name)) and self._can_be(marker, meaning)
        ]
        fields = layout.fields
        pairs = observation_pairs(layout.names)
        self._observed = {leaf for pair in pairs for leaf in pair}
        self.pairs = [
            p for p in pairs if flags.check_gaps and are_comparable(*(fields[i] for i in p))
        ]
        self._ids = self._with("episode")
        self.end_markers = self._with(*FLAGS, "continues")
        self.marker_leaves = {marker.leaf for marker, _ in self._found}
        self.leaves = self.marker_leaves.union(*self.pairs)
        self.leaves_before = (*(m.leaf for m in self._ids), *(later for _, later in self.pairs))

    @staticmethod
    @lru_cache(256)
    def of(flags: EndFlags, layout: Layout) -> "Markers":
        """For reading stored steps."""
        return Markers(flags, layout)

    def _is_certain(self, marker: Marker) -> bool:
        """Whether its name can mean nothing else."""
        return marker.name in FLAGS or marker.name in self.flags.named

    def _has_flag_dtype(self, marker: Marker) -> bool:
        is_duration = marker.name == "timeout" and not self._is_certain(marker)
        return marker.dtype.kind in ("b" if is_duration else "biuf")

    def _can_be(self, marker: Marker, meaning: str) -> bool:
        # Earlier releases took a flag with several values as raised if any was.
        fits = marker.size == 1 or (self.flags.is_trusted and self._is_certain(marker))
        return meaning == "episode" or (fits and self._has_flag_dtype(marker))

    def _with(self, *meanings: str) -> list[Marker]:
        return [marker for marker, meaning in self._found if meaning in meanings]

    # What is refused

    def check(self) -> None:
        """Refuse steps in which the ends of episodes are missing, or can be read in two ways."""
        flags = self.flags
        names = [marker.name for marker in self._candidates]
        if flags.is_trusted:
            return
        for name, meaning in flags.named.items():
            if meaning and name not in names:
                raise ValueError(
                    f"end_flags names the field {name!r}, which the step lacks: "
                    f"{suggestion(name, names)}"
                )
        settled = {m.name for m, _ in self._found} | {n for n, m in flags.named.items() if not m}
        others = [marker for marker in self._candidates if marker.name not in settled]
        if misfits := [marker.name for marker in others if self._is_misfit(marker)]:
            self._refuse(
                f"{a_few(misfits)} must be one flag for each step. For several environments use a "
                "writer with num_envs, and for several agents add a field that says when all are "
                "done. If it is no marker",
                dict.fromkeys(misfits),
            )
        scalars = [m for m in others if m.size == 1 and m.leaf not in self._observed]
        guesses = {marker.name: likely_meaning(marker.name, marker.dtype) for marker in scalars}
        if unclear := {name: meaning for name, meaning in guesses.items() if meaning}:
            self._refuse(
                f"datasets mark their episodes by {a_few(list(unclear))}, but not all in one way. "
                "A flag is 'terminated', 'truncated' or 'done' (either) where it is true; "
                "'continues' is 0 on a terminated step, 'starts' is true on a first step, "
                "'episode' is an id, and None is no marker. For the usual meaning",
                (self._as_cuts() if "continues" in unclear.values() else {}) | unclear,
            )
        if flags.needs_marker and not self._found:
            likely = [m.name for m in scalars if may_be_end_flag(m.name, m.dtype)]
            self._refuse(
                f"none of the fields {a_few(names)} is known to mark where an episode ends. If "
                "none does, give end_flags={} and call end_episode(), or give extend its ends=. If "
                "one does",
                {likely[-1] if likely else "<its name>": "done"},
            )

    def _is_misfit(self, marker: Marker) -> bool:
        """Whether a field that is not read as a flag is named as one, or lies within one."""
        if not self._has_flag_dtype(marker):
            return self._is_certain(marker)
        return not self.flags.meanings.keys().isdisjoint(
            (marker.name, marker.name.rpartition(".")[0])
        )

    def _as_cuts(self) -> dict[str, str]:
        """Beside a field such as `masks`, an undeclared `terminals` may only cut a trajectory."""
        return {m.name: "truncated" for m in self._with("terminated") if not self._is_certain(m)}

    def _refuse(self, problem: str, more: Mapping[str, str | None]) -> NoReturn:
        named = {**self.flags.named, **more}
        raise ValueError(f"{problem}, build the buffer with end_flags={named!r}")

    # What they say

    def _raised(self, columns: Columns, *meanings: str) -> Any:
        """Which steps raise a marker with one of these meanings. None if there is no such one."""
        raised = None
        for marker, meaning in self._found:
            if meaning in meanings:
                values = marker.read(columns)
                if meaning == "continues":
                    flags = values == 0
                else:
                    flags = values != 0 if self._is_certain(marker) else values == 1
                if flags.ndim > 1:
                    flags = flags.reshape(len(flags), marker.size).any(1)
                raised = flags if raised is None else raised | flags
        return raised

    def ended(self, columns: Columns, count: int) -> Flags:
        """Which steps say that they are the last of their episode."""
        if self._with("continues") and (cuts := self._as_cuts()):
            terminated = _on_host(self._raised(columns, "terminated"), count)
            if (terminated & ~_on_host(self._raised(columns, "continues"), count)).any():
                self._refuse(
                    f"a step is terminated by {a_few(list(cuts))}, yet continues by "
                    f"{self._with('continues')[0].name!r}. If the former only cuts an episode",
                    cuts,
                )
        return _on_host(self._raised(columns, *FLAGS, "continues"), count)

    def terminal(self, columns: Columns) -> Any:
        """After which steps there is nothing to bootstrap from. None if no marker can tell."""
        if (terminated := self._raised(columns, "terminated", "continues")) is not None:
            return terminated
        done, truncated = self._raised(columns, "done"), self._raised(columns, "truncated")
        return done if done is None or truncated is None else done & ~truncated

    def started(self, columns: Columns, count: int) -> Flags:
        return _on_host(self._raised(columns, "starts"), count)

    def change_episode(self, earlier: Columns, later: Columns, count: int) -> Flags:
        """Where two steps have different ids of episodes."""
        changed = np.zeros(count, bool)
        for marker in self._ids:
            changed |= differ(marker.read(earlier), marker.read(later))
        return changed

    def leave_gap(self, earlier: Columns, later: Columns, count: int) -> Flags:
        """Where a step's observation is not the earlier step's next one."""
        fields = self.layout.fields
        gaps = np.zeros(count, bool)
        for leaf, after in self.pairs:
            gaps |= differ(earlier[after], later[leaf], fields[leaf].dtype, fields[after].dtype)
        return gaps

    def refuse_gaps(self) -> NoReturn:
        name, after = (self.layout.names[leaf] for leaf in self.pairs[0])
        raise ValueError(
            f"in more than {MAX_GAPS} of the last {GAP_WINDOW} steps, {name!r} is not the previous "
            f"step's {after!r}, and no marker ends an episode there. Add each episode's steps in "
            "order, with a writer for several environments and one for each thread. If the two are "
            "normalised or augmented apart, give the buffer check_gaps=False"
        )

    def expectations(self) -> tuple[dict[int, Any], list[tuple[int, int]]] | None:
        """The bytes of a step that just goes on, as `Rows.expect` takes them, if bytes can tell."""
        fields = self.layout.fields
        if any(m.inside is not None or m.size != 1 for m, _ in self._found):
            return None
        if any(fields[leaf].dtype != fields[after].dtype for leaf, after in self.pairs):
            return None
        constants = {
            marker.leaf: np.array(meaning == "continues", marker.dtype)
            for marker, meaning in self._found
            if meaning != "episode"
        }
        return constants, [*self.pairs, *((marker.leaf, marker.leaf) for marker in self._ids)]


def _on_host(flags: Any, count: int) -> Flags:
    return np.zeros(count, bool) if flags is None else to_numpy(flags, "a flag")


def _part(value: Any, keys: tuple[Any, ...], default: object = False) -> Any:
    """What an object has under these keys or attributes. None is a flag that is not raised."""
    for key in keys:
        parts = as_dict(value)
        value = getattr(value, key, default) if parts is None else parts.get(key, default)
    return False if value is None else value


def _candidates(layout: Layout, flags: EndFlags, first: Columns) -> Iterator[Marker]:
    """Every field of a step, and the labelled columns and objects' parts that could be markers."""
    for leaf, field in enumerate(layout.fields):
        prefix = "" if layout.structure.kind is None else f"{field.name}."
        if field.kind == "object":
            yield from _inside_object(field.name, prefix, leaf, flags, first)
            if field.name in flags.meanings:
                continue
        for index, label in enumerate(field.labels if len(field.shape) == 1 else ()):
            if not prefix or f"{prefix}{label}" in flags.meanings:
                yield Marker(f"{prefix}{label}", leaf, field.dtype, 1, index)
        yield Marker(field.name, leaf, field.dtype, int(np.prod(field.shape)))


def _inside_object(
    own_name: str, prefix: str, leaf: int, flags: EndFlags, first: Columns
) -> Iterator[Marker]:
    for name in dict.fromkeys((*flags.meanings, *WELL_KNOWN)):
        if f"{name}.".startswith(prefix):
            keys = () if name == own_name else tuple(name.removeprefix(prefix).split("."))
            if leaf not in first:
                if flags.named.get(name) or (name in FLAGS and not keys):
                    yield Marker(name, leaf, np.dtype(bool), 1, keys)
            elif (value := _part(first[leaf], keys, _ABSENT)) is not _ABSENT:
                array = to_numpy(value, f"field {name!r}")
                yield Marker(name, leaf, array.dtype, array.size, keys)
