"""The recorder: when it looks at a buffer, and the tables that a user reads from it."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pertools.record import distribution, looks, microscope, tables, weak_methods
from pertools.record.history import History, Look
from pertools.record.stream import Stream
from pertools.record.tables import LAYOUTS, MICROSCOPE_TABLES, Rows
from pertools.storage.store import Store
from pertools.support.checks import whole_number

if TYPE_CHECKING:
    from pandas import DataFrame

    from pertools.sampling import Sampler

TrueErrors = Callable[[Any], Any]
Callback = Callable[[int, dict[str, float]], object]
Folder = str | os.PathLike[str]

STATE_FORMAT = 1


class Recorder:
    """Watches a buffer's draws without changing them, in bounded memory.

    >>> import pertools as pt
    >>> recorder = pt.Recorder()
    >>> buffer = pt.ReplayBuffer(100, recorder=recorder)
    >>> ids = buffer.extend({"reward": [0.0, 1.0]})
    >>> batch = buffer.sample(32)
    >>> recorder.batches()["unique"].tolist()
    [2]

    Args:
        true_errors: Turns on the microscope. Given stored items (as `Batch.data`; ids, for a
            bare `Sampler`), it returns their current TD errors.
        callback: Called as `callback(step, scalars)` after each look at the buffer.
        folder: A new or empty folder, to which every row is streamed. See `record.load`.
        every: Sample calls between looks. By default this grows with the buffer and the run.
        exact: Look at every item of a buffer of more than 2^17, not at an even sample.
        max_batches: Rows of `batches()`, past which every other one is dropped.
        max_looks: Likewise, the looks in `distribution()` and `staleness()`.
        max_histograms: Likewise, the looks in `histograms()` and `bias()`.
        microscope_items: The most items whose true errors one look asks for.
    """

    def __init__(
        self,
        *,
        true_errors: TrueErrors | None = None,
        callback: Callback | None = None,
        folder: Folder | None = None,
        every: int | None = None,
        exact: bool = False,
        max_batches: int = 200_000,
        max_looks: int = 1000,
        max_histograms: int = 32,
        microscope_items: int = 4096,
    ) -> None:
        if not isinstance(exact, bool | np.bool_):
            raise TypeError(f"exact must be True or False, not {exact!r}")
        self._every = None if every is None else whole_number("every", every, 1, 2**40)
        self._exact = bool(exact)
        self._microscope_items = whole_number("microscope_items", microscope_items, 2)
        self._limits = {
            "max_batches": whole_number("max_batches", max_batches, 2),
            "max_looks": whole_number("max_looks", max_looks, 2),
            "max_histograms": whole_number("max_histograms", max_histograms, 2),
        }
        self._history = History(**self._limits, every=self._every or 1)
        self.due = 0  # the sampler calls `observe` once it has made this many sample calls
        self.waiting = False  # a look is due, and waits for the update that follows its draw
        self.wants_batches = False
        self._updates = False  # whether the loop calls `update` between looks
        self._added_at_update: int | None = None
        self._most_between_updates = 0  # adds
        self._next_look = 0
        self._start: int | None = None
        self._observed = 0
        self._batch_size = 1
        self._taken = tables.empty("batches")  # out of the tap, not yet in the history
        self._identity: str | None = None
        self._before: dict[str, Any] = {}  # what the tap had counted when this recorder came
        self._parting: tuple[Look | None, Rows, str] = None, tables.empty("items"), ""
        self._last_subtitle = ""
        self._detached = False
        self._find_sampler: Callable[[], Any] = lambda: None  # weak, so that a buffer can be freed
        self._tap: Any = None
        self._fetch: Callable[[Any], Any] | None = None
        self._true_errors: TrueErrors | None = None
        self._callback: Callback | None = None
        self._stream: Stream | None = None
        self.connect(true_errors=true_errors, callback=callback, folder=folder)

    def connect(
        self,
        *,
        true_errors: TrueErrors | None = None,
        callback: Callback | None = None,
        folder: Folder | None = None,
    ) -> None:
        """Set any of these three later: checkpoints and copies hold neither code nor paths.

        Given the folder that it wrote before, a restored recorder goes on from its checkpoint.
        """
        for name, function in (("true_errors", true_errors), ("callback", callback)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.60}")
        if folder is not None:
            self._stream = Stream(folder, self._identity, self._observed)
            self._identity = self._stream.identity
        self._true_errors = self._true_errors if true_errors is None else true_errors
        self._callback = self._callback if callback is None else callback

    @property
    def _sampler(self) -> Any:
        return self._find_sampler()

    def batches(self) -> "DataFrame":
        """A row per `sample` call: β, the weights' statistics, distinct items and mean age."""
        with self._lock():
            self._take()
            return self._frame(self._history.series["batches"].plus(self._taken))

    def distribution(self) -> "DataFrame":
        """A row per look: entropy, effective sample size, Gini, top 1%, never replayed, age."""
        return self._read("distribution")

    def histograms(self) -> "DataFrame":
        """A row per look, quantity and bin: stored priorities, drawn weights and drawn ages."""
        return self._read("histograms")

    def items(self) -> "DataFrame":
        """A row per followed item: expected and observed draws, first replay and lifetime."""
        with self._lock():
            return self._frame(self._followed())

    def lorenz(self) -> "DataFrame":
        """The share of replays, and of probability, that the least favoured items now hold."""
        return self._read("lorenz")

    def staleness(self) -> "DataFrame":
        """A row per look: stored priorities against true errors. Needs `true_errors`."""
        return self._read("staleness")

    def errors(self) -> "DataFrame":
        """A row per item of a sample: its stored and true error now. Needs `true_errors`."""
        return self._read("errors")

    def bias(self) -> "DataFrame":
        """A row per look and β: the estimate's bias, variance and scale. Needs `true_errors`."""
        return self._read("bias")

    def tables(self) -> "dict[str, DataFrame]":
        """Every table by name, from one look at the present state."""
        left_out = () if self._has_microscope() else MICROSCOPE_TABLES
        with self._lock():
            present = self._look(exact=True)
            found = {"batches": self.batches(), "items": self.items()}
            for table in LAYOUTS:
                if table not in (*found, *left_out):
                    found[table] = self._frame(self._history.table(table, present))
        return found

    def report(self, path: Folder = "report.html", *, title: str = "Replay report") -> Path:
        """Write one self-contained HTML page with every figure of this run."""
        from pertools.plots import run_report

        return run_report(self.tables(), path, title=title, subtitle=self._subtitle())

    def flush(self) -> None:
        """Bring `folder` up to the present. Without this it ends at the last look."""
        if self._stream is None:
            raise ValueError("there is nowhere to flush to: use Recorder(folder=...)")
        with self._lock():
            if self._sampler is not None or self._detached:
                self._take()
                self._write(self._taken, self._look(exact=True), final=False)

    def attach(self, sampler: "Sampler", fetch: Callable[[Any], Any] | None) -> None:
        """Called once by the buffer or sampler that was given this recorder."""
        if self._detached or self._sampler not in (None, sampler):
            raise ValueError("this Recorder already watches a buffer: give each its own")
        self._find_sampler, self._fetch, self._tap = weakref.ref(sampler), fetch, sampler.watch()
        self._itself = weakref.ref(self)
        if self._start is None:
            self._start = self._observed = sampler.steps
            self._tap.every = 1
            self._tap.take_batches()
            self._before = self._counts_of_tap()
            self._plan(sampler.steps + 1 if self._every is None else None)

    def detach(self, sampler: "Sampler") -> None:
        """Called when the buffer is dropped or closed: keep a last look, and let go of it."""
        # The collector has cleared `_itself` if this recorder is garbage too: no one will read it.
        if self._tap is None or self._itself() is None or sys.is_finalizing():
            return
        self._detached = True
        self._find_sampler = lambda: sampler  # The collector clears weak references first.
        try:
            with self._lock():
                self._parting = self._final_look(), self._followed(), self._scheme()
                self._last_subtitle = self._subtitle()
        finally:
            self._find_sampler, self._fetch, self._tap = lambda: None, None, None

    def _final_look(self) -> Look | None:
        try:
            return self._look(exact=True)
        except Exception as error:  # There is no caller to raise it to.
            message = f"the microscope leaves out the dropped buffer's last look: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return self._look(exact=True, examine=False)

    def observe(self) -> None:
        """Called by the sampler after the draw that reaches `due`, and before one if `waiting`."""
        step, size = self._sampler.steps, len(self._sampler)
        wanted = step >= self._next_look
        if wanted and self._updates and not self.waiting:
            self.waiting = True
            return
        if self.waiting:  # No update came.
            self.waiting = self._updates = False
        # A look after the very first call shows where the run began, if it is a cheap one.
        costly_start = self._every is None and step - 1 == self._start and size > looks.EXACT_ITEMS
        self._plan(None if wanted else self._next_look)
        self._release_owners()
        self._take()
        look = self._look(exact=self._exact) if wanted and not costly_start else None
        batches, self._taken, self._observed = self._taken, tables.empty("batches"), step
        self._history.add_batches(batches)
        try:
            self._write(batches, look, final=True)
        finally:
            if look:
                self._history.keep(look)
        if look and self._callback is not None:
            try:
                self._callback(step, looks.scalars_of(look, batches))
            except weak_methods.OwnerDropped as error:
                self._note_dropped_owner(error)

    def observe_update(self, added: int) -> None:
        """Called by the sampler after each update, with the number of items added so far."""
        before, self._added_at_update = self._added_at_update, added
        if before is None:
            self._release_owners()
        elif added - before > self._most_between_updates:
            self._most_between_updates = added - before
        try:
            if self.waiting:
                self.observe()
        finally:
            self._updates = True

    def _release_owners(self) -> None:
        functions = weak_methods.weakened([self._true_errors, self._callback], self._sampler)
        self._true_errors, self._callback = functions

    def _note_dropped_owner(self, error: ReferenceError) -> None:
        if not self._detached:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def _next_rounds_items(self) -> int:
        """How many of the newest items belong to a round of the loop that has had no update yet.

        Looks are taken after an update, so a last row that counted these would not compare.
        """
        if not self._updates or self._added_at_update is None:
            return 0
        since = self._sampler.added - self._added_at_update
        return since if since <= self._most_between_updates else 0

    def _plan(self, next_look: int | None) -> None:
        step = self._sampler.steps
        gap = self._every or looks.spacing(step - (self._start or 0), len(self._sampler))
        self._next_look = next_look or (step // gap + 1) * gap
        self.due = min(self._next_look, (step // self._tap.ROWS + 1) * self._tap.ROWS)

    def _take(self) -> None:
        if self._tap is not None and len(rows := self._tap.take_batches()):
            self._batch_size = int(rows["batch_size"][-1])
            # A copy's tap may hold rows that its recorder had already taken.
            known = self._observed + len(self._taken) - rows["step"][0]
            rows = tables.make("batches", rows[max(known, 0) :])
            self._taken = tables.join("batches", [self._taken, rows]) if len(self._taken) else rows

    def _counts_of_tap(self) -> dict[str, Any]:
        return {
            "weight": self._tap.weight_counts.astype(np.float64),
            "age": self._tap.age_counts.astype(np.float64),
        }

    def _look(self, *, exact: bool, examine: bool = True) -> Look | None:
        if self._sampler is None:
            return self._parting[0]
        self._take()
        items = looks.drawable_items(self._sampler, exact=exact)
        if not len(items["id"]):
            return None
        drawn = {name: now - self._before[name] for name, now in self._counts_of_tap().items()}
        compared = looks.without_newest(self._sampler, items, self._next_rounds_items())
        look = looks.describe(self._sampler, items, compared, drawn, self._history, self._taken)
        if exact or self._stream:
            look.rows["lorenz"] = distribution.lorenz(items)
        if examine and self._true_errors is not None:
            items = microscope.even_sample(compared, self._microscope_items)
            try:
                errors = microscope.measure_errors(self._true_errors, self._data, items["id"])
            except weak_methods.OwnerDropped as error:
                self._note_dropped_owner(error)
                look.rows["errors"] = self._history.latest_errors
                return look
            if errors is not None:
                rows = microscope.examine(self._sampler, items, errors, self._batch_size)
                look.rows.update(rows)
        return look

    def _data(self, ids: Any) -> Any:
        """The items with these ids, shaped like a batch's data; a bare sampler has only ids."""
        if self._fetch is None:
            return ids
        # A buffer lends its store, which goes by slots and so does not keep the sampler alive.
        by_slot = isinstance(getattr(self._fetch, "__self__", None), Store)
        return self._fetch(self._sampler.slots(ids) if by_slot else ids)

    def _followed(self) -> Rows:
        if self._tap is None:
            return self._parting[1]
        rows = tables.make("items", self._tap.items())
        rows["first_replay"][rows["first_replay"] < 0] = np.nan
        return rows

    def _write(self, batches: Rows, look: Look | None, *, final: bool) -> None:
        if self._stream is not None:
            news = self._history.news(look) if look else {}
            news |= {"batches": batches, "items": self._followed()}
            self._stream.write(news, self._scheme(), final=final)

    def _has_microscope(self) -> bool:
        return self._true_errors is not None or len(self._history.series["staleness"].rows()) > 0

    def _read(self, table: str) -> "DataFrame":
        examine = table in MICROSCOPE_TABLES
        if examine and not self._has_microscope():
            raise ValueError(f"{table}() needs the microscope: use Recorder(true_errors=...)")
        with self._lock():
            return self._frame(self._history.table(table, self._look(exact=True, examine=examine)))

    def _frame(self, rows: Rows) -> "DataFrame":
        return tables.to_frame(rows, self._scheme())

    def _scheme(self) -> str:
        return self._parting[2] if self._sampler is None else type(self._sampler.scheme).__name__

    def _subtitle(self) -> str:
        if (sampler := self._sampler) is None:
            return self._last_subtitle
        return f"{sampler.scheme!r}, capacity {sampler.capacity:,}"

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Lets one thread read tables while another samples, or drops the buffer."""
        sampler = self._sampler
        with nullcontext() if sampler is None else sampler.lock:
            yield

    def state(self) -> dict[str, Any]:
        """The recorder's part of a checkpoint, as JSON values and arrays."""
        return {
            "format": STATE_FORMAT,
            "settings": {
                "every": self._every,
                "exact": self._exact,
                "microscope_items": self._microscope_items,
                **self._limits,
            },
            "progress": {name.lstrip("_"): getattr(self, name) for name in _PROGRESS},
            "before": dict(self._before),
            "taken": tables.to_columns(self._taken),
            "history": self._history.state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The inverse of `state`. The restored buffer attaches it."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"the recorder was saved in format {state.get('format')!r}, and this version "
                f"reads format {STATE_FORMAT}: upgrade pertools"
            )
        recorder = cls(**state["settings"])
        for name in _PROGRESS:
            if name.lstrip("_") in state["progress"]:  # Version 0.1 saved fewer.
                setattr(recorder, name, state["progress"][name.lstrip("_")])
        recorder._before = {name: np.array(counts) for name, counts in state["before"].items()}
        recorder._taken = tables.make("batches", state["taken"])
        recorder._history.restore(state["history"])
        return recorder

    def __getstate__(self) -> dict[str, Any]:
        """A copied buffer attaches its copy again. One copied alone keeps its last look."""
        with self._lock():
            self._take()
            parting = self._look(exact=True, examine=False), self._followed(), self._scheme()
            kept = {name: value for name, value in vars(self).items() if name not in _LINKS}
            return kept | {"_parting": parting}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(vars(Recorder()), **saved)  # Version 0.1 had fewer attributes.
        vars(self).pop("_sampler", None)


_LINKS = (
    "_find_sampler",
    "_itself",
    "_detached",
    "_tap",
    "_fetch",
    "_true_errors",
    "_callback",
    "_stream",
)
_PROGRESS = ("due", "_next_look", "_start", "_observed", "_batch_size", "_identity")
_PROGRESS += ("waiting", "_updates", "_added_at_update", "_most_between_updates")
