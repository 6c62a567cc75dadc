"""Answers clients in the buffer's own process, whatever carries their requests."""

import math
import operator
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from pertools.buffer import LaBER, Mix, ReplayBuffer
from pertools.buffer.buffer import contents_of
from pertools.serving.inbox import Inbox
from pertools.serving.messages import TURN, Receipt, Terms, countdown, pickled_error, raise_first
from pertools.serving.spool import CLOSED, NOTICES, Spool
from pertools.support import processes
from pertools.support.checks import whole_number

_FIRST_POLL, _LONGEST_POLL = 0.001, 0.025  # seconds between reads of a count that wakes nobody
_SOURCE_CALLS = frozenset({"sample", "update", "get", "set", "__len__"})
Served = ReplayBuffer | Mix | LaBER


class Service:
    """Only its own threads and the route's store calls, so Ctrl-C drops or repeats none."""

    def __init__(self, source: Served, terms: Terms, encode: Callable[[Any], bytes]) -> None:
        if not isinstance(source.buffer if isinstance(source, LaBER) else source, Served):
            raise TypeError(
                f"serve takes a ReplayBuffer, a Mix, or a LaBER around either, not {source!r:.60}"
            )
        self._buffer: Any = source if isinstance(source, ReplayBuffer) else None
        if self._buffer is None and terms.samples_per_add is not None:
            raise ValueError(
                f"nothing is added to a {type(source).__name__} itself: give samples_per_add to "
                "the server of the buffer that actors add to"
            )
        self._source = source
        self._terms = terms
        self._encode = encode
        self._lock = processes.fork_safe_lock() if self._buffer is None else self._buffer.lock
        self._changed = threading.Condition(self._lock)
        self._asked = threading.Condition(self._lock)  # wakes the thread that stores
        self._inboxes: dict[str, Inbox] = {}  # The one that has waited longest comes first.
        self._is_closed = self._is_finished = False
        self._rounds = 0
        self._wanted = 0  # the largest batch that a learner has waited for
        self._described: tuple[Any, ...] = (None,) * 4
        self._description = b""
        if self._buffer is not None:
            with self._lock:
                self._start = self._buffer.offered, self._buffer.sampler.drawn
                self._buffer.layout  # noqa: B018  # A closed buffer raises here.
                self._describe()

    def start(self) -> None:
        threading.Thread(target=self._keep_storing, name="pertools server", daemon=True).start()

    def answer(self, request: bytes) -> bytes:
        """The pickled result of a request, or its error. Any thread may call this."""
        try:
            name, arguments, keywords = pickle.loads(request)
            self._check_open()
            method = getattr(self._source if name in _SOURCE_CALLS else self, name)
            return self._encode((method(*arguments, **keywords), None))
        except Exception as error:
            return pickle.dumps((None, pickled_error(error)))

    def close(self) -> None:
        """Store every call that has returned to its client, and nothing from then on."""
        with self._lock:
            self._is_closed = True
            self._asked.notify()
            self._changed.wait_for(lambda: self._is_finished)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionError("the buffer's server is closed")

    def read(self, name: str) -> object:
        return getattr(self._source, name)

    def find(self, keys: Any) -> Any:
        if self._buffer is None:
            raise TypeError(f"a {type(self._source).__name__} has no keys: ask one of its buffers")
        return self._buffer.find(keys)

    def has_objects(self) -> bool:
        """Whether a tensor may be stored as the object that it is."""
        return any(buffer.object_fields for buffer, _ in _needs(self._source, 1))

    def raise_refusal(self) -> None:
        """Raise the first refusal that no client has collected, with notes on the others."""
        refusals: list[bytes] = []
        with self._lock:
            for inbox in self._inboxes.values():
                refusals += inbox.for_server
                inbox.for_server = []
        raise_first(refusals, "its clients")

    def _describe(self) -> None:
        """Renew what clients need in order to check and pack items, if the buffer has changed."""
        buffer = self._buffer
        layout = contents_of(buffer).store.layout
        now = layout, buffer.end_flags, buffer.links_steps, buffer.scheme
        if any(map(operator.is_not, now, self._described)):
            data = layout and (layout.structure, [field.to_data() for field in layout.fields])
            told = data, buffer.object_fields, *now[1:3], id(buffer.scheme)
            self._description = self._encode(told)
            self._described = now
            for inbox in self._inboxes.values():
                inbox.notify()

    # The ratio of draws to adds

    def may_draw(self, n: int, timeout: float, raises: bool = False) -> bool:
        """Whether a batch of n may be drawn within the time. A server's wait `raises` refusals."""
        n = whole_number("the batch size", n, 1)
        for buffer, needed in _needs(self._source, n):
            if needed > buffer.capacity:
                raise ValueError(
                    f"a buffer of {buffer.capacity:,} never has {needed:,} distinct items"
                )

        def is_ready() -> bool:
            self._catch_up()
            if raises:
                self.raise_refusal()
            return self._is_ready(n)

        with self._lock:
            self._wanted = max(self._wanted, n)
            if self._terms.samples_per_add is not None and self._may_add():
                self._changed.notify_all()
            return self._wait_for(is_ready, timeout)

    def _draws_owed(self, ratio: float) -> float:
        offered, drawn = self._start
        return ratio * (self._buffer.offered - offered) - (self._buffer.sampler.drawn - drawn)

    def _is_ready(self, n: int) -> bool:
        ratio = self._terms.samples_per_add
        enough = all(part.sampler.drawable >= needed for part, needed in _needs(self._source, n))
        return enough and (ratio is None or self._draws_owed(ratio) >= n)

    def _may_add(self) -> bool:
        """Adds are held only while the learner has begun and may draw, so one side can go on."""
        ratio = self._terms.samples_per_add
        if ratio is None or not (self._wanted or self._buffer.sampler.drawn > self._start[1]):
            return True
        is_behind = self._draws_owed(ratio) >= ratio * self._terms.gather
        return not (is_behind and self._is_ready(self._wanted or 1))

    def _wait_for(self, condition: Callable[[], bool], timeout: float) -> bool:
        """It waits a turn at most, and polls, since the learner's own calls wake nobody."""
        pause = _FIRST_POLL
        for left in countdown(min(timeout, TURN)):
            self._check_open()
            if condition():
                return True
            self._changed.wait(min(pause, left))
            pause = min(2 * pause, _LONGEST_POLL)
        return False

    # Storing

    def store(
        self,
        name: str,
        sent: tuple[int, bytes] | None,
        wait: float = 0.0,  # seconds for `samples_per_add` to let the calls in
        at_once: bool = False,  # whether they go in whatever `samples_per_add` says
        needs_room: bool = False,  # whether the client also waits until more may be added
        collects: bool = False,  # whether it will raise their refusals
    ) -> Receipt:
        """Store the calls of the client with this name: those `sent`, or else its spool's."""
        with self._lock:
            self._check_open()
            inbox = self._inboxes.get(name) or self._admit(name, is_shared=sent is None)
            inbox.receive(sent)
            while at_once and inbox.waiting:
                inbox.store_next()

            def is_done() -> bool:
                if inbox.waiting:
                    self._store_waiting()
                return not inbox.waiting and (not needs_room or self._may_add())

            has_ended = self._wait_for(is_done, wait)
            self._describe()
            refusals = inbox.for_client if collects else []
            if collects:
                inbox.for_client, inbox.for_server = [], []
            return Receipt(
                inbox.received, has_ended, inbox.refused_last, refusals, inbox.notices,
                self._description,
            )  # fmt: skip

    def _admit(self, name: str, is_shared: bool) -> Inbox:
        """A new client's inbox. This is also when those of clients that have ended are let go."""
        if self._buffer is None:
            raise TypeError(
                f"a {type(self._source).__name__} is only drawn from: serve the buffer that actors "
                "add to as well, and give them that server's clients"
            )
        for other, inbox in list(self._inboxes.items()):
            if inbox.spool is not None and inbox.spool.claim():
                inbox.receive()
                inbox.spool = None
            if is_shared and not (inbox.spool or inbox.waiting or inbox.for_server):
                del self._inboxes[other]
        self._inboxes[name] = Inbox(self._buffer, Spool(name) if is_shared else None)
        if is_shared:
            os.unlink(name)  # so that a crash leaves no items there
        return self._inboxes[name]

    def _store_waiting(self) -> None:
        """Clients take turns, while `samples_per_add` allows."""
        turns = deque(name for name, inbox in self._inboxes.items() if inbox.waiting)
        while turns and (self._is_closed or self._may_add()):
            name = turns.popleft()
            self._inboxes[name] = inbox = self._inboxes.pop(name)
            inbox.store_next()
            self._changed.notify_all()
            if inbox.waiting:
                turns.append(name)

    def _catch_up(self) -> None:
        """Have the thread that stores make a round, if that would store anything."""
        if any(inbox.has_calls for inbox in self._inboxes.values()) and self._may_add():
            rounds = self._rounds
            self._asked.notify()
            self._changed.wait_for(lambda: self._rounds > rounds or self._is_finished)

    def _keep_storing(self) -> None:
        with self._lock:
            try:
                while not self._is_closed:
                    self._make_round()
                    self._asked.wait(max(self._terms.delay, _FIRST_POLL))
            finally:
                self._is_closed = self._is_finished = True
                self._changed.notify_all()
                for inbox in self._inboxes.values():
                    if inbox.spool is not None:
                        inbox.spool.counters[NOTICES] = CLOSED
                self._make_round()
                for inbox in self._inboxes.values():
                    inbox.spool = None

    def _make_round(self) -> None:
        for inbox in self._inboxes.values():
            inbox.receive()
        self._store_waiting()
        if self._inboxes:
            self._describe()
        self._rounds += 1
        self._changed.notify_all()


def _needs(source: Any, n: int) -> list[tuple[ReplayBuffer, int]]:
    """Each buffer that a batch of n draws from, and how many drawable items it must have."""
    if isinstance(source, LaBER):
        return _needs(source.buffer, n * source.multiple)
    if isinstance(source, Mix):
        rows = {name: math.ceil(n * share) for name, share in source.shares.items() if share}
        return [need for name in rows for need in _needs(source.buffers[name], rows[name])]
    is_distinct = source.scheme.draw == "without_replacement"
    return [(source, max(source.sampler.min_size, n if is_distinct else 1))]
