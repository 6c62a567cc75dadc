"""A client's adds, from the call until the server has stored them."""

import pickle
import struct
import threading
import time
from contextlib import suppress
from typing import Any

from pertools.kernels.bridge import put_rows
from pertools.schemes import Scheme
from pertools.serving import messages
from pertools.serving.messages import DELAY, GRACE, TURN, Receipt, Route, Terms, ask, countdown
from pertools.serving.spool import CLOSED, NOTICES, WRITTEN
from pertools.storage import Field, Layout
from pertools.storage.packed import PackedRows

_MAX_BYTES = 2**23  # An outbox is full at this size, however few items it holds.


class Description:
    """What a client knows of the buffer."""

    def __init__(self, data: bytes) -> None:
        described, self.object_fields, self.end_flags, self.links_steps, _ = pickle.loads(data)
        self.data = data
        self.scheme: Scheme | None = None  # Its class may be missing here, so it comes on demand.
        self.layout: Layout | None = None
        self.rows: PackedRows | None = None  # Only an item of plain numbers can be packed.
        if described is not None:
            self.layout = layout = Layout(described[0], tuple(map(Field.from_data, described[1])))
            if all(field.is_numeric for field in layout.fields):
                self.rows = PackedRows(1, layout.structure, dict(enumerate(layout.fields)))


class Outbox:
    """Writes calls to a spool. Callers of `pack` and `put` hold the client's lock.

    Every request names a position in the spool, so one that is given up or repeated does no harm.
    """

    def __init__(self, route: Route, terms: Terms) -> None:
        self._route = route
        self._terms = terms
        self._spool = route.new_spool()
        self._description: Any = None
        self._row_form: object = None  # the rows and signals that the server now expects
        self._items = self._bytes = 0  # since the spool was last rewound
        self._received = self._stored = 0  # positions
        self._described_at = self._collected_at = 0  # counts of notices
        self._next_check = self._answered = 0.0
        self._has_jumped_ratio = False
        self._sender: threading.Thread | None = None
        self._stopped = threading.Event()
        self._failure: str | None = None  # why nothing more can be added
        self.hand_over()

    @property
    def written(self) -> int:
        return self._spool.counters[WRITTEN]

    @property
    def is_settled(self) -> bool:
        """Whether each call is known to be stored or refused."""
        return self._stored == self.written or self._spool.counters[NOTICES] == CLOSED

    def description(self) -> Description:
        """The buffer as the server last saw it."""
        is_old = not self._spool.is_shared and time.monotonic() > self._answered + TURN
        if is_old or self._spool.counters[NOTICES] not in (self._described_at, CLOSED):
            self.hand_over()
        return self._description

    # Writing

    def pack(self, item: Any, error: float | None, signals: Any) -> bool:
        """Write one item as a row. False if it is not plainly of the buffer's dtypes."""
        rows = self._description.rows
        if rows is None:
            return False
        leaves = item if type(item) is rows.read_in_place else rows.structure.flatten(item)
        if put_rows.run(rows.native, leaves, -1, 0):
            return False
        if (form := (rows, *signals)) != self._row_form:
            self._row_form = None
            fields = [(str(i), field.dtype.str, field.shape) for i, field in rows.fields.items()]
            self.put("expect_rows", rows.structure, fields, form[1:])
            self._row_form = form
        kind = messages.ROW if error is None else messages.ROW_WITH_ERROR
        head = struct.pack(f"=B{len(form)}d", kind, error or 0.0, *signals.values())
        self._write(head + rows.bytes.data, 1)
        return True

    def put(self, name: str, *arguments: Any, count: int = 0) -> None:
        """Write a call of one of `Inbox`'s methods, which brings `count` items."""
        data = self._route.encode((name, arguments))
        self._write(messages.PARCEL_HEAD.pack(messages.PARCEL, len(data)) + data, count)

    def _write(self, data: bytes, count: int) -> None:
        spool = self._spool
        if self._items >= self._terms.gather or self._bytes >= _MAX_BYTES:
            then = "this call added nothing"
            self.settle(self._terms.timeout, then, needs_room=self._has_jumped_ratio)
            spool.rewind()
            self._items = self._bytes = 0
            self._has_jumped_ratio = False
        if (now := time.monotonic()) >= self._next_check:
            self._check_open()
            self._route.check()
            self._next_check = now + DELAY
        self._bytes = spool.append(data)
        self._items += count
        if spool.counters[NOTICES] == CLOSED:  # The server says so before its last read.
            raise ConnectionError("the buffer's server is closed")
        if not spool.is_shared and self._sender is None:
            # It is no daemon, so a process that ends sends the rest first.
            self._sender = threading.Thread(target=self._send, name="pertools client", daemon=False)
            self._sender.start()

    # Asking

    def settle(self, timeout: float, then: str = "they still wait there", **wish: bool) -> Receipt:
        """Return once all that was written is stored or refused."""
        self._has_jumped_ratio |= "at_once" in wish
        # At a ratio, the server may rightly answer only when the time is up.
        grace = 0 if self._terms.samples_per_add is None else GRACE
        why = "it is busy or stopped"
        with suppress(TimeoutError):
            for left in countdown(timeout):
                if (receipt := self.hand_over(left + grace, wait=left, **wish)).is_done:
                    return receipt
            why = "samples_per_add holds them back until the learner draws more"
        raise TimeoutError(
            f"the server has not stored this client's items within {timeout:g} s: {why}; {then}"
        )

    def raise_refusal(self) -> None:
        """Raise the server's first refusal since the last one raised, with notes on the others."""
        if self._spool.counters[NOTICES] not in (self._collected_at, CLOSED):
            receipt = self.hand_over(collects=True)
            self._collected_at = receipt.notices
            messages.raise_first(receipt.refusals, "this client")

    def hand_over(self, timeout: float | None = None, **wish: Any) -> Receipt:
        """Give the server all that was written, with the keywords of `Service.store`."""
        timeout = self._terms.timeout if timeout is None else timeout
        self._check_open()
        spool, written = self._spool, self.written
        unsent = None if spool.is_shared else spool.read(self._received)
        try:
            receipt: Receipt = ask(self._route, timeout, "store", spool.name, unsent, **wish)
        except ConnectionError as error:
            self.close(str(error))
            raise
        if self._description is None or self._description.data != receipt.description:
            self._description = Description(receipt.description)
        self._received = max(self._received, receipt.received)
        if not spool.is_shared:
            spool.counters[NOTICES] = max(spool.counters[NOTICES], receipt.notices)
        self._described_at = receipt.notices
        self._answered = time.monotonic()
        if receipt.is_done:
            self._stored = written
        return receipt

    def finish(self, timeout: float) -> None:
        """Settle, and raise a refusal. A server that has closed has done both."""
        try:
            if not self.is_settled:
                self.settle(timeout)
            self.raise_refusal()
        except ConnectionError:
            if not self.is_settled:
                raise

    def close(self, reason: str) -> None:
        """Take nothing more."""
        self._failure = self._failure or reason
        self._next_check = 0.0
        self._stopped.set()

    def _check_open(self) -> None:
        if self._failure is not None:
            raise ConnectionError(self._failure)

    def _send(self) -> None:
        """Keep sending a spool that the server cannot read."""
        with suppress(ConnectionError, TimeoutError):  # The client's next call meets it too.
            while not self._stopped.wait(self._terms.delay):
                self.hand_over()
                self._sender = None  # A call that is written from here on starts another.
                if self._received >= self.written or self._sender is not None:
                    return
                self._sender = threading.current_thread()
        self._sender = None
