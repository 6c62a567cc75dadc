"""One batch from several buffers, in set shares."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.batch import Batch
from pertools.buffer.buffer import Ids, ReplayBuffer
from pertools.checkpoint import CheckpointError, archive
from pertools.kernels import bridge
from pertools.kernels.mixing import (
    MAX_PARTS,
    PART_SHIFT,
    deal_places,
    place_draw,
    split_ids,
    update_parts,
)
from pertools.sampling import NO_ROWS, as_errors, stream_position
from pertools.sampling.evaluator import is_plain_vector
from pertools.schemes import Scheme
from pertools.schemes.base import declared_signals
from pertools.storage import Layout, Structure
from pertools.storage.device import indexable
from pertools.storage.structure import difference
from pertools.support import processes
from pertools.support.arrays import integers, is_tensor, reals
from pertools.support.checks import fits_in_memory, one_of, real_number, whole_number
from pertools.support.files import file_path

VERSION = 1
_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, (np.int64, np.float32, np.float64))
_SMALL_BATCH = 4096  # A larger one is held against the memory limit.
_OWN_STREAM = 0x5DEECE66D1CE4E5B  # A part with the same seed must not draw the same numbers.


class Mix:
    """Draws each batch from several buffers, in set shares. Threads may share it.

    Add items to the parts themselves. Each keeps its own scheme, storage, writers and recorder. A
    call that is refused changes no part.

    >>> demos, online = ReplayBuffer(100), ReplayBuffer(100)
    >>> ids = demos.extend({"reward": [1.0, 1.0]}), online.extend({"reward": [0.0, 0.0]})
    >>> mix = Mix({"demos": demos, "online": online}, {"demos": 0.25, "online": 0.75})
    >>> batch = mix.sample(8)
    >>> int((mix.parts(batch.ids) == "demos").sum())
    2
    >>> mix.update(batch.ids, batch.data["reward"] - 0.5)

    Args:
        buffers: The parts by name, at most 255. Their items have the same fields, shapes and
            dtypes.
        shares: Each part's share of a batch, from 0 up. They are scaled to a sum of 1, and are
            equal by default.
        seed: Seeds the rounding of the shares and the order of the rows; each part draws from its
            own stream. By default these differ from run to run.
    """

    def __init__(
        self,
        buffers: Mapping[str, ReplayBuffer],
        shares: Mapping[str, float] | None = None,
        seed: Any = None,
    ) -> None:
        _check_parts(buffers)
        self._names, self._parts = list(buffers), list(buffers.values())
        self._samplers = [part.sampler for part in self._parts]
        # Every mix takes its parts' locks in one order, so that two cannot wait for each other.
        self._locks = sorted((part.lock for part in self._parts), key=id)
        self._position, self._shares_stream = stream_position(seed) ^ _OWN_STREAM, False
        self._layouts: list[Layout | None] = []
        self._packed: Any = None
        # Scratch of `sample`.
        self._counts = np.empty(len(self._parts), _INT64)
        self._places = self._addresses = np.empty(0, _INT64)
        self.shares = dict.fromkeys(buffers, 1.0) if shares is None else shares
        _holding(self._locks, self._check_layouts)
        processes.call_in_child(self)
        if processes.is_being_spawned():
            self.after_fork()

    @property
    def buffers(self) -> Mapping[str, ReplayBuffer]:
        """The parts, by name."""
        return MappingProxyType(dict(zip(self._names, self._parts, strict=True)))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each part's share of a batch, with a sum of 1. To change them, assign a whole dict."""
        return MappingProxyType(dict(zip(self._names, self._shares[0], strict=True)))

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        if not isinstance(shares, Mapping):
            raise TypeError(f"shares must be a dict from a part's name to a number, not {shares!r}")
        if set(shares) != set(self._names):
            problem = difference(self._names, shares).replace("the field", "the part", 1)
            raise ValueError(f"shares {problem.replace('extra field', 'unknown part', 1)}")
        given = np.array([real_number(f"the share of {k!r}", shares[k]) for k in self._names])
        if not given.any():
            raise ValueError("at least one part needs a share above 0")
        given = np.ldexp(given, -np.frexp(given.max())[1])  # Exact, and the sum cannot overflow.
        self._use_shares(given / given.sum())

    def _use_shares(self, shares: NDArray[np.float64]) -> None:
        edges = np.cumsum(shares)
        self._shares = shares.tolist(), edges / edges[-1], np.flatnonzero(shares).tolist()

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __repr__(self) -> str:
        return f"Mix({dict(self.buffers)}, shares={dict(self.shares)})"

    # Drawing

    def sample(self, n: int, *, beta: float | None = None, view: Any = None) -> Batch:
        """Draw n items: floor(n × share) from each part, and the rest from parts at random.

        The parts alternate evenly along the batch, so each stretch of it is a fair batch too. A
        probability is the share times the part's own. A weight is the part's own: it undoes that
        part's priorities, and not the shares.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default each part's own.
            view: A view, which every part applies to its rows.
        """
        if type(n) is not int or not 0 < n <= _SMALL_BATCH:
            n = whole_number("the batch size", n, 1)
            size = max((part.layout.item_bytes for part in self._parts if part.layout), default=0)
            fits_in_memory(f"a batch of {n:,}", 2 * n * (size + 32), "draw a smaller one")
        return _holding(self._locks, self._sample, n, beta, view)

    def _sample(self, n: int, beta: float | None, view: Any) -> Batch:
        self._check_layouts()
        if self._shares_stream:
            self._leave_shared_stream()
        parts, (shares, edges, active) = self._parts, self._shares
        if len(self._places) != n:
            self._places, self._addresses = np.empty(n, _INT64), np.empty(n, _INT64)
        counts, places = self._counts, self._places
        deal_places.run(edges, self._position, counts, places)
        sizes = counts.tolist()
        try:
            for p in active:
                self._samplers[p].check_sample(sizes[p] or 1)
                if view is not None:
                    parts[p].get([], view=view)
        except ValueError as error:
            raise self._naming(p, error) from None
        if self._packed is not None and view is None:
            batch = self._draw_packed(n, beta, sizes, shares, places)
        else:
            drawn = []
            for p in np.flatnonzero(counts).tolist():
                data, ids, weights, own = parts[p].sample(sizes[p], beta=beta, view=view)
                drawn.append((data, ids | (p + 1) << PART_SHIFT, weights, own * shares[p]))
            batch = _interleaved(drawn, counts, places)
        self._position = (self._position + n + 2 + 2**63) % 2**64 - 2**63
        return tuple.__new__(Batch, batch)

    def _draw_packed(
        self, n: int, beta: float | None, sizes: list[int], shares: Any, places: Ids
    ) -> tuple[Any, ...]:
        """Each row is copied once, from its part's memory to its place."""
        ids, addresses, first = np.empty(n, _INT64), self._addresses, 0
        weights, probabilities = np.empty(n, _FLOAT32), np.empty(n, _FLOAT64)
        parts: list[Any] = self._parts
        for p, size in enumerate(sizes):
            if size:
                sampler, rows = self._samplers[p], parts[p]._store.plain
                _, own_ids, own_weights, own = sampler.sample_rows(NO_ROWS, size, beta)
                place_draw.run(
                    rows.native, p, shares[p], sampler.slot_mask, places, first,
                    own_ids, own_weights, own, ids, weights, probabilities, addresses,
                )  # fmt: skip
                first += size
        data = bridge.take_rows.run(self._packed, addresses)
        data = data if rows.keyed else rows.structure.unflatten(iter(data))
        return data, ids, weights, probabilities

    def _check_layouts(self) -> None:
        """A part gets its layout with its first item, and a field may widen later."""
        layouts = [part.layout for part in self._parts]
        if layouts == self._layouts:
            return
        known = [p for p, layout in enumerate(layouts) if layout is not None]
        for p in known[1:]:
            problem = _mismatch(self._parts[known[0]], self._parts[p])
            if problem:
                raise ValueError(
                    f"the parts of a mix need the same layout, but beside "
                    f"{self._names[known[0]]!r} the part {self._names[p]!r} {problem}"
                )
        # Parts whose rows are alike byte for byte. A subclass may have its own `sample`.
        packed: Any = [
            type(self._parts[p]) is ReplayBuffer and self._parts[p]._store.plain for p in known
        ]
        alike = len({tuple(layout.names) for layout in layouts if layout}) == 1 and all(packed)
        self._packed = packed[0].by_address() if alike else None
        self._layouts = layouts

    def reseed(self, seed: Any) -> None:
        """Start new random streams, for the mix and for each of its parts.

        Args:
            seed: Anything that seeds NumPy, or None for unrepeatable streams.
        """
        _holding(self._locks, self._reseed, stream_position(seed))

    def _reseed(self, position: int) -> None:
        self._check_layouts()
        for p, part in enumerate(self._parts):
            part.reseed([position % 2**64, p])
        self._position, self._shares_stream = position ^ _OWN_STREAM, False

    def after_fork(self) -> None:
        """Note that this is now a child process's copy."""
        self._shares_stream = True

    def _leave_shared_stream(self) -> None:
        self._shares_stream = False
        if (seed := processes.data_loader_seed()) is not None:
            self._position = stream_position([self._position % 2**64, seed])

    # Calls that take ids

    def parts(self, ids: ArrayLike) -> NDArray[np.str_]:
        """The name of each id's part.

        Args:
            ids: As this mix's `sample` gave them.
        """
        return np.array(self._names)[self._owners(integers(ids, "ids"))]

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Give items new signed errors, each in its own part.

        Args:
            ids: As this mix's `sample` gave them.
            errors: As in `ReplayBuffer.update`.
            reduce: As in `ReplayBuffer.update`.
            signals: As in `ReplayBuffer.update`. A part ignores those that it does not declare.
        """
        plain = reduce is None and signals is None and is_plain_vector(ids, _INT64)
        if plain and _holding(self._locks, self._update_compiled, ids, errors):
            return
        _, places, groups = self._split(ids)
        n, calls, ordered = len(places), [], None
        if errors is not None or signals is None:
            ordered = as_errors(errors, n, "id", reduce)[places]
        if signals is not None:
            if not isinstance(signals, Mapping):
                raise TypeError(f"signals must be a dict from name to numbers, not {signals!r:.60}")
            declared = {name for part in self._parts for name in declared_signals(part.scheme)}
            signals = {
                name: reals(signals[name], f"the signal {name!r}", n, "id")[places]
                for name in declared.intersection(signals)
            }
        for p, rows, own_ids in groups:
            own = signals and {name: values[rows] for name, values in signals.items()}  # type: ignore[index]
            calls.append((p, own_ids, None if ordered is None else ordered[rows], own))
        _holding(self._locks, self._update, calls)

    def _update_compiled(self, ids: Ids, errors: Any) -> bool:
        """The usual update, in one call. If it does not serve, nothing has changed."""
        states = [sampler.address_for_update() for sampler in self._samplers]
        if self._packed is None or 0 in states:
            return False
        errors, scratch = as_errors(errors, len(ids), "id"), np.empty(3 * len(ids), _INT64)
        return not update_parts.run(np.array(states, _INT64), ids, errors, scratch)

    def _update(self, calls: list[tuple[int, Ids, Any, Any]]) -> None:
        parts = self._parts
        try:
            for p, ids, errors, signals in calls[1:]:  # The first is checked by being made.
                self._samplers[p].check_update(ids, errors, signals)
            for p, ids, errors, signals in calls:
                parts[p].update(ids, errors, signals=signals)
        except ValueError as error:
            raise self._naming(p, error) from None

    def get(self, ids: ArrayLike, *, view: Any = None) -> Any:
        """Copies of stored items, with a leading axis.

        Args:
            ids: As this mix's `sample` gave them. An item that has left is an error.
            view: A view, which every part applies to its rows.
        """
        return _holding(self._locks, self._get, *self._split(ids), view)

    def _get(self, counts: Ids, places: Ids, groups: list[Any], view: Any) -> Any:
        self._check_layouts()
        parts = self._parts
        if not groups:
            return next((part for part in parts if part.layout), parts[0]).get([], view=view)
        try:
            for p, _, own_ids in groups[1:] if view is not None else ():  # It may draw numbers.
                parts[p].sampler.slots(own_ids)
                parts[p].get([], view=view)
            data = [parts[p].get(own_ids, view=view) for p, _, own_ids in groups]
        except ValueError as error:
            raise self._naming(p, error) from None
        return _interleaved(data, counts, places)

    def set(self, ids: ArrayLike, fields: Any) -> None:
        """Overwrite the named fields of stored items, each in its own part.

        Args:
            ids: As this mix's `sample` gave them. An item that has left is passed over.
            fields: As in `ReplayBuffer.set`, but no field widens, since it would in one part only.
        """
        _holding(self._locks, self._set, *self._split(ids)[1:], fields, np.ndim(ids) > 0)

    def _set(self, places: Ids, groups: list[Any], fields: Any, batched: bool) -> None:
        self._check_layouts()
        parts, calls = self._parts, []
        try:
            for p, rows, own_ids in groups:
                parts[p].sampler.still_stored(own_ids)  # It refuses an id that was never issued.
                columns = _fitted(parts[p].layout, fields, batched, len(places))
                own = {name: column[places[rows]] for name, column in columns.items()}
                calls.append((p, own_ids, own))
            for p, own_ids, own in calls:
                parts[p].set(own_ids, own)
        except ValueError as error:
            raise self._naming(p, error) from None

    def _split(self, ids: ArrayLike) -> tuple[Ids, Ids, list[tuple[int, slice, Ids]]]:
        """Each part's count, the ids' places part by part, and (part, its stretch, its ids)."""
        checked: Any = ids if is_plain_vector(ids, _INT64) else integers(ids, "ids")
        counts = np.empty(len(self._parts), _INT64)
        places, own_ids = np.empty(len(checked), _INT64), np.empty(len(checked), _INT64)
        if split_ids.run(checked, counts, places, own_ids):
            self._owners(checked)
            raise ValueError("the ids changed while they were being read")
        groups, first = [], 0
        for p, count in enumerate(counts.tolist()):
            if count:
                rows = slice(first, first := first + count)
                groups.append((p, rows, own_ids[rows]))
        return counts, places, groups

    def _owners(self, ids: Ids) -> Ids:
        owners = (ids >> PART_SHIFT) - 1
        unknown = (owners < 0) | (owners >= len(self._parts))
        if unknown.any():
            position = int(unknown.argmax())
            raise ValueError(
                f"id {ids[position]} (position {position}) was never issued by this mix; pass ids "
                "as its sample returned them, and a part's own ids to that part"
            )
        return owners

    def _naming(self, p: int, error: ValueError) -> ValueError:
        """A plain refusal, with its part. Other kinds keep their class, for callers to catch."""
        if type(error) is not ValueError:
            error.add_note(f"This came from the part {self._names[p]!r}.")
            return error
        named = ValueError(f"the part {self._names[p]!r}: {error}")
        return named.with_traceback(error.__traceback__)

    # Checkpoints and copies

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parts, the shares and the random streams to one file, atomically.

        Args:
            path: The file. Its folder is made if need be.
        """

        def write() -> None:
            parts = [part._checkpoint() for part in self._parts]
            archive.write(path, {"mix": self._state(), "parts": parts})

        _holding(self._locks, write)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        storage: Mapping[str, Any] | None = None,
        scheme: Mapping[str, Scheme] | None = None,
    ) -> Self:
        """The mix that `save` wrote, which goes on bit for bit. Its parts are in `buffers`.

        Args:
            path: The file.
            allow_pickle: As in `ReplayBuffer.load`.
            storage: By a part's name, the `storage` of `ReplayBuffer.load`. Others go to memory.
            scheme: By a part's name, the `scheme` of `ReplayBuffer.load`.

        Raises:
            CheckpointError: The file is damaged, newer, or no checkpoint of a mix.
        """
        source = file_path(path)
        with archive.read(source, allow_pickle=allow_pickle) as tree, ExitStack() as loading:
            with archive.reading(source):
                if "mix" not in tree:
                    raise CheckpointError(f"{source} holds one buffer: use ReplayBuffer.load")
                if (version := tree["mix"]["version"]) > VERSION:
                    raise CheckpointError(
                        f"{source} is a mix of format {version}: upgrade pertools"
                    )
                saved = dict(zip(tree["mix"]["names"], tree["parts"], strict=True))
            storage, scheme = _by_part("storage", storage, saved), _by_part("scheme", scheme, saved)
            parts = []
            for name, state in saved.items():
                choices = allow_pickle, storage.get(name), scheme.get(name)
                parts.append(loading.enter_context(ReplayBuffer._loading(state, source, *choices)))
            with archive.reading(source):
                return cls._restored(tree["mix"], parts)

    def _state(self) -> dict[str, Any]:
        shares = self._shares[0]
        return {
            "version": VERSION,
            "names": self._names,
            "shares": shares,
            "random": self._position,
        }

    @classmethod
    def _restored(cls, state: dict[str, Any], parts: list[ReplayBuffer]) -> Self:
        mix, names = cls.__new__(cls), state["names"]
        buffers, shares = (dict(zip(names, v, strict=True)) for v in (parts, state["shares"]))
        Mix.__init__(mix, buffers, shares, 0)
        mix._use_shares(np.array(state["shares"], np.float64))  # Scaling again could round them.
        mix._position = whole_number("the position", state["random"], -(2**63), 2**63 - 1)
        return mix

    def __reduce__(self) -> tuple[Any, ...]:
        return self._restored, (self._state(), self._parts)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


