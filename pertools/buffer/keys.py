"""A buffer's `key`: the index from that field to the items, and adds that go by it."""

import hashlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pertools.kernels import keys as kernels
from pertools.kernels.rows import Rows
from pertools.kernels.state import BAD_VALUE, DRAWABLE, PINNED, STORED
from pertools.native.memory import Arena
from pertools.sampling.arguments import Ids, as_errors, is_plain_vector
from pertools.sampling.core import Arrival, Core
from pertools.sampling.evaluator import NOTHING_GIVEN, Given, Update
from pertools.storage import Field, Layout, Store
from pertools.storage.backend import Leaves
from pertools.support.arrays import reals, to_numpy

_INT64 = np.dtype(np.int64)
_RESTORED_AT_ONCE = 2**16


class Keys(NamedTuple):
    """Keys as the kernels take them: an integer's own bits, or a text's 128-bit BLAKE2 digest."""

    lows: Ids
    highs: Ids | None = None

    def part(self, rows: slice) -> "Keys":
        return Keys(self.lows[rows], _part(self.highs, rows))


def check_unlinked(key: str | None, links_steps: bool) -> None:
    if key is not None and links_steps:
        raise ValueError(
            f"key={key!r} does not combine with episodes= or a scheme that spreads priorities: "
            "a stored key is overwritten in place, which would break its episode. Drop one of them"
        )


