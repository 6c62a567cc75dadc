"""Answers clients in the buffer's own process, whatever carries their messages."""

import pickle
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from pertools.buffer import ReplayBuffer
from pertools.buffer.buffer import contents_of
from pertools.buffer.contents import Options
from pertools.kernels.slots import END
from pertools.sampling.episodes import new_streams
from pertools.schemes import Scheme
from pertools.serving.messages import REFUSALS_TOLD, TURN, Parcel, Receipt, Terms, pickled_error
from pertools.storage import map_leaves
from pertools.support.checks import whole_number

_FIRST_LOOK, _LONGEST_LOOK = 0.001, 0.025  # seconds between looks at a count that wakes nobody
_BUFFER_CALLS = frozenset({"sample", "update", "get", "set", "__len__"})
Links = dict[str | None, Any]


class Service:
    """Keeps nothing for any one client, so an actor that dies leaves nothing behind.

    Args:
        buffer: The buffer that it serves.
        terms: The arguments of `serve`.
        encode: Pickles an answer.
    """

    def __init__(self, buffer: ReplayBuffer, terms: Terms, encode: Callable[[Any], bytes]) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"serve takes a ReplayBuffer, or one part of a Mix, not {buffer!r:.60}")
        self._buffer, self._terms, self._encode = buffer, terms, encode
        self._changed, self._closed = threading.Condition(buffer.lock), False
        self._wanted = 1  # the largest batch that a learner has waited for
        with buffer.lock:
            self._start = buffer.sampler.added, buffer.sampler.drawn
            self._described: tuple[Any, bytes] = object(), b""  # a layout, and its description
            self.describe()

    def answer(self, request: bytes) -> bytes:
        """The pickled result of a request, or its error. Any thread may call this."""
        try:
            name, arguments, keywords = pickle.loads(request)
            self._check_open()
            method = getattr(self._buffer if name in _BUFFER_CALLS else self, name)
            return self._encode((method(*arguments, **keywords), None))
        except Exception as error:
            return pickle.dumps((None, pickled_error(error)))

    def close(self) -> None:
        """Store nothing from now on, and wake whoever waits."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionError("the buffer's server is closed")

    def read(self, name: str) -> object:
        """One of the buffer's properties."""
        return getattr(self._buffer, name)

    def scheme(self) -> Scheme:
        """The buffer's scheme."""
        return self._buffer.scheme

    def describe(self) -> bytes:
        """What a client needs in order to check and pack items."""
        buffer = self._buffer
        with buffer.lock:
            if (layout := buffer.layout) is not self._described[0]:
                data = layout and (layout.structure, [field.to_data() for field in layout.fields])
                told = data, buffer.object_fields, buffer.end_flags, buffer.links_steps
                self._described = layout, self._encode(told)
            return self._described[1]

    # The ratio of draws to adds

    def may_draw(self, n: int, timeout: float) -> bool:
        """Wait until a batch of n may be drawn. False if the time ran out."""
        n, buffer = whole_number("the batch size", n, 1), self._buffer
        if self._needed_for(n) > buffer.capacity:
            raise ValueError(f"a buffer of {buffer.capacity:,} never has {n:,} distinct items")
        with self._changed:
            self._wanted = max(self._wanted, n)
            if self._terms.samples_per_add is not None and self._may_add():
                self._changed.notify_all()
            return self._wait_for(lambda: self._is_ready(n), time.monotonic() + timeout)

    def _needed_for(self, n: int) -> int:
        distinct = self._buffer.scheme.draw == "without_replacement"
        return max(self._buffer.sampler.min_size, n if distinct else 1)

    def _draws_owed(self, ratio: float) -> float:
        sampler, (added, drawn) = self._buffer.sampler, self._start
        return ratio * (sampler.added - added) - (sampler.drawn - drawn)

    def _is_ready(self, n: int) -> bool:
        ratio = self._terms.samples_per_add
        enough = self._buffer.sampler.drawable >= self._needed_for(n)
        return enough and (ratio is None or self._draws_owed(ratio) >= n)

    def _may_add(self) -> bool:
        """Adds are held only while the largest batch may be drawn, so one side can always go on."""
        ratio = self._terms.samples_per_add
        if ratio is None or not self._is_ready(self._wanted):
            return True
        return self._draws_owed(ratio) < ratio * self._terms.gather

    def _wait_for(self, condition: Callable[[], bool], deadline: float) -> bool:
        """The learner's own calls on the buffer wake nobody, so this also looks now and then."""
        pause = _FIRST_LOOK
        while True:
            self._check_open()
            if condition():
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._changed.wait(min(pause, left))
            pause = min(2 * pause, _LONGEST_LOOK)

    # Storing

    def store(self, parcels: list[bytes], links: Links) -> Receipt:
        """Store parcels in order, until `samples_per_add` has held one back for a turn."""
        refusals: list[bytes] = []  # An exception's frames would keep the buffer from being freed.
        done, deadline = 0, time.monotonic() + TURN
        with self._changed:
            while done < len(parcels) and self._wait_for(self._may_add, deadline):
                try:
                    self._take(pickle.loads(parcels[done]), links, refusals)
                except Exception as error:  # It cannot be unpickled here.
                    refusals.append(pickled_error(error))
                    links = {}
                done += 1
                self._changed.notify_all()
            return Receipt(done, refusals[:REFUSALS_TOLD], len(refusals), links, self.describe())

    def _take(self, parcel: Parcel, links: Links, refusals: list[bytes]) -> None:
        """Store one parcel. The step after a refused one follows none, since there is a gap."""
        buffer, (kind, items, as_leaves, errors, options, steps, stops) = self._buffer, parcel
        added, contents = buffer.sampler.added, contents_of(buffer)
        name, count, told = steps or (None, 1, None)
        streams = links.setdefault(name, new_streams(count))
        try:
            if as_leaves:
                layout: Any = buffer.layout
                items = layout.structure.unflatten(map(_with_usual_dtype, items))
            if kind == "steps":
                contents.write_steps(streams, told._replace(items=items, errors=errors))
            elif kind == "end":
                contents.core.edit(END, streams["last"].copy())
            else:
                given = dict(options)
                items, n = (
                    (items, None) if kind == "add" else contents.columns(items, given.pop("rows"))
                )
                contents.add(items, n, errors, Options(**given, streams=streams))
        except Exception as error:
            if stops is not None and buffer.sampler.added == added:  # Find the calls at fault.
                for first, stop in pairwise([0, *stops.tolist()]):
                    own, own_errors, signals = _rows(
                        (items, errors, options["signals"]), first, stop
                    )
                    one = Parcel("extend", own, False, own_errors, options | {"signals": signals})
                    self._take(one, links, refusals)
                return
            refusals.append(pickled_error(error))
            if steps is None:
                contents.note_refusal(streams)
            else:
                contents.core.edit(END, streams["last"].copy())


def _with_usual_dtype(leaf: Any) -> Any:
    """An unpickled dtype is a copy of NumPy's own object, which is what the kernels look for."""
    is_numbers = type(leaf) is np.ndarray and leaf.dtype.kind in "fiubc"
    return leaf.view(leaf.dtype.str) if is_numbers else leaf


def _rows(columns: Any, first: int, stop: int) -> Any:
    return map_leaves(lambda column: None if column is None else column[first:stop], columns)