def _holding(locks: list[Any], work: Callable[..., Any], *arguments: Any) -> Any:
    """`work(*arguments)` under all of these locks. An `ExitStack` costs as much as a small draw."""
    if len(locks) <= 2:
        with locks[0], locks[-1]:
            return work(*arguments)
    with locks[0]:
        return _holding(locks[1:], work, *arguments)


def _check_parts(buffers: Mapping[str, ReplayBuffer]) -> None:
    if not isinstance(buffers, Mapping):
        raise TypeError(f"a mix takes a dict from name to ReplayBuffer, not {buffers!r:.80}")
    whole_number("the number of parts", len(buffers), 1, MAX_PARTS)
    seen: dict[int, str] = {}
    for name, part in buffers.items():
        if not isinstance(name, str):
            raise TypeError(f"a part's name must be text, not {name!r}")
        if not isinstance(part, ReplayBuffer):
            raise TypeError(f"the part {name!r} must be a ReplayBuffer, not {part!r:.60}")
        if (other := seen.setdefault(id(part), name)) != name:
            raise ValueError(f"the parts {other!r} and {name!r} are one buffer; add their shares")


def _by_part(what: str, given: Any, names: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"a mix's {what} must be a dict by the parts' names, not {given!r:.60}")
    for name in given or ():
        one_of(f"a key of {what}", name, names)
    return given or {}