class KeyIndex:
    """It is built from the stored items, so no file holds it. Callers hold `core.lock`."""

    def __init__(self, name: str, core: Core, store: Store) -> None:
        if not isinstance(name, str):
            raise TypeError(f"key must be the name of a field, not {name!r:.60}")
        check_unlinked(name, core.state.links is not None)
        self.name, self._core, self._store = name, core, store
        self._table, self._arena = kernels.KeyTable(), Arena()
        self._arena.allocate(self._table.heads, 2 * store.capacity)
        self._arena.allocate(self._table.entries, store.capacity)
        stored = core.state.slots_with(STORED)
        for start in range(0, len(stored), _RESTORED_AT_ONCE):
            slots = stored[start : start + _RESTORED_AT_ONCE]
            keys = self._encoded(self.field(store.layout), store.fetch(slots, name))
            kernels.restore_keys.run(self._table, *keys, slots)
        core.adder = SimpleNamespace(run=partial(kernels.add_by_key.compiled(), self._table))

    def field(self, layout: Layout) -> Field:
        """The key's field, if it can be a key."""
        field = layout.fields[layout.index(self.name)]
        if field.shape or not (field.kind == "text" or field.dtype.kind in "iu"):
            raise TypeError(
                f"the key {self.name!r} must be one integer or text an item, not {field.dtype} of "
                f"shape {field.shape}"
            )
        return field

    def of(self, items: Any, n: int | None) -> Keys:
        """The keys of n items or, for None, of one without a leading axis."""
        store = self._store
        store.check_open()
        layout = store.layout or Layout.of(items, store.parts, batched=n is not None)
        field = self.field(layout)
        value = layout.structure.flatten(items)[layout.index(self.name)]
        shaped = field.shaped if field.is_numeric else field.objects
        return self._encoded(field, shaped(value, n))

    def _encoded(self, field: Field, values: Any) -> Keys:
        if field.kind == "text":
            texts = (text.encode(errors="surrogatepass") for text in values)
            digests = b"".join([hashlib.blake2b(text, digest_size=16).digest() for text in texts])
            return Keys(*np.frombuffer(digests, _INT64).reshape(-1, 2).T.copy())
        if is_plain_vector(values, _INT64):
            return Keys(values)
        array = to_numpy(values, "keys")
        if array.size and array.dtype.kind not in "iub":
            raise TypeError(f"the key {self.name!r} holds integers, not {array.dtype}")
        lows = array.astype(_INT64).ravel()
        return Keys(lows, (lows < 0).astype(_INT64) if array.dtype.kind == "u" else None)

    # Looking up

    def find(self, keys: Any) -> Ids:
        """The id of each key that a user gave, or -1."""
        if self._store.layout is None:
            return np.full(np.size(keys), -1, _INT64)
        field = self.field(self._store.layout)
        if field.kind == "text":
            keys = field.objects(keys, None if isinstance(keys, str) else np.size(keys))
        elif (keys := to_numpy(keys, "keys")).ndim > 1:
            raise ValueError(f"keys must be one key or a list of them, not of shape {keys.shape}")
        elif not keys.ndim:
            keys = keys[None]
        return self._ids(self._encoded(field, keys))

    def _ids(self, keys: Keys) -> Ids:
        ids = np.empty(len(keys.lows), _INT64)
        kernels.find_keys.run(self._table, self._core.native, *keys, ids)
        return ids

    def _ids_to_overwrite(self, keys: Keys) -> Ids:
        """A spent item leaves at the next add, so its key counts as a new one."""
        ids, state = self._ids(keys), self._core.state
        if state.native.spent.count:
            ids[state.spent.among(np.maximum(ids, 0) & state.slot_mask)] = -1
        return ids

    def check_unchanged(self, ids: Ids, leaves: Leaves) -> None:
        """Refuse new values that would give a stored item another key."""
        layout = self._store.layout
        if len(ids) and (index := layout.index(self.name)) in leaves:
            found = self.find(leaves[index])
            if len(found) == len(ids) and ((found != ids) & self._core.state.stored(ids)).any():
                raise ValueError(
                    f"set cannot change the key {self.name!r}: remove the item, and add it again"
                )

    # Adding

    def insert(self, rows: Rows, items: Any, n: int | None, arrival: Arrival) -> Ids | None:
        """`Core.insert` for an arrival with `keys` and `ids`, as one add after another."""
        core, keys, ids = self._core, arrival.keys, arrival.ids
        assert ids is not None
        core.before_change()
        marks = None if arrival.marks is None else arrival.marks & PINNED
        self._check_room(keys, marks)
        errors = None if arrival.errors is None else as_errors(arrival.errors, len(ids), "item")
        flags = DRAWABLE if arrival.drawable else 0
        for some, given in self._evaluated(keys, errors, arrival.signals):
            status = kernels.extend_by_key.run(
                self._table, core.native, rows, items, -1 if n is None else n, some.start,
                *keys.part(some), ids[some], _part(errors, some), *given, flags, _part(marks, some),
            )  # fmt: skip
            if status == BAD_VALUE:
                core.evaluator.refuse(Update(ids[:0], _part(errors, some), *given))
            if status:
                return None
        core.state.signal_names.note(arrival.signals)
        self._follow_layout()
        return ids

    def _evaluated(self, keys: Keys, errors: Any, signals: Any) -> Iterator[tuple[slice, Given]]:
        """The call's items in parts, each with what the scheme's own methods give them.

        Those see an item as stored or as new, so a part is halved until its items are all alike.
        """
        evaluator, count = self._core.evaluator, len(keys.lows)
        as_new = evaluator.for_new_items(count, errors, signals)
        if as_new is NOTHING_GIVEN:
            yield slice(0, count), as_new
            return
        if count > 1:  # No part may be refused once another is stored.
            evaluator.check(errors, *as_new)
        declared = self._core.state.signals.keys() & (signals or {}).keys()
        columns = {name: reals(signals[name], name, count, "item") for name in declared}
        waiting = [(0, count)]
        while waiting:
            start, stop = waiting.pop()
            some, size = slice(start, stop), stop - start
            known = self._ids_to_overwrite(keys.part(some))
            if size > 1 and (known.min() < 0 <= known.max() or _repeats(keys.lows[some])):
                waiting += [(start + size // 2, stop), (start, start + size // 2)]
                continue
            own_errors = _part(errors, some)
            own_signals = {name: values[some] for name, values in columns.items()} or None
            if known[0] < 0 and size == count:
                yield some, as_new
            elif known[0] < 0:
                yield some, evaluator.for_new_items(size, own_errors, own_signals)
            elif errors is None and own_signals is None:
                yield some, NOTHING_GIVEN
            else:
                yield some, evaluator.for_update(known, own_errors, None, own_signals)[2:]

    def _check_room(self, keys: Keys, marks: Any) -> None:
        """An overwrite needs no room, unless an earlier item of the call evicts its key."""
        core, are_pinned = self._core, marks is not None and bool(marks.any())
        if are_pinned or core.native.pinned == core.native.capacity:
            known, state = self._ids_to_overwrite(keys), core.state
            if known.min() < 0:
                tags = state.records["tag"][np.maximum(known, 0) & state.slot_mask]
                unpinned = keys.lows[(known < 0) | (tags & PINNED == 0)]
                core.make_room(len(np.unique(unpinned)), are_pinned)

    def _follow_layout(self) -> None:
        """Tell `add_by_key` where an integer key lies in the rows, if it does."""
        table, layout, fields = self._table, self._store.layout, self._store.rows.fields
        leaf = layout.index(self.name)
        if leaf in fields and layout.fields[leaf].is_numeric:
            self._dtype = fields[leaf].dtype  # It keeps the address alive.
            table.field, table.is_signed = list(fields).index(leaf), self._dtype.kind == "i"
            table.dtype = id(self._dtype)


def _part(values: Any, rows: slice) -> Any:
    return None if values is None else values[rows]


def _repeats(lows: Ids) -> bool:
    return len(np.unique(lows)) < len(lows)
