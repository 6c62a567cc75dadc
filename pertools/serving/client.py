"""What an actor holds in place of the buffer."""

import math
import threading
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import Batch
from pertools.buffer.protocols import Sink, Source, Steps
from pertools.buffer.writers import Writers
from pertools.sampling.arguments import as_errors
from pertools.sampling.episodes import Streams, is_another_living
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme
from pertools.serving.messages import GRACE, Route, Terms, ask, close_after, seconds, wait_to_draw
from pertools.serving.outbox import Outbox
from pertools.storage import Layout, Objects, map_leaves
from pertools.storage.layout import as_columns, count_items
from pertools.support import processes
from pertools.support.arrays import check_range, is_tensor, to_numpy

_LARGEST = float(np.finfo(np.float64).max)
# Safe from Ctrl-C. No fork waits for it, since an add may hold it until the learner draws.
_Lock = type(processes.fork_safe_lock())


def _described(name: str) -> Any:
    about = f"The buffer's `{name}`, which it follows within `delay`."
    return property(lambda client: getattr(client._opened().description(), name), doc=about)


class Client(Source, Sink):
    """A served buffer, as another process sees it. It comes from a server's `client()`.

    It can be pickled or inherited, and each copy is an actor of its own, whose steps follow only
    each other. Threads may share one. Writers take it in place of a buffer.

    Its calls have the effect that they would have on the buffer, one by one and in order. `add` and
    `extend` take a copy, return no ids, and may return before the items are stored. A refusal drops
    only that call's items. It is raised by that call where the client can tell, and otherwise by a
    later `add`, `extend`, `flush` or `close`, whose own items are still taken.

    Any call raises `ConnectionError` once the server is closed or dead, and `TimeoutError` after
    the server's `timeout`. The server gives it its `route` and `terms`.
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
        signals: Signals = None,
        pinned: bool = False,
    ) -> None:
        """As `ReplayBuffer.add(item, error, drawable=, signals=, pinned=)`, without an id."""
        with self.lock:
            outbox = self._outbox or self._opened()
            is_next = self._thread is threading.current_thread() and not self._follows_refusal
            is_plain = is_next and drawable is True and pinned is False
            is_sound = (error is None or _is_finite(error)) and (
                signals is None
                or (type(signals) is dict and all(map(_is_finite, signals.values())))
            )
            try:
                if not (is_plain and is_sound and outbox.pack(item, error, signals or {})):
                    options = {"drawable": drawable, "signals": signals, "pinned": pinned}
                    self._put_own("add", item, error, options)
            except Exception:
                self._follows_refusal = True
                raise
            outbox.raise_refusal()

    def extend(
        self, items: Any, errors: ArrayLike | None = None, *, rows: Any = None, **options: Any
    ) -> None:
        """As `ReplayBuffer.extend(items, errors, rows=rows, **options)`, but without `follows`."""
        if unknown := options.keys() - {"signals", "pinned", "drawable", "ends"}:
            raise TypeError(f"a client's extend takes no argument {min(unknown)!r}")
        with self.lock:
            layout = self.layout
            try:
                if layout is not None:
                    items = as_columns(items, rows, self._parts(), layout.structure, self.check)
                self._put_own("extend", items, errors, options, rows if layout is None else False)
            except Exception:
                self._follows_refusal = True
                raise
            self._opened().raise_refusal()

    def _put_own(self, name: str, items: Any, errors: Any, options: Any, *more: Any) -> None:
        """Write a call of the client's own stream. Another thread's is likely to be refused."""
        if self._follows_refusal:
            self._opened().put("note_refusal")
        is_handed_over = is_another_living(self._thread) and self.links_steps
        options = _on_host(options) | {"is_handed_over": is_handed_over}
        if self._put(name, items, errors, options, *more, waits=is_handed_over):
            self._thread = threading.current_thread()
        self._follows_refusal = False

    def _put(self, name: str, items: Any, errors: Any, *more: Any, waits: bool = False) -> bool:
        """Write a call that brings items. False if it has none, or was waited for and refused."""
        outbox, layout = self._opened(), self.layout
        if layout is not None and (leaves := _converted(layout, items, name != "add")) is not None:
            items = layout.structure.unflatten(iter(leaves))
            count = 1 if name == "add" else len(leaves[0])
            if errors is not None:
                errors = as_errors(errors, count, "item")
                check_range(errors, "errors", -_LARGEST, _LARGEST)
        else:  # These fix the layout or its labels, and the answer brings those.
            items = items if self.object_fields else _on_host(items)
            count = 1
            waits = True
        outbox.put(name, items, _on_host(errors), *more, count=count)
        is_refused = waits and outbox.settle(self._terms.timeout, at_once=True).refused_last
        return count > 0 and not is_refused

    def end_episode(self) -> None:
        """Make this client's last item the end of its episode."""
        with self.lock:
            self._opened().put("end_episode")

    def flush(self, timeout: float | None = None) -> None:
        """Return once every item that was added here is stored, or raise a refusal.

        Args:
            timeout: Seconds, by default the server's. After a `TimeoutError` the items still wait.
        """
        limit = seconds(timeout, self._terms.timeout)
        if (outbox := self._outbox) is not None:
            outbox.settle(limit)
            outbox.raise_refusal()

    def close(self, timeout: float | None = None) -> None:
        """Flush, and disconnect. A writer's pending steps are not yet items, and stay behind.

        Args:
            timeout: As in `flush`. After a `TimeoutError` the client is still open.
        """
        limit = seconds(timeout, self._terms.timeout)
        try:
            if (outbox := self._outbox) is not None:
                outbox.finish(limit)
        except Exception as error:
            if not isinstance(error, TimeoutError):
                self._disconnect()
            raise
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
        return self._ask("sample", n, beta=beta, view=view)

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
        mask: ArrayLike | None = None,
    ) -> None:
        ids, errors, signals, mask = _on_host((ids, errors, signals, mask))
        self._ask("update", ids, errors, reduce=reduce, signals=signals, mask=mask)

    def get(self, ids: ArrayLike, *, view: Any = None) -> Any:
        return self._ask("get", _on_host(ids), view=view)

    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        if not self._has_objects:
            fields = _on_host(fields)
        self._ask("set", _on_host(ids), fields, mask=_on_host(mask))

    def find(self, keys: ArrayLike) -> Any:
        """As `ReplayBuffer.find(keys)`. It sees all that this client has added."""
        return self._ask("find", _on_host(keys))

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
        limit = seconds(timeout, self._terms.timeout)
        wait_to_draw(lambda left: ask(self._route, left + GRACE, "may_draw", n, left), n, limit)

    def _ask(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._check_open()
        if (outbox := self._outbox) is not None and not outbox.is_settled:
            # Its adds come first, though they may be held back for this very call.
            outbox.settle(self._terms.timeout, at_once=True)
        return ask(self._route, self._terms.timeout, name, *arguments, **keywords)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("this client is closed")

    # What writers need

    layout = _described("layout")
    object_fields = _described("object_fields")
    end_flags = _described("end_flags")
    links_steps = _described("links_steps")

    @property
    def writers(self) -> Writers:
        """The writers in front of this client, by name."""
        return Writers(self, self._writers)

    @property
    def scheme(self) -> Scheme:
        """The buffer's scheme."""
        known = self._opened().description()
        known.scheme = known.scheme or ask(self._route, self._terms.timeout, "read", "scheme")
        return known.scheme

    @property
    def offered(self) -> int:
        """A count that moves when `write_steps` has taken its items, whatever it then raises."""
        return self._opened().written

    added = offered

    def check(self, items: Any) -> None:
        """Raise what `extend` would for these `items`, which are columns, and send nothing."""
        (self.layout or Layout.of(items, self._parts(), batched=True)).check(items, {})

    def _parts(self) -> tuple[Objects, ...]:
        names = self.object_fields
        return (Objects(*sorted(names - {""})),) if names else ()

    def write_steps(self, name: str, streams: Streams, steps: Steps) -> None:
        """Send the `steps` of the writer `name`. The server keeps `streams` of its own for it."""
        is_new = bool(streams["last"][0] < 0)
        about = steps._replace(items=None, errors=None), name, len(streams), is_new
        with self.lock:
            outbox = self._opened()
            if steps.items is not None:
                self._put("write_steps", steps.items, steps.errors, *about)
                streams["last"] = 0  # Only the server knows the ids.
            elif steps.ended is not None:
                outbox.put("write_steps", None, None, *about)
            outbox.raise_refusal()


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
            leaves[i] = field.widened(array, array.ravel()[:0]).converted(array)
        else:
            objects = field.objects(leaves[i], count)
            leaves[i] = objects if batched else objects[0]
    return list(leaves.values())


def _on_host(tree: Any) -> Any:
    """A tensor's pickle holds its device, and all of the memory that it is a view of."""
    return map_leaves(lambda leaf: to_numpy(leaf, "a tensor") if is_tensor(leaf) else leaf, tree)


def _is_finite(value: Any) -> bool:
    return isinstance(value, (float, np.floating)) and math.isfinite(value)
