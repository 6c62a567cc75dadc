"""What an actor holds in place of the buffer."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import Batch
from pertools.buffer.protocols import Steps
from pertools.buffer.writers import Writers
from pertools.episodes import EndFlags
from pertools.sampling.arguments import as_errors
from pertools.sampling.episodes import Streams
from pertools.schemes import Scheme
from pertools.serving.messages import TURN, Parcel, Route, Terms, ask, seconds
from pertools.serving.outbox import Outbox
from pertools.storage import Layout, Objects, map_leaves
from pertools.storage.layout import as_columns, count_items
from pertools.support import processes
from pertools.support.arrays import check_range, is_tensor, reals, to_numpy

_LARGEST = float(np.finfo(np.float64).max)
_GRACE = 5.0  # seconds for an answer to travel, and for the last items of a block that has failed


class Client:
    """A served buffer, as another process sees it. It comes from a server's `client()`.

    It can be pickled or inherited, and each copy is an actor of its own, whose steps follow only
    each other. Threads may share one. Writers take it in place of a buffer.

    `add` and `extend` take a copy, return no ids, and may return before the items arrive. A refusal
    drops only that call's items. It is raised by that call where the client can tell, and otherwise
    by a later `add`, `extend`, `flush` or `close`, whose own items are still taken.

    Any call raises `ConnectionError` once the server is closed or dead, and `TimeoutError` after
    the server's `timeout`.

    Args:
        route: The way to the server.
        terms: The server's settings.
    """

    def __init__(self, route: Route, terms: Terms) -> None:
        self._route, self._terms, self._closed = route, terms, False
        self._writers: dict[str, Any] = {}
        self.after_fork()
        processes.call_in_child(self)

    def after_fork(self) -> None:
        """Start with an empty outbox: what the parent has not sent is the parent's to send."""
        self._outbox, self.lock = Outbox(self._route, self._terms), threading.RLock()
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._route, self._terms)

    def __repr__(self) -> str:
        return f"Client({self._route!r})"

    # Adding

    def add(
        self,
        item: Any,
        error: Any = None,
        *,
        drawable: bool = True,
        signals: Mapping[str, Any] | None = None,
        pinned: bool = False,
    ) -> None:
        """Send a copy of one item. It waits only while this client's queue is full.

        Args:
            item: As in `ReplayBuffer.add`.
            error: Its signed error. By default it gets the scheme's `initial` priority.
            drawable: As in `ReplayBuffer.add`.
            signals: As in `ReplayBuffer.add`.
            pinned: As in `ReplayBuffer.add`.
        """
        if error is not None and not (type(error) is float and math.isfinite(error)):
            error = _finite(error)
        outbox, plain = self._outbox, drawable is True and pinned is False
        if signals is not None:
            try:
                signals = {name: _number(value, name) for name, value in signals.items()}
            except (AttributeError, TypeError, ValueError):  # The scheme may ignore that one.
                signals, plain = _on_host(signals), False
        if plain and outbox.pack(item, -1, error, signals):
            return
        layout, options = self.layout, {"drawable": drawable, "signals": signals, "pinned": pinned}
        if layout is None or (leaves := _converted(layout, item, False)) is None:
            return self._put_first(Parcel("add", item, False, error, options))
        item = layout.structure.unflatten(iter(leaves))
        if not (plain and outbox.pack(item, -1, error, signals)):
            outbox.put(Parcel("add", leaves, True, error, options), 1)
            outbox.raise_refusal()

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        rows: bool | None = None,
        **options: Any,
    ) -> None:
        """Send a copy of several items, which are stored together or not at all.

        Args:
            items: A list of items, or columns, as in `ReplayBuffer.extend`.
            errors: One signed error an item. By default each gets the `initial` priority.
            rows: As in `ReplayBuffer.extend`.
            **options: `signals`, `pinned`, `drawable` and `ends`, as in `ReplayBuffer.extend`.
        """
        if unknown := options.keys() - {"signals", "pinned", "drawable", "ends"}:
            raise TypeError(f"a client's extend takes no argument {min(unknown)!r}")
        if (
            not options
            and rows is None
            and type(items) in (dict, tuple)
            and (layout := self.layout)
        ):
            count = count_items(layout.structure, layout.structure.flatten(items))
            if count and self._outbox.pack(items, count, _checked(errors, count), None):
                return
        self._put_several("extend", items, errors, rows, options, None)

    def _put_several(
        self, kind: str, items: Any, errors: Any, rows: bool | None, options: Any, steps: Any
    ) -> None:
        layout, options = self.layout, _on_host(options)
        leaves: Any = layout and _converted(layout, self._columns(layout, items, rows), True)
        if leaves is None:
            options |= {"rows": rows} if steps is None else {}
            return self._put_first(Parcel(kind, items, False, _on_host(errors), options, steps))
        count = len(leaves[0])
        errors = _checked(errors, count)
        options |= {"rows": False} if steps is None else {}
        self._outbox.put(Parcel(kind, leaves, True, errors, options, steps), count)
        self._outbox.raise_refusal()

    def _columns(self, layout: Layout, items: Any, rows: bool | None) -> Any:
        if rows is None and type(items) in (dict, tuple):
            return items
        return as_columns(items, rows, self._parts(), layout.structure, self.check)

    def _put_first(self, parcel: Parcel) -> None:
        """Send items as they are, to fix the layout or its labels. The answer brings those."""
        items = parcel.items if self.object_fields else _on_host(parcel.items)
        self._outbox.put(parcel._replace(items=items), 1)
        self.flush()

    def end_episode(self) -> None:
        """Make this client's last item the end of its episode."""
        self._outbox.put(Parcel("end"), 0)

    def flush(self, timeout: float | None = None) -> None:
        """Return once every item that was added here is stored, or raise a refusal.

        Args:
            timeout: Seconds, by default the server's. After a `TimeoutError` the items are still
                on their way.
        """
        self._outbox.wait_until_stored(seconds(timeout, self._terms.timeout))
        self._outbox.raise_refusal()

    def close(self, timeout: float | None = None) -> None:
        """Flush, and disconnect. A writer's pending steps are not yet items, and stay behind.

        Args:
            timeout: As in `flush`. After a `TimeoutError` the client is still open.
        """
        if not self._closed:
            try:
                self._outbox.wait_until_stored(seconds(timeout, self._terms.timeout))
            except ConnectionError:
                self._disconnect()
                raise
            self._disconnect()
            self._outbox.raise_refusal()

    def _disconnect(self) -> None:
        self._closed = True
        self._outbox.close("this client is closed")
        self._route.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self.close()
            else:
                with suppress(Exception):  # The block's own error is the one to report.
                    self.close(_GRACE)
        finally:
            self._disconnect()

    # The learner's calls

    def sample(self, n: int, *, beta: float | None = None, view: Any = None) -> Batch:
        """Draw n items, as `ReplayBuffer.sample` does.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default the scheme's.
            view: A view. It is applied in the server's process, so it must pickle.
        """
        return self._ask("sample", n, beta=beta, view=view)

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Mapping[str, ArrayLike] | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Give items new signed errors, and wait until that is done.

        Args:
            ids: As `sample` gave them.
            errors: As in `ReplayBuffer.update`.
            reduce: As in `ReplayBuffer.update`.
            signals: As in `ReplayBuffer.update`.
            mask: As in `ReplayBuffer.update`.
        """
        ids, errors, signals, mask = _on_host((ids, errors, signals, mask))
        self._ask("update", ids, errors, reduce=reduce, signals=signals, mask=mask)

    def get(self, ids: ArrayLike, *, view: Any = None) -> Any:
        """Copies of stored items, with a leading axis.

        Args:
            ids: As `sample` gave them. An item that has left is an error.
            view: As in `sample`.
        """
        return self._ask("get", _on_host(ids), view=view)

    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        """Overwrite some fields of stored items, and wait until that is done.

        Args:
            ids: As `sample` gave them. An item that has left is passed over.
            fields: As in `ReplayBuffer.set`.
            mask: As in `ReplayBuffer.set`.
        """
        fields = fields if self.object_fields else _on_host(fields)
        self._ask("set", _on_host(ids), fields, mask=_on_host(mask))

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """The buffer's `schemes`."""
        return self._ask("read", "schemes")

    @property
    def steps(self) -> int:
        """Calls of `sample` so far, by anyone."""
        return self._ask("read", "steps")

    def __len__(self) -> int:
        return self._ask("__len__")

    def __bool__(self) -> bool:
        return True

    def wait(self, n: int, timeout: float | None = None) -> None:
        """Return once a batch of n may be drawn, as `Server.wait` does.

        Args:
            n: The batch size.
            timeout: Seconds until a `TimeoutError`, by default the server's.
        """
        self._check_open()
        limit = seconds(timeout, self._terms.timeout)
        deadline, left = time.monotonic() + limit, limit
        while not ask(self._route, left + _GRACE, "may_draw", n, min(left, TURN)):
            if (left := deadline - time.monotonic()) <= 0:
                raise too_few(n, limit)

    def _ask(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._check_open()
        if self._terms.samples_per_add is None:  # Otherwise its adds may be waiting for this call.
            self._outbox.wait_until_stored(self._terms.timeout)
        return ask(self._route, self._terms.timeout, name, *arguments, **keywords)

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionError("this client is closed")

    # What writers need

    @property
    def writers(self) -> Writers:
        """The writers in front of this client, by name."""
        return Writers(self, self._writers)

    @property
    def layout(self) -> Layout | None:
        """The buffer's layout, as of the server's last answer to an add."""
        return self._outbox.description().layout

    @property
    def object_fields(self) -> frozenset[str]:
        """The buffer's `object_fields`."""
        return self._outbox.description().object_fields

    @property
    def end_flags(self) -> EndFlags:
        """The buffer's `end_flags`."""
        return self._outbox.description().end_flags

    @property
    def links_steps(self) -> bool:
        """The buffer's `links_steps`."""
        return self._outbox.description().links_steps

    @cached_property
    def scheme(self) -> Scheme:
        """The buffer's scheme, as it was when this was first read."""
        return ask(self._route, self._terms.timeout, "scheme")

    @property
    def added(self) -> int:
        """A count that moves when `write_steps` has taken its items, whatever it then raises."""
        return self._outbox.queued

    def check(self, items: Any) -> None:
        """Raise what `extend` would for these items' fields and values, and send nothing.

        Args:
            items: Columns.
        """
        (self.layout or Layout.of(items, self._parts(), batched=True)).check(items, {})

    def _parts(self) -> tuple[Objects, ...]:
        names = self.object_fields
        return (Objects(*sorted(names - {""})),) if names else ()

    def write_steps(self, name: str, streams: Streams, steps: Steps) -> None:
        """Send a writer's items, so that each follows the last of its own environment.

        Args:
            name: The writer's name.
            streams: One for each of its environments. The server keeps its own.
            steps: The items, and the ends that the writer has found.
        """
        told = name, len(streams), steps._replace(items=None, errors=None)
        if steps.items is not None:
            self._put_several("steps", steps.items, steps.errors, False, {}, told)
        elif steps.ended is not None:
            self._outbox.put(Parcel("steps", steps=told), 0)


def too_few(n: int, timeout: float) -> TimeoutError:
    return TimeoutError(
        f"a batch of {n:,} may still not be drawn after {timeout:g} s: too few items have been "
        "added for min_size, or for samples_per_add"
    )


def _converted(layout: Layout, items: Any, batched: bool) -> list[Any] | None:
    """The checked leaves of one item or of columns, with numbers as NumPy arrays.

    None if they bring a field's first pandas labels, which the buffer must see.
    """
    values = layout.structure.flatten(items)
    count = count_items(layout.structure, values) if batched else None
    leaves = dict(enumerate(values))
    if layout.align(leaves, count) is not layout:
        return None
    for i, field in enumerate(layout.fields):
        if field.is_numeric:
            array = field.shaped(leaves[i], count)
            if array.dtype is not field.dtype or not array.flags.c_contiguous:
                array = field.widened(array, array.ravel()[:0]).converted(array)
            leaves[i] = array
        else:
            objects = field.objects(leaves[i], count)
            leaves[i] = objects if batched else objects[0]
    return list(leaves.values())


def _on_host(tree: Any) -> Any:
    """A tensor's pickle holds its device, and all of the memory that it is a view of."""
    return map_leaves(lambda leaf: to_numpy(leaf, "a tensor") if is_tensor(leaf) else leaf, tree)


def _number(value: Any, name: str) -> float:
    is_plain = isinstance(value, float | np.float32)
    return float(value if is_plain else reals(value, name, 1, "item")[0])


def _checked(errors: Any, count: int) -> Any:
    """A copy of the errors of `count` items, or None."""
    if errors is None:
        return None
    if not np.isfinite(errors := as_errors(errors, count, "item").copy()).all():
        check_range(errors, "errors", -_LARGEST, _LARGEST)
    return errors


def _finite(error: Any) -> float:
    if not math.isfinite(number := _number(error, "error")):
        check_range(np.array([number]), "errors", -_LARGEST, _LARGEST)
    return number
