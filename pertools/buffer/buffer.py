"""The buffer that users hold."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import loading
from pertools.buffer.batch import Batch
from pertools.buffer.contents import Contents, Options, change_all
from pertools.buffer.loading import restore  # Pickles name it here.
from pertools.buffer.notebook import buffer_html
from pertools.buffer.priorities import Priorities
from pertools.buffer.protocols import Source, Steps, View
from pertools.buffer.writers import Writers
from pertools.checkpoint import archive
from pertools.episodes import EndFlags
from pertools.kernels.state import DECLINED
from pertools.sampling import DEFAULT_SCHEME, Draw, Episodes, Sampler
from pertools.sampling.arguments import Ids, as_errors, unmasked
from pertools.sampling.core import Observer
from pertools.sampling.episodes import Streams
from pertools.sampling.prioritized import Prioritized
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme
from pertools.storage import Device, Disk, Layout, Storage, Store, map_leaves, parts
from pertools.storage.backend import Leaves
from pertools.storage.folder import Folder
from pertools.storage.streams import drained
from pertools.support.arrays import integers
from pertools.support.checks import fits_in_memory, true_or_false, whole_number
from pertools.support.files import file_path

_OWN_STATE = ("_contents", "_sampler", "_core", "_store", "lock")


class ReplayBuffer(Prioritized, Source):
    """Stores up to `capacity` items and replays them as `scheme` says. Threads may share it.

    An item is a dict, tuple or NamedTuple of arrays, scalars and text, nested as you like. A call
    that is refused changes nothing.

    A pandas row of numbers is one array, whose later rows are matched to the first one's labels as
    a dict's keys are. A row with text, flags or vectors is a dict of its columns. A field that is
    `None` in the first item holds objects, and warns if numbers follow.

    >>> buffer = ReplayBuffer(1000, seed=0)
    >>> item_id = buffer.add({"obs": [0.1, 0.2], "reward": 1.0})
    >>> batch = buffer.sample(4)
    >>> batch.data["obs"].shape
    (4, 2)
    >>> buffer.update(batch.ids, batch.data["reward"] - 0.5)

    Args:
        capacity: How many items it holds before it evicts one, at most 2^30.
        scheme: How items are drawn, weighted and evicted. By default `Proportional()`.
        seed: Anything that seeds NumPy. By default the draws differ from run to run.
        recorder: A `Recorder`, which watches the draws.
        min_size: `sample` refuses until this many items can be drawn, 1 by default.
        example: An item that fixes the fields, shapes and dtypes. By default the first one does.
        storage: `Frames`, `Disk`, `Device`, `Objects` or `Finite`, or a list of them. By default
            an item's numbers lie in one row of memory.
        end_flags: The fields that mark episodes, besides flags with a usual name, each with its
            meaning: "terminated", "truncated", "done" (either), "continues" (0 where terminated),
            "starts" (true on a first step) or "episode" (an id). `None` says that a field is no
            marker, and `{}` that the steps may have none. It matters only where steps are linked.
        episodes: With `Episodes()` each item is one step, the buffer knows which follows which,
            and `sample` and `get` take a `view`.
        check_gaps: By default a linked step follows another only if its observation is the other's
            next one. Give `False` if the two are normalised or augmented apart.
        key: An integer or text field that is unique among the stored items, for `find`. Adding a
            stored key overwrites that item's fields, and gives it the error and signals if there
            are any. It keeps its id, age, replays, pin and staleness, and `admit` is not asked. By
            default there is no key.

    Attributes:
        lock: Every call holds it. Hold it yourself to make several calls as one.
    """

    def __init__(
        self,
        capacity: int,
        scheme: Scheme = DEFAULT_SCHEME,
        *,
        seed: Any = None,
        recorder: Observer | None = None,
        min_size: int = 1,
        example: Any = None,
        storage: Storage = None,
        end_flags: Mapping[str, str | None] | None = None,
        episodes: Episodes | None = None,
        check_gaps: bool = True,
        key: str | None = None,
    ) -> None:
        wanted, disk = parts.split(storage)
        sampler = Sampler(capacity, scheme, seed=seed, min_size=min_size, episodes=episodes)
        parts.check_eviction(wanted, scheme.evict)
        flags = EndFlags.of(end_flags, check_gaps)
        layout = None
        if example is not None:
            layout = Layout.of(example, wanted, batched=False, declared=True)
        with Folder.creating(disk) as folder:
            self._hold(Contents(sampler, Store(sampler.capacity, wanted, folder), flags, key))
            if layout is not None:
                if self._contents.keys is not None:
                    self._contents.keys.field(layout)
                self._store.adopt(layout)
            self.recorder = recorder
            if folder is not None:
                self.flush()

    def _hold(self, contents: Contents) -> None:
        self._contents = contents
        self._sampler, self._core, self._store = contents.sampler, contents.core, contents.store
        self.lock = contents.core.lock

    @property
    def sampler(self) -> Sampler:
        """The part that knows priorities and ids, but no items."""
        return self._sampler

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """Its one scheme, in the form in which a `Mix` gives those of its parts."""
        return (self.scheme,)

    @property
    def key(self) -> str | None:
        """The field by which `find` looks items up, or None."""
        return None if self._contents.keys is None else self._contents.keys.name

    @property
    def links_steps(self) -> bool:
        """Whether it knows which step follows which: with `episodes=`, or to spread priorities."""
        return self._core.state.links is not None

    @property
    def end_flags(self) -> EndFlags:
        """What it has been told about the fields that mark episodes."""
        return self._contents.linker.flags

    @property
    def check_gaps(self) -> bool:
        """As in the constructor. A loaded buffer can be given another."""
        return self.end_flags.check_gaps

    @check_gaps.setter
    def check_gaps(self, check_gaps: bool) -> None:
        with self.lock:
            checked = true_or_false("check_gaps", check_gaps)
            self._contents.linker.use(replace(self.end_flags, check_gaps=checked))

    @property
    def recorder(self) -> Any:
        """The `Recorder` that watches it, or None. A buffer that has none can be given one."""
        return self._sampler.recorder

    @recorder.setter
    def recorder(self, recorder: Observer | None) -> None:
        self._sampler.attach(recorder, self._store.fetch)

    @property
    def full(self) -> bool:
        """Whether the next item evicts one. Those that have had their `max_replays` make room."""
        return len(self) - self._core.native.spent.count == self.capacity

    @property
    def priorities(self) -> Priorities:
        """The priorities as a mapping from id to priority, to read and to write."""
        return Priorities(self._sampler)

    @property
    def writers(self) -> Writers:
        """The writers in front of this buffer, by name."""
        return Writers(self, self._contents.writers)

    @property
    def layout(self) -> Layout | None:
        """The items' `structure` and `fields`, with names, shapes and dtypes. None at first."""
        self._store.check_open()
        return self._store.layout

    @property
    def object_fields(self) -> frozenset[str]:
        """The fields that `Objects` names. The whole item is ""."""
        return parts.object_fields(self._store.parts)

    def _repr_html_(self) -> str:
        with self.lock:
            return buffer_html(type(self).__name__, self._sampler, self._store.layout)

    # Adding

    def add(
        self,
        item: Any,
        error: Any = None,
        *,
        drawable: bool = True,
        signals: Signals = None,
        pinned: bool = False,
    ) -> int | Any:  # With None for Any, every typed caller would have to check for it.
        """Store a copy of one item and return its id, or None if the scheme declines it.

        Args:
            item: It has the fields and shapes of the first.
            error: Its signed error. By default it gets the scheme's `initial` priority.
            drawable: With `False` it is held back until `sampler.set_drawable`.
            signals: A number for each of the scheme's signals that it names. The others start from
                their declared values, and a name that the scheme does not declare is ignored,
                unless it is a near miss.
            pinned: With `True` it is never evicted. If every slot is pinned, an add is an error.
        """
        with self.lock:
            try:
                rows = self._store.plain
                if rows is not None and drawable is True and signals is None and pinned is False:
                    is_read = type(item) is rows.read_in_place
                    leaves = item if is_read else rows.structure.flatten(item)
                    if (new_id := self._core.add(rows.native, leaves, error)) >= 0:
                        return new_id
                    if new_id == DECLINED:
                        return None
                new_id = self._contents.add(item, None, error, Options(drawable, signals, pinned))
                return new_id if new_id >= 0 else None
            except Exception:
                self._contents.note_refusal()
                raise

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        follows: ArrayLike | None = None,
        ends: ArrayLike | None = None,
        rows: bool | None = None,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Ids:
        """Store several items and return their ids. Of more than can fit, the last are kept.

        With an `admit` rule or a `key` it has the effect of one `add` after another, and a declined
        item has the id -1. Otherwise the items of one call never evict each other if they all fit.

        >>> buffer = ReplayBuffer(10)
        >>> ids = buffer.extend({"reward": [1.0, 2.0]}, errors=[0.5, -3.0])
        >>> ids = buffer.extend([{"reward": 3.0}, {"reward": 4.0}])
        >>> buffer.at(slice(None))["reward"]
        array([1., 2., 3., 4.])

        Args:
            items: A list of items, or columns: one item's nesting with a leading axis on each
                field. A pandas frame is columns.
            errors: One signed error an item. By default each gets the `initial` priority.
            drawable: With `False` they are held back until `sampler.set_drawable`.
            follows: Each item's previous step as an id, or -1 for none. By default that is the
                item before, unless it ended an episode.
            ends: Which items end an episode. By default their end flags tell. Only `episodes=` and
                schemes that spread priorities use `follows` and `ends`.
            rows: `True` reads a list as items, and `False` as columns. By default a list of plain
                tuples is items in the first call, and later whichever alone fits; where both do,
                it is refused.
            signals: As in `add`, with a number for each item.
            pinned: With `True` they are never evicted, so all of them must fit.
        """
        with self.lock:
            try:
                columns, n = self._contents.columns(items, rows)
                options = Options(drawable, signals, pinned, ends, follows)
                return self._contents.add(columns, n, errors, options)
            except Exception:
                self._contents.note_refusal()
                raise

    def write_steps(self, name: str, streams: Streams, steps: Steps) -> Ids:
        """Store a writer's items, so that each follows the last of its own environment.

        Args:
            name: The writer's name.
            streams: One for each of its environments. They are brought up to date.
            steps: The items, and the ends that the writer has found.
        """
        with self.lock:
            return self._contents.write_steps(streams, steps)

    def check(self, items: Any) -> None:
        """Raise what `extend` would for the fields and values of `items`, and store nothing."""
        with self.lock:
            self._store.check(self._contents.columns(items, None)[0])

    # Drawing

    def sample(self, n: int, *, beta: float | None = None, view: View | None = None) -> Batch:
        with self.lock:
            rows = self._store.plain
            if rows is None or view is not None:
                return self._contents.sample(n, beta, view)
            batch = self._core.draw(rows.native, n, beta, Batch)
        if rows.keyed:
            return batch
        return Batch(rows.structure.unflatten(iter(batch[0])), *batch[1:])

    def choose(self, n: int, *, beta: float | None = None) -> Draw:
        """`sample` without fetching the items; `get` fetches them.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default the scheme's.
        """
        self._store.check_open()
        return self._sampler.sample(n, beta=beta)

    def recompute(
        self, errors_of: Callable[[Any], Any], chunk_size: int = 1024, *, reduce: str | None = None
    ) -> None:
        """Give every item a fresh error. They take effect together, or if one is refused, none.

        Args:
            errors_of: Takes items with a leading axis, and returns their errors. Other threads go
                on while it runs.
            chunk_size: How many items it gets at a time, 1,024 by default.
            reduce: As in `update`.
        """
        if not callable(errors_of):
            raise TypeError(f"errors_of must be a function of items, not {errors_of!r:.60}")
        step, stored = whole_number("chunk_size", chunk_size, 1), self._sampler.ids()
        ids, errors = [stored[:0]], [np.zeros(0, np.float64)]
        for start in range(0, len(stored), step):
            chunk = stored[start : start + step]
            with self.lock:
                chunk = chunk[self._sampler.contains(chunk)]
                data = self.get(chunk)
            if len(chunk):
                errors.append(as_errors(errors_of(data), len(chunk), "item", reduce).copy())
                ids.append(chunk)
        self._sampler.update(np.concatenate(ids), np.concatenate(errors))

    def reseed(self, seed: Any) -> None:
        """Start the random stream of a new buffer with this `seed`. None is unrepeatable."""
        with self.lock:
            self._sampler.reseed(seed)
            self._contents.view_streams = 0

    # The stored items

    def get(self, ids: ArrayLike, *, view: View | None = None) -> Any:
        with self.lock:
            reader = self._contents.reader(view, for_draws=False)
            return self._contents.read(reader, self._core.state.slots_of(ids), are_drawn=False)

    def find(self, keys: ArrayLike) -> Ids:
        """The ids of the items with these `keys`, one or several, and -1 for each absent one."""
        with self.lock:
            self._store.check_open()
            if self._contents.keys is None:
                raise ValueError('find needs a key: build the buffer with key="a field\'s name"')
            return self._contents.keys.find(keys)

    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        with self.lock:
            ids, leaves = new_values(self._store.known_layout(), ids, fields, mask)
            change = self._contents.prepare_set(self._core.state.issued_ids(ids), leaves)
            change_all([(self._contents, change)])

    def at(self, positions: ArrayLike | slice) -> Any:
        """Copies of the items at `positions`, 0 the oldest. One position gives no leading axis."""
        if isinstance(positions, slice) or np.ndim(positions) > 0:
            with self.lock:
                return self.get(self.ids(positions))
        return map_leaves(lambda leaf: leaf[0], self.at(integers(positions, "positions")))

    def clear(self) -> None:
        """Drop every item, and the writers' pending steps. Schedules and layout stay."""
        with self.lock:
            self._store.check_open()
            for pending in self._contents.writers.values():
                pending.discard()
            self._sampler.clear()
            if self._store.folder is None:
                self.flush()

    # Folders

    def flush(self) -> None:
        """Make the present state the one that a `Disk` folder reopens with. O(N)."""
        with self.lock:
            self._contents.flush()

    def close(self) -> None:
        """Flush a buffer on disk and give up its folder. One in memory needs no closing."""
        with self.lock:
            self._contents.close(self.flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Checkpoints and copies

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state to the file `path`, atomically. Other threads wait meanwhile."""
        with self.lock:
            folder = self._store.folder
            if folder is not None and file_path(path).resolve() in (folder.path, folder.index):
                self.flush()
            else:
                archive.write(path, self._contents.checkpoint())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        storage: Disk | Device | None = None,
        scheme: Scheme | None = None,
    ) -> Self:
        """The buffer that `save` wrote to a file, or that lives in a `Disk` folder.

        It goes on bit for bit as the saved one would have.

        Args:
            path: The file or the folder.
            allow_pickle: Needed for items that are Python objects, but not for numbers and text.
                Unpickling can run any code.
            storage: A `Disk` or `Device` to load a file's items into. By default they go to memory,
                or to the saved `Device`; on a machine without it, to the CPU with a warning.
            scheme: The saved scheme, if its class is your own and has moved. `load` imports none
                of your modules, so otherwise import that one first.

        Raises:
            CheckpointError: The file is damaged, newer, or no checkpoint.
        """
        source = file_path(path)
        if source.is_dir():
            return loading.open_folder(cls, source, allow_pickle, storage, scheme)
        with (
            archive.read(source, allow_pickle=allow_pickle) as state,
            loading.loading(cls, state, source, allow_pickle, storage, scheme) as buffer,
        ):
            return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds all of the items, and lives in memory."""
        with self.lock:
            self._store.check_open()
            if self._store.folder is not None:
                size = sum(pool.used * pool.size for pool in self._store.pools)
                fits_in_memory("a copy of this buffer", size, "save it to a file instead")
            state = self._contents.state()
            state["sampler"]["pickled_by"] = os.getpid()
            state["items"] = map_leaves(drained, state["items"])
            arguments = type(self), state, self._sampler.scheme, self._sampler.recorder
        added = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
        return restore, arguments, added or None

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


def contents_of(buffer: ReplayBuffer) -> Contents:
    """What a mix or a server works on, behind the public buffer."""
    return buffer._contents


def new_values(layout: Layout, ids: Any, fields: Any, mask: Any) -> tuple[Any, Leaves]:
    """The ids and the leaves that `set` was given, with one leading axis."""
    leaves = layout.some_leaves(fields, batched=np.ndim(ids) > 0)
    if mask is None:
        return ids, leaves
    ids, pick = unmasked(ids, mask)
    return ids, {i: pick(values, f"field {layout.names[i]!r}") for i, values in leaves.items()}
