"""One client's calls in the buffer's own process: stored in order, as the buffer would."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from pertools.buffer import ReplayBuffer
from pertools.buffer.buffer import contents_of
from pertools.buffer.contents import Options
from pertools.buffer.protocols import Steps
from pertools.kernels.slots import END
from pertools.sampling.episodes import Streams, new_streams
from pertools.serving.messages import PARCEL, PARCEL_HEAD, ROW_WITH_ERROR, pickled_error
from pertools.serving.spool import NOTICES, WRITTEN, Spool
from pertools.storage import Structure

_MOST_ROWS = 2048  # in one run, which then fits the processor's cache


class Inbox:
    """Callers hold the buffer's lock. It has no spool if this process cannot read the client's."""

    def __init__(self, buffer: ReplayBuffer, spool: Spool | None) -> None:
        self._buffer = buffer
        self._contents = contents_of(buffer)
        self.spool = spool
        self.received = self.notices = 0
        self.waiting = memoryview(b"")  # calls that are neither stored nor refused
        self.for_client: list[bytes] = []  # the refusals that the client has not collected
        self.for_server: list[bytes] = []  # those of them that the server has not raised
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
            rows = np.frombuffer(data, self._row, min(len(data) // self._row.itemsize, _MOST_ROWS))
            rows = rows[np.logical_and.accumulate(rows["kind"] == data[0])]
            stop = rows.nbytes
            self._attempt(self._store_rows, rows)
        self.waiting = data[stop:] or memoryview(b"")  # An empty slice would keep the bytes.

    def _attempt(self, store: Callable[..., object], *arguments: Any) -> None:
        self.refused_last = False
        try:
            store(*arguments)
        except Exception as error:
            self._refuse(error, self._stream)

    def _refuse(self, error: Exception, streams: Streams) -> None:
        self._contents.note_refusal(streams)
        self.for_client.append(pickled_error(error))
        self.for_server.append(self.for_client[-1])
        self.refused_last = True
        self.notify()

    def _store_parcel(self, data: memoryview) -> None:
        try:
            name, arguments = pickle.loads(data)
        except Exception:  # It may have been any writer's, so none of their steps follows on.
            self._writers.clear()
            raise
        getattr(self, name)(*arguments)

    def _store_rows(self, rows: Any) -> None:
        kinds, numbers, *columns = (rows[name].copy() for name in rows.dtype.names)
        errors, *values = numbers.T
        signals = dict(zip(self._signals, values, strict=True))
        errors = errors if kinds[0] == ROW_WITH_ERROR else None
        # `extend` has the effect of many adds, except that its items never evict each other, and
        # that a scheme's own methods may see how many come at once.
        scheme = self._buffer.scheme
        is_in_turn = scheme.evict == "oldest" or scheme.admit != "always"
        if is_in_turn and self._contents.core.evaluator.adds_are_compiled:
            offered = self._buffer.offered
            try:
                items = self._structure.unflatten(iter(columns))
                return self.extend(items, errors, {"signals": signals or None}, False)
            except Exception:  # It changed nothing, so the calls at fault can be found.
                if self._buffer.offered != offered:
                    raise
        for i, leaves in enumerate(zip(*columns, strict=True)):
            item = self._structure.unflatten(iter(leaves))
            own = {"signals": {name: column[i] for name, column in signals.items()} or None}
            self._attempt(self.add, item, None if errors is None else errors[i], own)

    # What a parcel calls

    def expect_rows(self, structure: Structure, fields: list[Any], signals: Any) -> None:
        self._signals = signals
        self._structure = structure
        self._row = np.dtype([("kind", "u1"), ("numbers", "f8", (1 + len(signals),)), *fields])

    def add(self, item: Any, error: Any, options: dict[str, Any]) -> None:
        self._contents.add(item, None, error, Options(**options, streams=self._stream))

    def extend(self, items: Any, errors: Any, options: dict[str, Any], rows: bool | None) -> None:
        items, count = self._contents.columns(items, rows)
        self._contents.add(items, count, errors, Options(**options, streams=self._stream))

    def note_refusal(self) -> None:
        self._contents.note_refusal(self._stream)

    def end_episode(self) -> None:
        self._contents.core.edit(END, self._stream["last"].copy())

    def write_steps(
        self, items: Any, errors: Any, steps: Steps, name: str, envs: int, is_new: bool
    ) -> None:
        if is_new or name not in self._writers:
            self._writers[name] = new_streams(envs)
        try:
            steps = steps._replace(items=items, errors=errors)
            self._contents.write_steps(self._writers[name], steps)
        except Exception as error:  # The writer has gone on, so its next items follow none.
            self._refuse(error, self._writers.pop(name))
