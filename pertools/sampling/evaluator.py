"""Calls a scheme's own `priority`, `mass` and `plan`, and checks what they return."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pertools.kernels import masses as mass_kernels
from pertools.kernels import updates
from pertools.kernels.slots import next_priority
from pertools.kernels.state import DRAWABLE, HAS_ERROR, STORED
from pertools.kernels.trees import MAX_CAPACITY, MAX_MASS
from pertools.kernels.updates import FLOAT64_MAX
from pertools.sampling.arguments import as_errors, as_ids, is_plain_vector
from pertools.sampling.history import SamplerHistory
from pertools.sampling.signals import Signals
from pertools.sampling.state import Ids, SamplerState
from pertools.schemes import Fade, Schedule
from pertools.schemes.base import (
    COLUMNS,
    TURNOVER_KEYWORDS,
    BatchPlan,
    Floats,
    Scheme,
    declared_signals,
    extremes,
    replaces,
    with_alpha,
)
from pertools.schemes.spec import keywords
from pertools.support.arrays import check_range, reals
from pertools.support.checks import real_number, suggestion, whole_number

Columns = dict[str, Floats]
Given = tuple[Floats | None, Floats | None, Floats | None]  # priorities, masses and signals
NOTHING_GIVEN: Given = None, None, None

_FLOAT64 = np.dtype(np.float64)
_OF_ITEM_ALONE = ("error", "priority", "replays")
_SPOT_CHECK_EVERY = 256
SLOW_SCAN = 20_000  # items, from which a mass over all of them costs far more than a usual draw
# Keywords that have no say in how an error becomes a priority.
_OTHER_KEYWORDS = ("alpha", "beta", "draw", "initial", "normalize", "evict", *TURNOVER_KEYWORDS)


class Update(NamedTuple):
    """An update as the kernels take it. The last three come from a scheme's own methods."""

    ids: Ids
    errors: Floats | None
    priorities: Floats | None = None
    masses: Floats | None = None
    signals: Floats | None = None


