"""A client's adds, from the call until the server has stored them."""

import pickle
import threading
import time
import warnings
from itertools import groupby
from types import NoneType
from typing import Any

import numpy as np

from pertools.kernels.bridge import put_rows
from pertools.serving.messages import REFUSALS_TOLD, TIMEOUT, Parcel, Receipt, Route, Terms, ask
from pertools.storage import Field, Layout
from pertools.storage.packed import PackedRows

MAX_BYTES = 2**23  # An outbox is full at this size, however few items it holds.


class Description:
    """What a client knows of the buffer.

    Args:
        data: The server's pickled description.
        gather: The most items that `rows` needs room for.
    """

    def __init__(self, data: bytes, gather: int) -> None:
        described, self.object_fields, self.end_flags, self.links_steps = pickle.loads(data)
        self.data = data
        self.layout: Layout | None = None
        self.rows: PackedRows | None = None  # Only items of plain numbers can be packed.
        if described is not None:
            self.layout = layout = Layout(described[0], tuple(map(Field.from_data, described[1])))
            if all(field.is_numeric for field in layout.fields):
                room = max(1, min(gather, MAX_BYTES // max(layout.item_bytes, 1)))
                self.rows = PackedRows(room, layout.structure, dict(enumerate(layout.fields)))


class Outbox:
    """Gathers calls while the ones before are on their way, and so holds two messages at most.

    A thread sends them, so that an interrupt tears no message and every wait can time out. It runs
    only while something is unsent, and is no daemon: a process that ends sends the rest first.

    Args:
        route: The way to the server.
        terms: The arguments of `serve`.
    """

    def __init__(self, route: Route, terms: Terms) -> None:
        self._route, self._terms, self._lock = route, terms, threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._description: Description | None = None
        self._rows: PackedRows | None = None
        self._packed: list[tuple[int, Any, Any]] = []  # each call's end in `_rows`, errors, signals
        self._parcels: list[bytes] = []
        self._items = self._bytes = 0  # in `_parcels`
        self._room = 0  # `pack` may fill so many rows before it has to call `_make_room`
        self._sender: threading.Thread | None = None
        self._taken = self._stored = 0  # messages
        self._hurried = False
        self._refusals: list[bytes] = []
        self._refused = 0
        self._failure: str | None = None  # why nothing more can be sent
        self._links: dict[str | None, Any] = {}
        self.queued = 0  # calls of `put`

    def description(self) -> Description:
        """The latest that the server gave."""
        if self._description is None:
            self._learn(ask(self._route, self._terms.timeout, "describe"))
        known: Any = self._description
        return known

    def _learn(self, data: bytes) -> None:
        with self._lock:
            if self._description is None or self._description.data != data:
                description = Description(data, self._terms.gather)
                self._wrap_rows()
                self._description, self._rows = description, description.rows

    # The caller's side

    def pack(self, items: Any, count: int, errors: Any, signals: dict[str, float] | None) -> bool:
        """Take `count` items, or for -1 one without an axis, as packed rows.

        False if they are not plainly of the buffer's dtypes, or are too many.
        """
        with self._lock:
            if (first := self._packed[-1][0] if self._packed else 0) >= self._room:
                self._make_room()
                first = self._filled()
            rows = self._rows
            if rows is None:
                return False
            leaves = items if type(items) is rows.read_in_place else rows.structure.flatten(items)
            if put_rows.run(rows.native, leaves, count, first):
                return False
            self._packed.append((first + abs(count), errors, signals))
            if self._refused:
                self.raise_refusal()
            return True

    def _filled(self) -> int:
        return self._packed[-1][0] if self._packed else 0

    def put(self, parcel: Parcel, count: int) -> None:
        """Take a copy of any other call, which holds `count` items."""
        data = self._route.encode(parcel)
        with self._lock:
            self._make_room()
            self._wrap_rows()
            self._append(data, count)
            self.queued += 1

    def _append(self, data: bytes, count: int) -> None:
        self._parcels.append(data)
        self._items, self._bytes = self._items + max(count, 1), self._bytes + len(data)

    def _is_full(self) -> bool:
        packed, stride = self._filled(), self._rows.stride if self._rows else 0
        return (
            self._items + packed >= self._terms.gather
            or self._bytes + packed * stride >= MAX_BYTES
            or (self._rows is not None and packed >= self._rows.capacity)
        )

    def _make_room(self) -> None:
        if self._is_full():
            self._changed.notify_all()
            has_room = self._changed.wait_for(
                lambda: self._failure or not self._is_full(), self._terms.timeout
            )
            if not has_room:
                raise TimeoutError(f"{self._late(self._terms.timeout)}; this call added nothing")
        self._check_open()
        self._start_sender()
        if self._rows is not None:
            self._room = min(self._rows.capacity, self._terms.gather - self._items)

    def _start_sender(self) -> None:
        if self._sender is None:
            sender = threading.Thread(target=self._send, name="pertools client", daemon=False)
            sender.start()
            self._sender = sender

    def _wrap_rows(self) -> None:
        """Turn the packed rows into parcels: one for each run of calls with the same keywords."""
        rows: Any = self._rows
        first, parcels = 0, []
        for (kind, names), run in groupby(self._packed, _keywords):
            stops, errors, signals = zip(*run, strict=True)
            leaves = rows.take(np.arange(first, stops[-1]), tuple(rows.fields))
            given = None if kind is NoneType else (np.array if kind is float else np.hstack)(errors)
            by_name = names and {name: np.array([s[name] for s in signals]) for name in names}
            options = {"signals": by_name, "rows": False}
            parcel = Parcel("extend", leaves, True, given, options, stops=np.array(stops) - first)
            parcels.append((self._route.encode(parcel), stops[-1] - first))
            first = stops[-1]
        self._packed, self._room = [], 0
        for data, count in parcels:
            self._append(data, count)

    def wait_until_stored(self, timeout: float) -> None:
        """Send what is here at once, and wait for the server's receipt."""
        with self._lock:
            last = self._taken + bool(self._parcels or self._packed)
            if self._stored < last:
                self._hurried = last > self._taken
                self._changed.notify_all()
                if not self._changed.wait_for(
                    lambda: self._failure or self._stored >= last, timeout
                ):
                    raise TimeoutError(f"{self._late(timeout)}; they are still on their way")
            if self._stored < last:
                self._check_open()

    def _late(self, timeout: float) -> str:
        why = "it is busy or stopped"
        if self._terms.samples_per_add is not None:
            why = (
                "samples_per_add holds them back until the learner draws more (for a warm-up "
                "without draws, give the buffer a min_size)"
            )
        return f"the server has not taken this client's items within {timeout:g} s: {why}"

    def raise_refusal(self) -> None:
        """Raise the server's first refusal since the last one raised, with notes on the others."""
        with self._lock:
            if not self._refused:
                return
            (first, *others), count = map(pickle.loads, self._refusals), self._refused
            self._refusals, self._refused = [], 0
        calls = "a call" if count == 1 else f"{count:,} calls"
        first.add_note(f"The server refused {calls} of this client. No other items were dropped.")
        for other in others:
            first.add_note(f"Also refused: {type(other).__name__}: {other}")
        raise first

    def close(self, reason: str) -> None:
        """Send nothing more."""
        with self._lock:
            self._failure, self._room = self._failure or reason, 0
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._failure is not None:
            raise ConnectionError(self._failure)

    # The sender's side

    def _send(self) -> None:
        try:
            while parcels := self._next_message():
                self._deliver(parcels)
        except Exception as error:
            self.close(f"{error}; items added since the last flush may be lost")
        if not threading.main_thread().is_alive():  # No later call is left to raise it.
            try:
                self.wait_until_stored(0)
                self.raise_refusal()
            except Exception as error:
                warnings.warn(f"a client's last items were not stored: {error}", stacklevel=1)

    def _next_message(self) -> list[bytes]:
        with self._lock:
            if self._parcels or self._packed:
                self._changed.wait_for(
                    lambda: self._failure or self._hurried or self._is_full(), self._terms.delay
                )
            self._check_open()
            self._wrap_rows()
            parcels, self._parcels = self._parcels, []
            self._items, self._bytes, self._hurried = 0, 0, False
            if parcels:
                self._taken += 1
                self._changed.notify_all()
            else:
                self._sender = None
            return parcels

    def _deliver(self, parcels: list[bytes]) -> None:
        started, patience = time.monotonic(), self._terms.timeout
        while parcels:
            self._check_open()
            # Nobody can tell what became of a message whose answer is given up, so wait long.
            receipt: Receipt = ask(
                self._route, max(patience, TIMEOUT), "store", parcels, self._links
            )
            parcels, self._links = parcels[receipt.done :], receipt.links
            with self._lock:
                self._learn(receipt.description)
                self._refusals = (self._refusals + receipt.refusals)[:REFUSALS_TOLD]
                self._refused += receipt.refused
                self._stored += not parcels
                self._changed.notify_all()
            is_last = not threading.main_thread().is_alive()
            if parcels and is_last and time.monotonic() - started > patience:
                raise TimeoutError(self._late(patience))


def _keywords(call: tuple[int, Any, Any]) -> tuple[type, Any]:
    return type(call[1]), call[2] and tuple(call[2])