def _fitted(layout: Any, fields: Any, batched: bool, count: int) -> dict[str, NDArray[Any]]:
    """New values for some fields of `count` items, as checked columns by name."""
    leaves, columns = layout.some_leaves(fields, batched=batched), {}
    layout.align(leaves, count)
    for i, values in leaves.items():
        field = layout.fields[i]
        if field.is_numeric:
            columns[field.name] = field.converted(field.shaped(values, count))
        else:
            columns[field.name] = np.fromiter(field.objects(values, count), object, count)
    return columns


def _mismatch(first: Any, second: Any) -> str | None:
    """How the second buffer's items differ from the first's. The order of a dict's keys may."""
    one, other = first.layout, second.layout
    if (device := second._store.device) != first._store.device:
        return f"is on another device ({device or 'none'}); give both the same `Device`, or none"
    if set(one.names) != set(other.names):
        return difference(one.names, other.names)
    try:
        fields = one.structure.flatten(other.structure.unflatten(iter(other.fields)))
    except (TypeError, ValueError):
        return "nests its fields differently"
    for wanted, found in zip(one.fields, fields, strict=True):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return (
                f"has {found.name!r} as {found.dtype} of shape {found.shape}, not {wanted.dtype} "
                f"of shape {wanted.shape}; build both with one `example` item"
            )
    return None


def _interleaved(trees: list[Any], counts: Ids, places: Ids) -> Any:
    """The data of the parts that have rows as one, with those rows at `places`."""
    structure = Structure.of(trees[0])
    stretches = np.split(places, np.cumsum(counts[counts > 0])[:-1])
    columns = zip(*map(structure.flatten, trees), strict=True)
    return structure.unflatten(_scattered(column, stretches, len(places)) for column in columns)


def _scattered(column: tuple[Any, ...], stretches: list[Ids], n: int) -> Any:
    first, shape = column[0], (n, *column[0].shape[1:])
    joined = first.new_empty(shape) if is_tensor(first) else np.empty(shape, first.dtype)
    for values, stretch in zip(column, stretches, strict=True):
        indexable(joined)[stretch] = indexable(values)
    return joined