class Evaluator:
    """Does for one state what the kernels cannot: the scheme's own methods, on the right rows.

    A mass with `depends_on` is evaluated for the rows that the kernels have marked dirty. One
    without is evaluated for all rows, before each draw.
    """

    def __init__(self, state: SamplerState) -> None:
        self._state, self._scheme = state, state.active
        self._name = type(state.scheme).__name__
        self.alpha_moves = isinstance(state.scheme.alpha, Schedule)
        self.has_plan = bool(state.settings.has_plan)
        self.adds_are_compiled = not (state.own_priority or state.own_mass)
        spreads = state.native.spread.length > 0
        self.updates_are_compiled = self.adds_are_compiled and not (spreads or state.signals)
        changes = state.own_mass or self.has_plan or self.alpha_moves
        self.draws_are_compiled = state.compiled_beta and not changes
        self._by_row = state.own_mass and state.scheme.depends_on is not None
        self._names = (*_OF_ITEM_ALONE, *state.signals)
        self._before_ranking = (*self._names, "age")
        declared = state.scheme.depends_on
        self._for_mass = (*COLUMNS, *state.signals) if declared is None else declared
        if self._by_row:
            self._try_declaration()
        self.refresh_masses()

    def why_python(self) -> str | None:
        """Why compiled code cannot call this sampler, if it cannot."""
        if not self.adds_are_compiled or self.has_plan or self._state.native.spread.length:
            return f"{self._name} has methods of its own, which are Python"
        if self.alpha_moves:
            return "its alpha is a schedule, and each change rebuilds the tree"
        return None if self._state.compiled_beta else "its beta is a schedule other than Linear"

    def for_new_items(self, count: int, errors: Floats | None, signals: Signals) -> Given:
        state = self._state
        if signals is not None:
            state.signal_names.check(signals)
        if not count or (self.adds_are_compiled and not (signals and state.signals)):
            return NOTHING_GIVEN
        if errors is not None:
            return self._for_errors(None, errors, signals)
        if not (state.own_mass or signals):
            return NOTHING_GIVEN
        first = np.full(count if signals else 1, next_priority.run(state.native))
        _, masses, table = self.without_errors(None, first, signals)
        # Later priorities may differ from the first, so their masses wait for the next draw.
        # So may the first, once spent items have left.
        return None, masses if count == 1 and not state.native.spent.count else None, table

    def for_update(self, ids: Any, errors: Any, reduce: str | None, signals: Signals) -> Update:
        state = self._state
        if signals is not None:
            state.signal_names.check(signals)
            if errors is None:
                ids = state.issued_ids(ids)
                if not (len(ids) and state.signals):
                    return Update(ids, None)
                return Update(ids, None, *self.without_errors(ids, None, signals))
        ids = as_ids(ids, state.native.largest_id)
        errors = as_errors(errors, len(ids), "id", reduce)
        if self.updates_are_compiled or not len(ids):
            return Update(ids, errors)
        return tuple.__new__(Update, (ids, errors, *self._for_errors(ids, errors, signals)))

    def check_update(self, update: Update) -> None:
        self._state.issued_ids(update.ids)
        self.check(*update[1:])

    def refuse(self, update: Update) -> NoReturn:
        """Name what a kernel has refused."""
        self.check_update(update)
        raise ValueError("ids or errors changed while they were being read")

    def check_masses(self) -> None:
        """Before a draw: uniform draws stand in for priorities that are all 0, not for a mass."""
        state = self._state
        if state.own_mass and state.lacks_mass():
            raise ValueError(
                f"{self._name}.mass is 0 for all {state.native.drawable:,} items, so none can be "
                "drawn: add items first, or keep the mass above 0"
            )
        if state.own_mass and not self._by_row and state.native.drawable >= SLOW_SCAN:
            warnings.warn(
                f"{self._name}.mass is evaluated over all items for every batch, which is O(N). To "
                "make it fast, declare the columns that it reads, as in depends_on = ('priority', "
                "'replays'); in place of items.age use fade=Fade(half_life), and in place of "
                "items.rank, RankBased with its own mass",
                RuntimeWarning,
                stacklevel=5,
            )

    def _for_errors(self, ids: Ids | None, errors: Floats, signals: Any) -> Given:
        """What new errors and signals give to stored items or, for None, to new ones."""
        count, scheme = len(errors), self._scheme
        columns, table = self._read(ids, count, errors, signals)
        try:
            priorities = columns["priority"]
            if self._state.own_priority:
                items = ItemColumns(scheme, self._before_ranking, columns, self._derived, ids)
                priorities = _result(scheme, "priority", scheme.priority(items), count)
                if self._by_row:
                    columns["priority"] = _read_only(priorities)
            return priorities, self._row_masses(columns) if self._by_row else None, table
        except Exception:
            self.check(errors=errors, signals=table)  # Bad input is not the scheme's fault.
            raise

    def without_errors(self, ids: Ids | None, priorities: Floats | None, signals: Any) -> Given:
        """The same, checked, for items that get these priorities or keep their own."""
        count = len(ids if priorities is None else priorities)  # type: ignore[arg-type]
        columns, table = self._read(ids, count, None, signals)
        if priorities is not None:
            columns["error"] = columns["priority"] = _read_only(priorities)
        self.check(signals=table)
        masses = self._row_masses(columns) if self._by_row else None
        self.check(masses=masses)
        return None, masses, table

    def refresh_masses(self) -> None:
        """Evaluate the masses that are out of date."""
        state, native = self._state, self._state.native
        if self._by_row and native.dirty_count:
            ids = state.dirty[: mass_kernels.count_dirty.run(native)]
        elif state.own_mass and not self._by_row:
            slots = state.slots_by_age()
            ids = state.ids_in(slots[state.records["tag"][slots] & DRAWABLE != 0])
        else:
            return
        if len(ids):
            columns, _ = self._read(ids, len(ids), None, None)
            masses = self._masses(columns, ids)
            if updates.set_masses.run(native, ids, masses, None):
                self.check(masses=masses)
        native.dirty_count = 0

    def follow_plan(self) -> bool:
        """Hand the next batch's plan to the kernels. False if the state has to index by recency."""
        state = self._state
        plan = checked_plan(self._scheme, state.counters.steps, state.native.drawable)
        if needs_recency(plan) and "recency" not in state.extras:
            return False
        native = state.native.plan
        native.uniform_share, native.with_newest = plan.uniform, bool(plan.newest)
        native.window = 0 if plan.window is None else min(int(plan.window), MAX_CAPACITY)
        return True

    def check(
        self, errors: Any = None, priorities: Any = None, masses: Any = None, signals: Any = None
    ) -> None:
        """Name the value that a kernel has refused, if it is among these arrays."""
        settings = self._state.settings
        if errors is not None:
            check_range(errors, "errors", -settings.max_error, settings.max_error)
        if signals is not None:
            for name, values in zip(self._state.signals, signals, strict=True):
                check_range(values, f"the signal {name!r}", -FLOAT64_MAX, FLOAT64_MAX)
        if priorities is not None:
            check_range(priorities, f"the priority from {self._name}", 0.0, settings.max_priority)
        if masses is not None:
            check_range(masses, f"the mass from {self._name}", 0.0, MAX_MASS)

    def _read(self, ids: Ids | None, count: int, errors: Any, signals: Any) -> tuple[Columns, Any]:
        """The stored columns with these changes, and a table of the signals if any were given.

        New `errors` change the priority too, unless the scheme has a rule of its own.
        """
        state, changed = self._state, False
        table = np.empty((len(self._names), count), _FLOAT64)  # NumPy 2.4 leaks its default dtype.
        if ids is not None:
            updates.read_columns.run(state.native, ids, errors, state.own_priority, table)
        else:
            table.T[:] = 0.0, 0.0, 0.0, *state.default_signals.values()
            if errors is not None:
                table[0] = errors
                table[1] = 0.0 if state.own_priority else self._scheme.bounded(np.abs(errors))
        if signals is not None:
            for row, name in enumerate(state.signals, 3):
                if name in signals:
                    values, changed = signals[name], True
                    if not (is_plain_vector(values, _FLOAT64) and len(values) == count):
                        values = reals(values, f"the signal {name!r}", count, "item")
                    table[row] = values
        table.setflags(False)  # type: ignore[call-arg]  # The keyword takes twice as long.
        # Looking for the table's end would cost as much as its rows.
        return dict(zip(self._names, table, strict=False)), table[3:] if changed else None

    def _derived(self, ids: Ids | None, columns: Columns, name: str) -> Floats:
        """The age or the rank, which cost more and are seldom read."""
        state, values = self._state, np.zeros(len(columns["error"]), np.float64)
        if ids is not None:
            stored = state.stored(ids)
            values[stored] = state.counters.added - state.serials[ids[stored] & state.slot_mask]
        if name == "rank":
            values[np.lexsort((values, -columns["priority"]))] = np.arange(1, len(values) + 1)
        return values

    def _masses(self, columns: Columns, ids: Ids | None = None) -> Floats:
        scheme = self._scheme
        items = ItemColumns(scheme, self._for_mass, columns, self._derived, ids)
        return _result(scheme, "mass", scheme.mass(items), len(columns["error"]))

    def _row_masses(self, columns: Columns) -> Floats:
        masses, steps = self._masses(columns), self._state.counters.steps
        # A mass may depend on other items only for values that the made-up ones lack.
        if (steps < 8 or steps % _SPOT_CHECK_EVERY == 0) and len(masses) > 1:
            self._check_alone(masses, columns, steps % len(masses))
        return masses

    def _check_alone(self, masses: Floats, columns: Columns, row: int) -> None:
        alone = self._masses({name: column[row : row + 1] for name, column in columns.items()})[0]
        if np.isfinite(masses[row]) and not abs(alone - masses[row]) <= 1e-6 * abs(masses[row]):
            raise ValueError(
                f"{self._name} declares depends_on, but an item's mass is {masses[row]:g} "
                f"among other items and {alone:g} alone; remove the declaration"
            )

    def _try_declaration(self) -> None:
        """Try `depends_on` on made-up items, before any real one relies on it."""
        declared, name = self._scheme.depends_on, self._name
        if not isinstance(declared, tuple | list | set | frozenset):
            raise TypeError(
                f"{name}.depends_on must be a tuple such as ('priority',), not {declared!r}"
            )
        errors = np.array([0.7, -0.02, 3.0, 1e-3, -40.0, 0.3, 1.0, 900.0])
        made_up = {"error": errors, "priority": np.abs(errors), "replays": np.arange(8.0) * 3 % 8}
        for signal, default in self._state.default_signals.items():
            made_up[signal] = default + np.arange(8.0) * 5 % 8 / 8
        for column in declared:
            if column in ("age", "rank"):
                raise ValueError(
                    f"{name}.depends_on names {column!r}, which changes for all items at once; "
                    "remove it, and the mass is evaluated over all items for each batch"
                )
            if column not in made_up:
                raise ValueError(
                    f"{name}.depends_on names {column!r}: {suggestion(column, made_up)}"
                )
        columns = {column: _read_only(values) for column, values in made_up.items()}
        with np.errstate(all="ignore"):
            masses = self._masses(columns)
            for row in range(len(errors)):
                self._check_alone(masses, columns, row)


