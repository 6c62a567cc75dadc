"""One client's calls in the buffer's own process: stored in order, as the buffer would."""

import pickle
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from pertools.buffer import ReplayBuffer
from pertools.buffer.buffer import contents_of
from pertools.buffer.contents import Options
from pertools.kernels.slots import END
from pertools.sampling.episodes import Streams, new_streams
from pertools.serving.messages import (
    PARCEL,
    PARCEL_HEAD,
    ROW_WITH_ERROR,
    Parcel,
    Refusals,
    pickled_error,
)
from pertools.serving.spool import NOTICES, WRITTEN, Spool
from pertools.storage import Field

_FEW_ROWS = 4  # Fewer are stored sooner one at a time.
_MOST_ROWS = 2048  # in one run, which then fits the processor's cache


class Inbox:
    """Callers hold the buffer's lock.

    Args:
        buffer: Where the calls go.
        spool: The client's, if this process can read it.

    Attributes:
        for_client: The refusals that the client has not collected.
        for_server: Those of them that the server has not raised.
    """

    def __init__(self, buffer: ReplayBuffer, spool: Spool | None) -> None:
        self._buffer = buffer
        self._contents = contents_of(buffer)
        self.spool = spool
        self.received = self.notices = 0
        self.waiting = memoryview(b"")  # calls that are neither stored nor refused
        self.for_client, self.for_server = Refusals(), Refusals()
        self.refused_last = False
        self._stream = new_streams(1)
        self._writers: dict[str, Streams] = {}

    @property
    def has_calls(self) -> bool:
        spool = self.spool
        return bool(self.waiting) or (spool is not None and spool.counters[WRITTEN] > self.received)

    def receive(self, sent: tuple[int, bytes] | None = None) -> None:
        """Take what is new in the spool, or in the bytes that were sent from some position on."""
        if self.spool is not None:
            sent = self.spool.read(self.received)
        if sent is not None and (data := sent[1][self.received - sent[0] :]):
            self.waiting = memoryview(b"".join([self.waiting, data]) if self.waiting else data)
            self.received += len(data)

    def notify(self) -> None:
        """Have the client ask for news at its next call."""
        self.notices += 1
        if self.spool is not None and self.spool.counters[NOTICES] >= 0:
            self.spool.counters[NOTICES] = self.notices

    def store_next(self) -> None:
        """Store the first parcel that waits, or the first run of rows that are alike."""
        data = self.waiting
        if data[0] == PARCEL:
            stop = PARCEL_HEAD.size + PARCEL_HEAD.unpack_from(data)[1]
            self._attempt(self._store_parcel, data[PARCEL_HEAD.size : stop])
        else:
            size = self._edges[-1]
            kinds = np.frombuffer(data, np.uint8)[: size * _MOST_ROWS : size].tobytes()
            stop = size * (len(kinds) - len(kinds.lstrip(kinds[:1])))
            self._attempt(self._store_rows, data[:stop])
        self.waiting = data[stop:] or memoryview(b"")  # An empty slice would keep the bytes.

    def _attempt(self, store: Callable[..., object], *arguments: Any) -> None:
        self.refused_last = False
        try:
            store(*arguments)
        except Exception as error:
            self._refuse(error, self._stream)

    def _refuse(self, error: Exception, streams: Streams) -> None:
        self._contents.note_refusal(streams)
        for refusals in (self.for_client, self.for_server):
            refusals.add(pickled_error(error))
        self.refused_last = True
        self.notify()

    def _store_parcel(self, data: memoryview) -> None:
        try:
            parcel: Parcel = pickle.loads(data)
        except Exception:  # It may have been any writer's, so none of their steps follows on.
            self._writers.clear()
            raise
        contents = self._contents
        if parcel.kind == "rows":
            self._expect_rows(*parcel.items)
        elif parcel.kind == "end":
            contents.core.edit(END, self._stream["last"].copy())
        elif parcel.kind == "steps":
            self._store_steps(parcel)
        else:
            if parcel.follows_refusal:
                contents.note_refusal(self._stream)
            items, n, given = self._items(parcel), None, parcel.options
            if parcel.kind == "extend":
                items, n = contents.columns(items, given.pop("rows"))
            options = Options(**given, streams=self._stream, is_handed_over=parcel.is_handed_over)
            contents.add(items, n, parcel.errors, options)

    def _store_steps(self, parcel: Parcel) -> None:
        name, count, are_new, steps = parcel.writer
        if are_new or name not in self._writers:
            self._writers[name] = new_streams(count)
        try:
            steps = steps._replace(items=self._items(parcel), errors=parcel.errors)
            self._contents.write_steps(self._writers[name], steps)
        except Exception as error:  # The writer has gone on, so its next items follow none.
            self._refuse(error, self._writers.pop(name))

    def _items(self, parcel: Parcel) -> Any:
        return (
            self._nested(map(_with_usual_dtype, parcel.items)) if parcel.as_leaves else parcel.items
        )

    def _nested(self, leaves: Any) -> Any:
        layout: Any = self._buffer.layout
        return layout.structure.unflatten(iter(leaves))

    # Single items of plain numbers

    def _expect_rows(self, fields: list[Any], signals: tuple[str, ...]) -> None:
        self._fields = [Field.from_data(field) for field in fields]
        self._signals = signals
        self._edges = np.cumsum([1, 8 + 8 * len(signals), *(f.size for f in self._fields)]).tolist()

    def _store_rows(self, data: memoryview) -> None:
        rows = np.frombuffer(data, np.uint8).reshape(-1, self._edges[-1])
        numbers, *blocks = (rows[:, a:b].copy() for a, b in pairwise(self._edges))
        columns = [
            block.view(field.dtype).reshape(len(rows), *field.shape)
            for field, block in zip(self._fields, blocks, strict=True)
        ]
        errors, *values = numbers.view(np.float64).T
        signals = dict(zip(self._signals, values, strict=True))
        errors = errors if data[0] == ROW_WITH_ERROR else None
        if len(rows) >= _FEW_ROWS and self._extend_is_adds():
            added = self._buffer.added
            try:
                options = Options(signals=signals or None, streams=self._stream)
                self._contents.add(self._nested(columns), len(rows), errors, options)
                return
            except Exception:  # It changed nothing, so the calls at fault can be found.
                if self._buffer.added != added:
                    raise
        for i, leaves in enumerate(zip(*columns, strict=True)):
            own = {name: column[i] for name, column in signals.items()} if signals else None
            self._attempt(self._add, leaves, None if errors is None else errors[i], own)

    def _extend_is_adds(self) -> bool:
        """Whether one `extend` does just what an `add` of each item would.

        Under any other rule of eviction an item may push out the one before it, and a scheme's own
        methods may see how many items come at once.
        """
        evaluator = self._contents.core.evaluator
        return self._buffer.scheme.evict == "oldest" and evaluator.adds_are_compiled

    def _add(self, leaves: Any, error: Any, signals: Any) -> None:
        item = self._nested(leaves)
        if self._buffer.links_steps:
            self._contents.add(item, None, error, Options(signals=signals, streams=self._stream))
        else:
            self._buffer.add(item, error, signals=signals)


def _with_usual_dtype(leaf: Any) -> Any:
    """An unpickled dtype is a copy of NumPy's own object, which is what the kernels look for."""
    is_numbers = type(leaf) is np.ndarray and leaf.dtype.kind in "fiubc"
    return leaf.view(leaf.dtype.str) if is_numbers else leaf
