"""The recorder: when it takes snapshots of a buffer, and where it sends them."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pertools.record import groups, microscope, snapshots, tables
from pertools.record.global_steps import GlobalSteps
from pertools.record.groups import By, Grouping
from pertools.record.history import History, Look
from pertools.record.reading import RecordedTables
from pertools.record.stream import Stream
from pertools.record.tables import LAYOUTS, MICROSCOPE_TABLES, Rows
from pertools.record.tensorboard_log import TensorBoardLog
from pertools.record.wandb_log import WandbLog
from pertools.sampling import Sampler
from pertools.support.checks import true_or_false, whole_number
from pertools.support.notebook import html_table

if TYPE_CHECKING:
    from pandas import DataFrame

TrueErrors = Callable[[Any], Any]
Callback = Callable[[int, dict[str, float]], object]
Folder = str | os.PathLike[str]

STATE_FORMAT = 1
_WITHOUT_MICROSCOPE = LAYOUTS.keys() - MICROSCOPE_TABLES
# The attributes that a copy goes without, and those that a checkpoint holds as they are.
_LINKS = (
    "_sampler", "_itself", "_detached", "_tap", "_reader", "_true_errors", "_callback",
    "_stream", "_logs", "_step",
)  # fmt: skip
_PROGRESS = (
    "due", "waiting", "_next_look", "_start", "_observed", "_batch_size", "_identity", "_updates",
    "_added_at_update", "_most_between_updates",
)  # fmt: skip
_SHOWN = {
    "distribution": {
        "step": "last snapshot, at sample call",
        "size": "items",
        "declined": "items declined",
        "ess_fraction": "effective sample size / N",
        "top1_mass": "probability of the top 1%",
        "never_replayed": "share never replayed",
        "priority_median": "median priority",
    },
    "staleness": {"rank_correlation": "rank correlation with the true errors"},
}


class Snapshot(NamedTuple):
    """All that the tables need once the buffer is gone. Pickles name this class."""

    look: Look | None = None
    items: Rows = tables.empty("items")
    scheme: str = ""
    description: str = ""


class Recorder(RecordedTables):
    """Watches a buffer's draws without changing them, in bounded memory.

    It takes a snapshot of the whole buffer now and then, and each table over time ends with one of
    the present. If the loop has by then added its next round's items, that last row leaves them
    out, unless they change the others' probabilities, as under `RankBased`.

    It does not keep its buffer alive, and the tables still read after the buffer has been dropped.
    It does hold your functions, so a method of the buffer's owner makes a reference cycle.

    Args:
        true_errors: Turns on the microscope. Given stored items (as `Batch.data`; ids, for a
            bare `Sampler`), up to 1,024 at a time, it returns their current TD errors. A snapshot
            with a NaN or infinite one is left out, with a warning.
        by: What `groups()` groups the items by: names of scalar fields, such as
            `["task", "terminated"]` or `"info.level"`, or a dict that gives names to functions
            which take a batch's data and return a label a row. Each may have 256 labels: one
            more raises, and ends that grouping alone. NaN becomes None.
        step: A function that gives the step to log at, such as your count of environment steps.
            It is read at each `sample` call, and the tables gain it as `global_step`. A snapshot
            has that of the draw before it.
        wandb: A Weights & Biases run, which gets what `tensorboard` does. The run's own `step` is
            left alone: the latest snapshot goes out with the next row that you log.
        tensorboard: A folder, or your `SummaryWriter`, that gets each snapshot's scalars and
            histograms, the latter also as `log10_…`. A folder needs the `tensorboard` extra.
        callback: Called as `callback(step, scalars)` after each snapshot of the buffer.
        folder: A new or empty folder, to which every row is streamed. See `record.load`. A forked
            child writes nothing to its parent's.
        every: Sample calls between snapshots. By default the largest of 8, a 32nd of the calls so
            far and a 256th of the items, rounded down to a power of two.
        exact: If False, a snapshot during the run estimates a buffer of more than 2^17 items from
            an even sample of 2^14, which is quicker. `priority_max` is then the sample's, and
            `ess` runs high where few items hold much of the probability. Default True.
        max_batches: Rows of `batches()`, past which every other one is dropped. Default 200,000.
        max_looks: Likewise, the snapshots in `distribution()`, `staleness()` and `groups()`.
            Default 1,000.
        max_histograms: Likewise, the snapshots in `histograms()` and `bias()`. Default 32.
        microscope_items: The most items whose true errors one snapshot asks for. Default 4,096.
            Under a `Fade` that leaves most items behind, half come from the latest 16 half-lives.

    >>> import pertools as pt
    >>> recorder = pt.Recorder()
    >>> buffer = pt.ReplayBuffer(100, recorder=recorder)
    >>> ids = buffer.extend({"reward": [0.0, 1.0]})
    >>> batch = buffer.sample(32)
    >>> recorder.batches()["unique"].tolist()
    [2]
    """

    def __init__(
        self,
        *,
        true_errors: TrueErrors | None = None,
        by: By | None = None,
        step: Callable[[], int] | None = None,
        wandb: Any = None,
        tensorboard: Any = None,
        callback: Callback | None = None,
        folder: Folder | None = None,
        every: int | None = None,
        exact: bool = True,
        max_batches: int = 200_000,
        max_looks: int = 1000,
        max_histograms: int = 32,
        microscope_items: int = 4096,
    ) -> None:
        self._every = None if every is None else whole_number("every", every, 1, 2**40)
        self._exact = true_or_false("exact", exact)
        self._microscope_items = whole_number("microscope_items", microscope_items, 2)
        self._limits = {
            "max_batches": whole_number("max_batches", max_batches, 2),
            "max_looks": whole_number("max_looks", max_looks, 2),
            "max_histograms": whole_number("max_histograms", max_histograms, 2),
        }
        self._history = History(**self._limits, every=self._every or 1)
        self.due = 0  # the sampler calls `observe` once it has made this many sample calls
        self.waiting = False  # a snapshot is due, and waits for the update that follows its draw
        self._updates = False  # whether the loop calls `update` between snapshots
        self._added_at_update: int | None = None
        self._most_between_updates = 0  # adds
        self._next_look = 0
        self._observed = 0
        self._batch_size = 1
        self._start: int | None = None
        self._taken = tables.empty("batches")  # out of the tap, not yet in the history
        self._identity: str | None = None
        self._before: dict[str, Any] = {}  # what the tap had counted when this recorder came
        self._last_snapshot = Snapshot()
        self._detached = False
        self._sampler: Callable[[], Any] = lambda: None  # weak, so that a buffer can be freed
        self._tap: Any = None
        self._reader: Any = None
        self._groupings: list[Grouping] = []
        self._logs: dict[str, TensorBoardLog | WandbLog] = {}
        self._step: Callable[[], int] | None = None
        self._global_steps: GlobalSteps | None = None
        self._true_errors: TrueErrors | None = None
        self._callback: Callback | None = None
        self._stream: Stream | None = None
        outputs = {"tensorboard": tensorboard, "callback": callback, "folder": folder}
        self.connect(true_errors=true_errors, by=by, step=step, wandb=wandb, **outputs)

    def connect(
        self,
        *,
        true_errors: TrueErrors | None = None,
        by: By | None = None,
        step: Callable[[], int] | None = None,
        wandb: Any = None,
        tensorboard: Any = None,
        callback: Callback | None = None,
        folder: Folder | None = None,
    ) -> None:
        """Set any of these later: checkpoints and copies hold neither code nor paths.

        `true_errors`, `by`, `step`, `wandb`, `tensorboard`, `callback` and `folder` are as for
        `Recorder`. A copy keeps the fields that it groups by, but no function: until they
        are given again, `global_step` is NaN, and `sample` raises for a function of `by`. Given
        the folder that it wrote before, a restored recorder drops the rows that came after its
        checkpoint, and goes on from there.
        """
        functions = {"true_errors": true_errors, "callback": callback, "step": step}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.60}")
        sources = {} if by is None else groups.checked_by(by)
        step = self._step if step is None else step
        is_logged = any(output is not None for output in (wandb, tensorboard, callback))
        if is_logged and step is None and self._global_steps is not None:
            raise ValueError("this run has logged at your own steps: give step=... again too")
        logs = dict(self._logs)
        if tensorboard is not None:
            logs["tensorboard"] = TensorBoardLog(tensorboard)
        if wandb is not None:
            logs["wandb"] = WandbLog(wandb)
        if folder is not None:
            self._stream = Stream(folder, self._identity, self._observed)
            self._identity = self._stream.identity
        self._true_errors = self._true_errors if true_errors is None else true_errors
        self._callback = self._callback if callback is None else callback
        for grouping in self._groupings:
            grouping.source = sources.pop(grouping.name, grouping.source)
        self._groupings += [Grouping(name, source) for name, source in sources.items()]
        self._logs = logs
        self._step = step
        if step is not None and self._global_steps is None:
            self._global_steps = GlobalSteps()
        self.wants_batches = bool(self._groupings) or step is not None

    # Reading

    def report(self, path: Folder = "report.html", *, title: str = "Replay report") -> Path:
        """Write one self-contained HTML page with every figure of this run.

        Args:
            path: The file to write. Default `report.html`.
            title: The page's heading.
        """
        from pertools.plots import run_report

        with self._locked():
            subtitle = self._snapshot(None).description
        return run_report(self.tables(), path, title=title, subtitle=subtitle)

    def flush(self) -> None:
        """Bring `folder`, `tensorboard` and `wandb` up to the present, from the last snapshot."""
        if self._stream is None and not self._logs:
            raise ValueError("there is nowhere to flush to: use Recorder(folder=...)")
        with self._locked() as sampler:
            if sampler is not None or self._detached:
                look = self._take_snapshot()
                self._publish(self._taken, look, final=False)

    def _repr_html_(self) -> str:
        """From the last snapshot, since a new one would read the whole buffer."""
        with self._locked() as sampler:
            rows: list[tuple[str, object]] = []
            if sampler is not None:
                rows.append(("sample calls", sampler.steps))
            if self._global_steps is not None:
                rows.append(("global step", self._global_steps.latest()))
            for table, labels in _SHOWN.items():
                for last in self._history.table(table, self._last_snapshot.look)[-1:]:
                    rows += [(label, last[column]) for column, label in labels.items()]
            description = self._snapshot(None).description
        if not description:
            return html_table("Recorder: no buffer yet", [])
        return html_table("Recorder", [("buffer", description), *rows])

    def _stamped(self, found: dict[str, Any]) -> dict[str, Any]:
        """These tables, with `global_step` if the recorder has been given a `step`."""
        if self._global_steps is None:
            return found
        return {name: self._global_steps.added_to(name, rows) for name, rows in found.items()}

    def _read(self, *names: str) -> "list[DataFrame]":
        if names[0] in MICROSCOPE_TABLES and not self._has_microscope():
            raise ValueError(f"{names[0]}() needs the microscope: use Recorder(true_errors=...)")
        with self._locked():
            self._take()
            of_snapshot = set(names) - {"batches", "items"}
            now = self._snapshot(self._take_snapshot(of_snapshot) if of_snapshot else None)
            found: dict[str, Any] = {
                name: self._history.table(name, now.look) for name in of_snapshot
            }
            if "groups" in names:
                found["groups"] = groups.columns_of(self._groupings, found["groups"])
            if "batches" in names:
                found["batches"] = self._history.series["batches"].plus(self._taken)
            found = self._stamped(found)
        return [tables.to_frame(found.get(name, now.items), now.scheme) for name in names]

    def _has_microscope(self) -> bool:
        return self._true_errors is not None or len(self._history.series["staleness"].rows()) > 0

    @contextmanager
    def _locked(self) -> Iterator[Any]:
        """Lets one thread read tables while another samples, or drops the buffer."""
        sampler = self._sampler()
        with nullcontext() if sampler is None else sampler.lock:
            yield sampler

    # What the sampler calls

    def attach(self, sampler: Sampler, fetch: Callable[..., Any] | None) -> None:
        """Called once by the `sampler` that was given this recorder. `fetch` reads its items."""
        if self._detached or self._sampler() not in (None, sampler):
            raise ValueError("this Recorder already watches a buffer: give each its own")
        if fetch is None and any(isinstance(g.source, str) for g in self._groupings):
            raise ValueError(groups.NO_FIELDS)
        self._sampler = weakref.ref(sampler)
        self._itself = weakref.ref(self)
        self._reader = groups.ItemReader(fetch, sampler.slot_mask)
        self._tap = sampler.watch()
        if self._start is None:
            self._start = self._observed = sampler.steps
            self._tap.every = 1
            self._tap.take_batches()
            self._before = self._counts_of_tap()
            self._plan(sampler, sampler.steps + 1 if self._every is None else None)

    def detach(self, sampler: Sampler) -> None:
        """Called when the `sampler` is dropped or its buffer closed: keep a last snapshot of it."""
        # The collector has cleared `_itself` if this recorder is garbage too: no one will read it.
        if self._tap is None or self._itself() is None or sys.is_finalizing():
            return
        self._detached = True
        self._sampler = lambda: sampler  # Its weak reference may be cleared.
        try:
            with sampler.lock:
                self._last_snapshot = self._snapshot(self._take_snapshot())
        except Exception as error:  # There is no caller to raise it to.
            self._last_snapshot = self._snapshot(self._take_snapshot(["distribution"]))
            message = (
                f"the last snapshot of a dropped buffer has no microscope or groups: {error!r}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        finally:
            self._sampler = lambda: None
            self._reader = None
            self._tap = None

    def observe(self) -> None:
        """Called by the sampler after the draw that reaches `due`, and before one if `waiting`."""
        sampler = self._sampler()
        step = sampler.steps
        size = len(sampler)
        wanted = step >= self._next_look
        if wanted and self._updates and not self.waiting:
            self.waiting = True
            return
        if self.waiting:  # If an update ended the wait, `observe_update` says so afterwards.
            self.waiting = self._updates = False
        # A snapshot after the very first call shows where the run began, if it is a cheap one.
        costly_start = (
            self._every is None and step - 1 == self._start and size > snapshots.EXACT_ITEMS
        )
        self._plan(sampler, None if wanted else self._next_look)
        self._take()
        look = self._take_snapshot(last=False) if wanted and not costly_start else None
        batches = self._taken
        self._taken = tables.empty("batches")
        self._observed = step
        self._history.add_batches(batches)
        try:
            scalars = self._publish(batches, look, final=True)
        finally:
            if look:
                self._history.keep(look)
        if self._global_steps is not None:
            self._global_steps.prune(self._history.series)
        if look and self._callback is not None:
            self._callback(self._logged_step(step), scalars)

    def _logged_step(self, calls: int) -> int:
        return calls if self._global_steps is None else self._global_steps.latest()

    def observe_batch(self, ids: Any, weights: Any) -> None:
        """Called by the sampler with each draw's `ids` and `weights`, if `wants_batches`."""
        failure = None
        for grouping in self._groupings:
            try:
                grouping.add(self._reader, ids, weights)
            except groups.UncountedError as error:  # The others still count this batch.
                failure = error
        if self._step is not None and self._global_steps is not None:
            reading = self._step()
            if type(reading) is not int or not 0 <= reading < 2**62:
                reading = whole_number("what step() returns", reading, 0, 2**62)
            self._global_steps.readings.append(reading)
            self._global_steps.calls.append(self._sampler().steps)
        if failure:
            raise failure

    def observe_update(self, added: int) -> None:
        """Called by the sampler after each update, with the number of items `added` so far."""
        before = self._added_at_update
        self._added_at_update = added
        if before is not None and added - before > self._most_between_updates:
            self._most_between_updates = added - before
        if self.waiting:
            self.observe()
        self._updates = True

    def _plan(self, sampler: Sampler, next_look: int | None) -> None:
        step = sampler.steps
        gap = self._every or snapshots.spacing(step - (self._start or 0), len(sampler))
        self._next_look = next_look or (step // gap + 1) * gap
        self.due = min(self._next_look, (step // self._tap.ROWS + 1) * self._tap.ROWS)

    # Taking snapshots

    def _take(self) -> None:
        """Move the rows of the latest batches out of the tap."""
        if self._tap is not None and len(rows := self._tap.take_batches()):
            self._batch_size = int(rows["batch_size"][-1])
            # A copy's tap may hold rows that its recorder had already taken.
            known = self._observed + len(self._taken) - rows["step"][0]
            rows = tables.make("batches", **tables.to_columns(rows[max(known, 0) :]))
            self._taken = tables.join("batches", [self._taken, rows]) if len(self._taken) else rows

    def _counts_of_tap(self) -> dict[str, Any]:
        return {"weight": 1.0 * self._tap.weight_counts, "age": 1.0 * self._tap.age_counts}

    def _take_snapshot(
        self, wanted: Collection[str] = LAYOUTS, *, last: bool = True
    ) -> Look | None:
        """A snapshot of the buffer now. The `last` one ends a table that the user reads.

        The groups' and the microscope's rows run the user's code, and are made only if `wanted`.
        """
        if (sampler := self._sampler()) is None:
            return self._last_snapshot.look
        self._take()
        items = snapshots.stored_items(sampler, exact=last or self._exact)
        rows = {}
        if "groups" in wanted and self._groupings:
            arguments = sampler.steps, self._reader, items["id"]
            parts = (g.totals(index, *arguments) for index, g in enumerate(self._groupings))
            rows["groups"] = tables.join("groups", parts)
        items = snapshots.drawable_items(items)
        if not len(items["id"]):
            history = self._history
            return Look(sampler.steps, rows, history.totals, history.age_shares) if rows else None
        drawn = {name: now - self._before[name] for name, now in self._counts_of_tap().items()}
        look = snapshots.describe(sampler, items, drawn, self._history, self._taken)
        look.rows.update(rows)
        if last or self._stream:
            look.rows["lorenz"] = snapshots.lorenz(items)
        share_seen = len(items["id"]) / sampler.drawable
        # Snapshots follow an update, so a last row with the next round's items would not compare.
        since_update = sampler.added - (self._added_at_update or 0)
        if self._updates and since_update <= self._most_between_updates:
            items = snapshots.without_newest(sampler, items, since_update)
        look.rows["distribution"] = snapshots.distribution(sampler, items, share_seen)
        true_errors = self._true_errors
        if true_errors is not None and any(name in wanted for name in MICROSCOPE_TABLES):
            items = microscope.choose(sampler.active_scheme, items, self._microscope_items)
            errors = microscope.measure_errors(
                lambda ids: true_errors(self._reader.data(ids)), items["id"]
            )
            if errors is not None:
                look.rows.update(microscope.examine(sampler, items, errors, self._batch_size))
        return look

    def _snapshot(self, look: Look | None) -> Snapshot:
        if (sampler := self._sampler()) is None:
            return self._last_snapshot
        items = tables.make("items", **self._tap.items())
        items["first_replay"][items["first_replay"] < 0] = np.nan
        description = f"{sampler.scheme!r}, capacity {sampler.capacity:,}"
        return Snapshot(look, items, type(sampler.scheme).__name__, description)

    def _publish(self, batches: Rows, look: Look | None, *, final: bool) -> dict[str, float]:
        """Send what is new to the folder and the trackers, and return it as scalars."""
        if self._stream is None and not self._logs and self._callback is None:
            return {}
        news: dict[str, Any] = {"batches": batches}
        if look:
            news |= self._history.news(look)
        if look and "groups" in news:
            both = groups.columns_of(self._groupings, news["groups"])
            news["groups"] = {name: both[name][both["step"] == look.step] for name in both}
        if self._stream is not None:
            now = self._snapshot(look)
            self._stream.write(self._stamped(news) | {"items": now.items}, now.scheme, final=final)
        scalars = snapshots.scalars_of(news)
        if look and "histograms" in news:
            for log in self._logs.values():
                log.write(self._logged_step(look.step), scalars, news["histograms"])
        return scalars

    # Checkpoints and copies

    def state(self) -> dict[str, Any]:
        """The recorder's part of a checkpoint, as JSON values and arrays."""
        settings = {"every": self._every, "exact": self._exact, **self._limits}
        return {
            "format": STATE_FORMAT,
            "settings": settings | {"microscope_items": self._microscope_items},
            "progress": {name.lstrip("_"): getattr(self, name) for name in _PROGRESS},
            "before": dict(self._before),
            "taken": tables.to_columns(self._taken),
            "history": self._history.state(),
            "global_steps": self._global_steps and self._global_steps.state(),
            "groups": [grouping.state() for grouping in self._groupings],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The recorder that gave this `state`. The restored buffer attaches it."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"the recorder was saved in format {state.get('format')!r}, and this version "
                f"reads format {STATE_FORMAT}: upgrade pertools"
            )
        recorder = cls(**state["settings"])
        for name in _PROGRESS:  # Version 0.1 saved fewer.
            if name.lstrip("_") in state["progress"]:
                setattr(recorder, name, state["progress"][name.lstrip("_")])
        recorder._before = {name: np.array(counts) for name, counts in state["before"].items()}
        recorder._taken = tables.make("batches", **state["taken"])
        recorder._history.restore(state["history"])
        recorder._groupings = list(map(Grouping.from_state, state.get("groups", ())))
        recorder.wants_batches = bool(recorder._groupings)
        if saved := state.get("global_steps"):
            recorder._global_steps = GlobalSteps(**saved)
        return recorder

    def __getstate__(self) -> dict[str, Any]:
        """A copied buffer attaches its copy again. One copied alone keeps its last snapshot."""
        with self._locked():
            snapshot = self._snapshot(self._take_snapshot(_WITHOUT_MICROSCOPE))
            kept = {name: value for name, value in vars(self).items() if name not in _LINKS}
            return kept | {"_last_snapshot": snapshot}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Recorder.__init__(self)  # Version 0.1 had fewer attributes, and None for each link.
        vars(self).update({name: value for name, value in saved.items() if name not in _LINKS})
        if "_parting" in saved:
            self._last_snapshot = Snapshot(*vars(self).pop("_parting"))
        every = self._every or 1
        most = self._limits["max_looks"]
        self._history.series.setdefault("groups", tables.Thinned("groups", most, every))