class ItemColumns:
    """The `items` that a scheme's method sees.

    They have the `known` columns, and others from `derive(ids, known, name)` when first read.
    """

    def __init__(
        self,
        scheme: Scheme,
        readable: Collection[str],
        known: Columns,
        derive: Any,
        ids: Ids | None,
    ) -> None:
        self._scheme, self._readable, self._known = scheme, readable, known
        self._derive, self._ids = derive, ids
        for name in readable:
            if name in known:
                setattr(self, name, known[name])

    def __len__(self) -> int:
        return len(self._known["error"])

    def __getattr__(self, name: str) -> Floats:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in (columns := dict.fromkeys([*COLUMNS, *self._known])):
            raise AttributeError(
                f"items have no column {name!r}: {suggestion(name, columns)}, and the signals "
                "that the scheme declares"
            )
        scheme = type(self._scheme).__name__
        if name == "rank" and "age" in self._readable and name not in self._readable:
            raise ValueError(f"{scheme}.priority cannot read the rank; mass can")
        if name not in self._readable:
            raise ValueError(
                f"{scheme}.mass reads items.{name}, but declares depends_on = "
                f"{self._readable!r}; correct the declaration, or remove it"
            )
        setattr(self, name, column := _read_only(self._derive(self._ids, self._known, name)))
        return column


