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
from pertools.sampling.episodes import Streams, is_another_living
from pertools.schemes import Scheme
from pertools.serving.messages import (
    GRACE,
    TURN,
    Parcel,
    Route,
    Terms,
    Wish,
    ask,
    close_after,
    seconds,
)
from pertools.serving.outbox import Outbox
from pertools.storage import Layout, Objects, map_leaves
from pertools.storage.layout import as_columns, count_items
from pertools.support import processes
from pertools.support.arrays import check_range, is_tensor, reals, to_numpy

_LARGEST = float(np.finfo(np.float64).max)
# Safe from Ctrl-C. No fork waits for it, since an add may hold it until the learner draws.
_Lock = type(processes.fork_safe_lock())


class Client:
    """A served buffer, as another process sees it. It comes from a server's `client()`.

    It can be pickled or inherited, and each copy is an actor of its own, whose steps follow only
    each other. Threads may share one. Writers take it in place of a buffer.

    Its calls have the effect that they would have on the buffer, one by one and in order. `add` and
    `extend` take a copy, return no ids, and may return before the items are stored. A refusal drops
    only that call's items. It is raised by that call where the client can tell, and otherwise by a
    later `add`, `extend`, `flush` or `close`, whose own items are still taken.

    Any call raises `ConnectionError` once the server is closed or dead, and `TimeoutError` after
    the server's `timeout`.

    Args:
        route: The way to the server.
        terms: The server's settings.
    """

    def __init__(self, route: Route, terms: Terms) -> None:
        self._route = route
        self._terms = terms
        self._writers: dict[str, Any] = {}
        self.after_fork()
        processes.call_in_child(self)

    def after_fork(self) -> None:
        """Become an actor of its own, with a spool of its own once it adds."""
        self.lock = _Lock()
        self._outbox: Outbox | None = None
        self._thread: threading.Thread | None = None  # whose step the latest is
        self._signal_names: set[tuple[str, ...]] = {()}  # those that the server has taken
        self._follows_refusal = self._is_closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._route, self._terms)

    def __repr__(self) -> str:
        return f"Client({self._route!r})"

    def _opened(self) -> Outbox:
        if (outbox := self._outbox) is None:
            with self.lock:
                self._check_open()
                self._outbox = outbox = self._outbox or Outbox(self._route, self._terms)
        return outbox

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
        """Hand over a copy of one item. It waits only while `gather` items are not yet stored.

        Args:
            item: As in `ReplayBuffer.add`.
            error: Its signed error. By default it gets the scheme's `initial` priority.
            drawable: As in `ReplayBuffer.add`.
            signals: As in `ReplayBuffer.add`.
            pinned: As in `ReplayBuffer.add`.
        """
        with self.lock:
            outbox = self._outbox or self._opened()
            try:
                if error is not None and not (type(error) is float and math.isfinite(error)):
                    error = _finite(error)
                numbers = None
                is_next = self._thread is threading.current_thread() and not self._follows_refusal
                if is_next and drawable is True and pinned is False:
                    numbers = {} if signals is None else self._known_numbers(signals)
                if numbers is None or not outbox.pack(item, error, numbers):
                    options = {"drawable": drawable, "signals": signals, "pinned": pinned}
                    self._convert_and_add(item, error, numbers, options)
            except Exception:
                self._follows_refusal = True
                raise
            outbox.raise_refusal()

    def _known_numbers(self, signals: Any) -> dict[str, float] | None:
        with suppress(AttributeError, TypeError, ValueError):  # The scheme may ignore that one.
            if tuple(signals) in self._signal_names:
                return {name: _number(value, name) for name, value in signals.items()}
        return None

    def _convert_and_add(self, item: Any, error: Any, numbers: Any, options: Any) -> None:
        layout = self.layout
        if layout is None or (leaves := _converted(layout, item, False)) is None:
            return self._put_own(Parcel("add", item, False, error, _on_host(options)), 1)
        item = layout.structure.unflatten(iter(leaves))
        if numbers is None or not self._opened().pack(item, error, numbers):
            self._put_own(Parcel("add", leaves, True, error, _on_host(options)), 1)

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        rows: bool | None = None,
        **options: Any,
    ) -> None:
        """Hand over a copy of several items, which are stored together or not at all.

        Args:
            items: A list of items, or columns, as in `ReplayBuffer.extend`.
            errors: One signed error an item. By default each gets the `initial` priority.
            rows: As in `ReplayBuffer.extend`.
            **options: `signals`, `pinned`, `drawable` and `ends`, as in `ReplayBuffer.extend`.
        """
        if unknown := options.keys() - {"signals", "pinned", "drawable", "ends"}:
            raise TypeError(f"a client's extend takes no argument {min(unknown)!r}")
        with self.lock:
            outbox = self._opened()
            try:
                parcel, count = self._several("extend", items, errors, rows)
                options["rows"] = False if parcel.as_leaves else rows
                self._put_own(parcel._replace(options=_on_host(options)), count)
            except Exception:
                self._follows_refusal = True
                raise
            outbox.raise_refusal()

    def _several(self, kind: str, items: Any, errors: Any, rows: bool | None) -> tuple[Parcel, int]:
        if (layout := self.layout) is not None:
            columns = items
            if rows is not None or type(items) not in (dict, tuple):
                columns = as_columns(items, rows, self._parts(), layout.structure, self.check)
            if (leaves := _converted(layout, columns, True)) is not None:
                count = len(leaves[0])
                return Parcel(kind, leaves, True, _checked(errors, count)), count
        return Parcel(kind, items, False, _on_host(errors)), 1

    def _put_own(self, parcel: Parcel, count: int) -> None:
        """Write a call of the client's own stream. A likely refusal is waited for."""
        is_handed_over = is_another_living(self._thread) and self.links_steps
        signals = parcel.options.get("signals")
        names = tuple(signals) if isinstance(signals, Mapping) else ()
        is_doubtful = is_handed_over or names not in self._signal_names
        parcel = parcel._replace(
            is_handed_over=is_handed_over, follows_refusal=self._follows_refusal
        )
        if self._put(parcel, count, is_doubtful):
            self._thread = threading.current_thread() if count else self._thread
            self._signal_names.add(names)
        self._follows_refusal = False

    def _put(self, parcel: Parcel, count: int, waits: bool = False) -> bool:
        """Write a call. False if it was waited for, and refused."""
        outbox = self._opened()
        if not (parcel.as_leaves or self.object_fields):
            parcel = parcel._replace(items=_on_host(parcel.items))
        outbox.put(parcel, count)
        if parcel.as_leaves and not waits:
            return True
        # Items that go as they are fix the layout or its labels, and the answer brings those.
        return not outbox.settle(Wish(at_once=True), self._terms.timeout).refused_last

    def end_episode(self) -> None:
        """Make this client's last item the end of its episode."""
        with self.lock:
            self._opened().put(Parcel("end"), 0)

    def flush(self, timeout: float | None = None) -> None:
        """Return once every item that was added here is stored, or raise a refusal.

        Args:
            timeout: Seconds, by default the server's. After a `TimeoutError` the items still wait.
        """
        limit = seconds(timeout, self._terms.timeout)
        if (outbox := self._outbox) is not None:
            outbox.settle(Wish(), limit)
            outbox.raise_refusal()

    def close(self, timeout: float | None = None) -> None:
        """Flush, and disconnect. A writer's pending steps are not yet items, and stay behind.

        Args:
            timeout: As in `flush`. After a `TimeoutError` the client is still open.
        """
        limit = seconds(timeout, self._terms.timeout)
        if (outbox := self._outbox) is not None and not outbox.is_settled:
            try:
                outbox.settle(Wish(), limit)
            except ConnectionError:
                self._disconnect()
                if not outbox.is_settled:
                    raise
        try:
            if outbox is not None:
                with suppress(ConnectionError):  # The server's `close` has raised it.
                    outbox.raise_refusal()
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        self._is_closed = True
        if (outbox := self._outbox) is not None:
            outbox.close("this client is closed")
        self._outbox = None
        self._route.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            close_after(error, lambda: self.close(None if error is None else GRACE))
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
        if not self._has_objects:
            fields = _on_host(fields)
        self._ask("set", _on_host(ids), fields, mask=_on_host(mask))

    @cached_property
    def _has_objects(self) -> bool:
        return ask(self._route, self._terms.timeout, "has_objects")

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
        if (outbox := self._outbox) is not None and not outbox.is_settled:
            outbox.hand_over()
        wait_to_draw(self._route, n, seconds(timeout, self._terms.timeout), raises=False)

    def _ask(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._check_open()
        if (outbox := self._outbox) is not None and not outbox.is_settled:
            # Its adds come first, though they may be held back for this very call.
            outbox.settle(Wish(at_once=True), self._terms.timeout)
        return ask(self._route, self._terms.timeout, name, *arguments, **keywords)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("this client is closed")

    # What writers need

    @property
    def writers(self) -> Writers:
        """The writers in front of this client, by name."""
        return Writers(self, self._writers)

    @property
    def layout(self) -> Layout | None:
        """The buffer's layout. Like the settings below, it follows the buffer's within `delay`."""
        return self._opened().description().layout

    @property
    def object_fields(self) -> frozenset[str]:
        """The buffer's `object_fields`."""
        return self._opened().description().object_fields

    @property
    def end_flags(self) -> EndFlags:
        """The buffer's `end_flags`."""
        return self._opened().description().end_flags

    @property
    def links_steps(self) -> bool:
        """The buffer's `links_steps`."""
        return self._opened().description().links_steps

    @property
    def scheme(self) -> Scheme:
        """The buffer's scheme."""
        known = self._opened().description()
        known.scheme = known.scheme or ask(self._route, self._terms.timeout, "read", "scheme")
        return known.scheme

    @property
    def added(self) -> int:
        """A count that moves when `write_steps` has taken its items, whatever it then raises."""
        return self._opened().written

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
        are_new = bool(streams["last"][0] < 0)
        writer = name, len(streams), are_new, steps._replace(items=None, errors=None)
        with self.lock:
            outbox = self._opened()
            if steps.items is not None:
                parcel, count = self._several("steps", steps.items, steps.errors, False)
                self._put(parcel._replace(writer=writer), count)
                streams["last"] = 0  # Only the server knows the ids.
            elif steps.ended is not None:
                outbox.put(Parcel("steps", writer=writer), 0)
            outbox.raise_refusal()


def wait_to_draw(route: Route, n: int, timeout: float, *, raises: bool) -> None:
    """Ask a turn at a time, so that a caller that gives up leaves nothing waiting there."""
    deadline, left = time.monotonic() + timeout, timeout
    while not ask(route, left + GRACE, "may_draw", n, min(left, TURN), raises):
        if (left := deadline - time.monotonic()) <= 0:
            raise too_few(n, timeout)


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