def checked_plan(scheme: Scheme, step: int, size: int) -> BatchPlan:
    plan, name = scheme.plan(step, size), type(scheme).__name__
    if not isinstance(plan, BatchPlan):
        raise TypeError(f"{name}.plan must return a BatchPlan, not {plan!r}")
    share, window, _ = plan
    if type(share) is not float or not 0 <= share <= 1:
        real_number(f"the uniform share from {name}.plan", share, high=1)
    if window is not None and (type(window) is not int or window < 1):
        whole_number(f"the window from {name}.plan", window, 1)
    return plan


def needs_recency(plan: BatchPlan) -> bool:
    return bool(plan.newest) or plan.window is not None


def first_max_seen(scheme: Scheme) -> float:
    return min(1.0, scheme.clip or 1.0)


def carried_over(history: SamplerHistory, old: Scheme, new: Scheme) -> SamplerHistory:
    """The history that a new scheme starts from. A schedule that is new starts afresh.

    Under another rule, a priority comes from the item's last error alone. An item that has had
    no error keeps its priority, up to `clip`.
    """
    (alpha_origin, beta_origin), steps = history.origins, history.counters["steps"]
    origins = (
        alpha_origin if new.alpha == old.alpha else steps,
        beta_origin if new.beta == old.beta else steps,
    )
    if _priority_rule(new) == _priority_rule(old):
        return replace(history, origins=origins)
    records, clip = history.records.copy(), new.clip or np.inf
    records["priority"] = np.minimum(records["priority"], clip)
    slots = np.flatnonzero(records["tag"] & (STORED | HAS_ERROR) == STORED | HAS_ERROR)
    if len(slots):
        columns = {
            "error": records["error"][slots],
            "priority": np.zeros(len(slots), np.float64),
            "replays": records["replays"][slots].astype(np.float64),
            "age": history.counters["added"] - history.serials[slots],
        }
        for name, default in declared_signals(new).items():
            columns[name] = history.signals.get(name, np.full(len(records), default))[slots]
        known = {name: _read_only(column) for name, column in columns.items()}
        scheme = with_alpha(new, extremes(new.alpha)[0])
        items = ItemColumns(scheme, known, known, None, None)
        priorities = _result(scheme, "priority", scheme.priority(items), len(slots))
        check_range(priorities, f"the priority from {type(new).__name__}", 0.0, np.inf)
        records["priority"][slots] = priorities
    stored = records["priority"][records["tag"] & STORED != 0]
    largest = max(min(history.counters["max_seen"], clip), stored.max(initial=first_max_seen(new)))
    return replace(history, origins=origins, records=records).with_counters(max_seen=float(largest))


def _priority_rule(scheme: Scheme) -> object:
    if not (replaces(scheme, "priority") or replaces(scheme, "bounded")):
        return scheme.eps, scheme.clip, tuple(scheme.spread())
    settings = keywords(scheme).items()
    return type(scheme), {
        k: v for k, v in settings if k not in _OTHER_KEYWORDS and not isinstance(v, Fade)
    }


def _result(scheme: Scheme, method: str, values: Any, count: int) -> Floats:
    if is_plain_vector(values, _FLOAT64) and len(values) == count:
        return values
    name = f"what {type(scheme).__name__}.{method} returns"
    if np.ndim(values) != 1:
        raise ValueError(f"{name} must have shape ({count},), not {np.shape(values)}")
    return reals(values, name, count, "item")


def _read_only(column: Floats) -> Floats:
    view = column.view()
    view.setflags(False)  # type: ignore[call-arg]
    return view
