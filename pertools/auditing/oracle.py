"""What a sampler that follows a scheme would hold and draw, in plain NumPy with O(N) formulas.

It repeats the buffer's logic on purpose: a check that shared its code would share its faults.
"""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pertools.auditing.errors import Fault
from pertools.schemes import BatchPlan, Schedule, Scheme, ShareOfTotal, UntilFull
from pertools.schemes.base import declared_signals

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Signals = dict[str, Floats]
Simulated = tuple[Ints, Floats]

# A faded mass under 1e-200 of the largest may be 0. This leaves a margin.
_FADED_AWAY = 1e-190
# Priorities this close may be ordered either way by a sampler that rounds to float32.
NEAR_TIE = 2e-6
_PER_SLOT = (
    "items", "priorities", "errors", "replays", "just_updated", "pinned", "births", "last_visits",
    "_added_at_step", "_summed",
)  # fmt: skip
_ARRAYS = {"priority": "priorities", "replays": "replays", "rank": "ranks"}


class Distribution:
    """The sampling distribution of the oracle's next batch.

    A batch may be forced to hold the slot `newest`. Its other draws are called free, and
    `chances[slot]` is the probability of one of those.
    """

    def __init__(self, oracle: "Oracle", plan: BatchPlan):
        scheme = oracle.active
        items = oracle.items[: oracle.size]
        eligible = oracle.eligible()
        masses = oracle.masses() * eligible
        self.size = int(eligible.sum())
        self.alpha = scheme.alpha
        self.plan = plan
        self.distinct = scheme.draw == "without_replacement"
        self.reweighted = scheme.draw == "reweighted"
        self.normalize = None if self.reweighted else scheme.normalize
        self.certain = "rank" not in oracle.reads or oracle.ranks_are_clear()
        if plan.window is not None:
            masses = (items >= np.sort(items[eligible])[-plan.window :][0]) * eligible * 1.0
        # Uniform draws stand in for priorities that are all 0, but not for a scheme's own mass.
        prioritized = oracle.priorities[: oracle.size][eligible].any()
        self.empty = not masses.any() and plan.uniform < 1 and prioritized
        masses = masses / masses.max() if masses.any() else eligible.astype(np.float64)
        uniform = eligible / self.size
        self.chances: Floats = masses / masses.sum()
        if plan.uniform:
            self.chances = (1 - plan.uniform) * self.chances + plan.uniform * uniform
        self.mixed = plan.uniform
        """Above 0 if a draw may come from a second distribution, at most this often."""
        if scheme.revisit and (staleness := oracle.staleness() * eligible).any():
            by_staleness = staleness / staleness.sum()
            self.chances = (1 - scheme.revisit) * self.chances + scheme.revisit * by_staleness
            self.mixed = 1.0
        self._scheme_chances = self.chances
        if self.reweighted:
            self.chances = uniform
        self._scheme_newest = int(np.where(eligible, items, -1).argmax()) if plan.newest else None
        self.newest = None if self.reweighted else self._scheme_newest
        self.drawable = int(np.count_nonzero(self.chances > (_FADED_AWAY if scheme.fade else 0)))
        # normalize="buffer" depends on the least likely item, which may or may not have faded to 0.
        faded_away = self.drawable < np.count_nonzero(self.chances)
        self.weights_certain = not (faded_away and self.normalize == "buffer")

    @cached_property
    def free_chances(self) -> Floats:
        """The chances of the first free draw: without replacement the forced item is taken."""
        if self.newest is None or not self.distinct:
            return self.chances
        chances = self.chances.copy()
        chances[self.newest] = 0
        return chances / (chances.sum() or 1)

    @cached_property
    def rates(self) -> Floats:
        """Without replacement, a batch is the items whose exponential clocks ring first."""
        return np.where(np.arange(len(self.chances)) == self.newest, np.inf, self.free_chances)

    def weights(self, slots: Ints, betas: Floats, times: Floats | None = None) -> Floats:
        """The closed form for batches (rows of `slots`), each with its own β.

        `times` are those of `simulate`. An item's inclusion probability is 1 − exp(−rate · time).
        """
        n = slots.shape[1]
        chances = self._scheme_chances if times is None else self.rates
        if times is None and self._scheme_newest is not None:
            chances = chances * ((n - 1) / n)
            chances[self._scheme_newest] += 1 / n
        drawn = chances[slots]
        if self.reweighted:
            return (drawn > 0) * (self.size * np.where(drawn > 0, drawn, 1)) ** (1 - betas[:, None])
        least = chances[chances > 0].min() if self.normalize == "buffer" else 1.0
        with np.errstate(all="ignore"):
            if times is not None:
                drawn = -np.expm1(-drawn * times[:, None]) / n
                least = -np.expm1(-least * times[:, None]) / n
            if self.normalize in ("batch", "mean"):
                least = drawn.min(axis=1, keepdims=True)
            unit = 1 / self.size if self.normalize == "none" else least
            weights = (drawn / unit) ** -betas[:, None]
            return weights / weights.mean(1, keepdims=True) if self.normalize == "mean" else weights

    def independent(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Ints:
        running = self.free_chances.cumsum()
        return running.searchsorted(rng.random(shape) * running[-1], "right")

    def simulate(self, rng: np.random.Generator, batches: int, n: int) -> Simulated:
        """Batches of n free draws without replacement, and when each one's next clock rings."""
        rates = np.append(self.free_chances, 0)  # After the last item, no clock ever rings.
        slots = np.empty((batches, n), np.int64)
        times = np.empty(batches)
        with np.errstate(divide="ignore", over="ignore"):
            for batch in range(batches):
                rings = rng.standard_exponential(len(rates)) / rates
                order = rings.argpartition(n)
                slots[batch] = order[:n]
                times[batch] = rings[order[n]]
        positive = self.chances[self.chances > 0]
        if np.ptp(positive) <= 1e-12 * positive[0]:  # Then the inclusion probability is n / N.
            size = np.count_nonzero(rates)
            times[:] = -size * np.log1p(-n / size) if n < size else np.inf
        return slots, times


def value_at(setting: float | Schedule, step: int) -> float:
    return setting(step) if isinstance(setting, Schedule) else setting


class _Columns:
    """The `Items` that a scheme's methods see. Notes which columns they read."""

    def __init__(self, oracle: "Oracle", slots: Ints | slice, errors: Floats | None = None):
        self._oracle = oracle
        self._slots = slots
        self._errors = errors

    def __getattr__(self, name: str) -> Floats:
        oracle = self._oracle
        slots = self._slots
        if name == "error":
            errors = oracle.errors[slots] if self._errors is None else self._errors
            return np.where(np.isnan(errors), oracle.priorities[slots], errors)
        if name == "age":
            oracle.reads.add(name)
            return (oracle.admitted - 1 - oracle.births[slots]).astype(np.float64)
        if name in oracle.signals:
            return oracle.signals[name][slots].copy()
        if name not in _ARRAYS:
            raise AttributeError(f"items have no column {name!r}")
        oracle.reads.add(name)
        return getattr(oracle, _ARRAYS[name])[slots].astype(np.float64)

    def __len__(self) -> int:
        return len(self._oracle.items[self._slots])


class Oracle:
    """Items are numbered 0, 1, ... as they are added, declined ones too.

    They lie in the first `size` slots, which need not match the subject's.
    """

    def __init__(self, scheme: Scheme, capacity: int, undrawable: tuple[int, int] = (0, 0)):
        self.undrawable = undrawable
        self.scheme = scheme
        self.capacity = capacity
        self.size = self.added = self.steps = 0
        self.admitted = 0
        self.offered = 0
        """The unpinned items among those added."""
        self.gone: dict[int, str] = {}
        """The check that speaks for each item that was declined or spent, not evicted."""
        self.items = np.zeros(capacity, np.int64)
        self.births = np.zeros(capacity, np.int64)
        self.last_visits = np.zeros(capacity, np.int64)
        self.priorities = np.zeros(capacity)
        self.errors = np.full(capacity, np.nan)
        self.replays = np.zeros(capacity)
        self.just_updated = np.zeros(capacity, bool)
        self.pinned = np.zeros(capacity, bool)
        self.fade = scheme.fade
        self.declared = declared_signals(scheme)
        self.signals = {name: np.zeros(capacity) for name in self.declared}
        self._added_at_step = np.zeros(capacity, np.int64)
        # A priority that comes from a sum differs in its last bits between correct samplers.
        self._summed = np.zeros(capacity, bool)
        self._slot_of = np.full(capacity + 1, -1)
        self.max_seen = 1.0 if scheme.clip is None else min(1.0, scheme.clip)
        self.reads: set[str] = set()
        self._active = copy.copy(scheme)
        self._distribution: Distribution | None = None

    @property
    def active(self) -> Scheme:
        """The scheme with α resolved to the number now in force."""
        object.__setattr__(self._active, "alpha", value_at(self.scheme.alpha, self.steps))
        return self._active

    @cached_property
    def ranks(self) -> Ints:
        """1 for the highest priority, and among equal ones for the newest."""
        return np.lexsort((-self.items[: self.size], -self.priorities[: self.size])).argsort() + 1

    def eligible(self) -> NDArray[np.bool_]:
        """False for the oldest and newest items that the subject never draws."""
        oldest, newest = self.undrawable
        if not oldest and not newest:
            return np.ones(self.size, bool)
        older = self.items[: self.size].argsort().argsort()
        return (older >= oldest) & (older < self.size - newest)

    def slots(self, items: Ints) -> Ints:
        """Where the items are; -1 for those that are not stored."""
        known = (items >= 0) & (items < self.added)
        return self._slot_of[np.where(known, items, -1)]

    def add(
        self,
        count: int,
        pinned: bool = False,
        signals: Signals | None = None,
        kept: Ints | None = None,
    ) -> None:
        """Where chance decides, a full buffer must be told the items that it has `kept`."""
        self.drop_spent()
        first = self.added
        if first + count >= len(self._slot_of):
            self._slot_of = np.append(self._slot_of, np.full(first + count, -1))
        self.offered += 0 if pinned else count
        room = min(count, self.capacity - self.size)
        if room:
            rule = self.scheme.initial
            initial = self._shares(rule, room) if isinstance(rule, ShareOfTotal) else self.initial()
            self._admit(np.arange(self.size, self.size + room), initial, pinned)
            self.size += room
        if self.scheme.evict != "random":
            for _ in range(count - room):
                self._evict_in_order(pinned)
        elif room < count:
            self._evict_all_but(kept, first + count, pinned)
        if signals:
            self.update(np.arange(first, self.added), None, signals)

    def _evict_in_order(self, pinned: bool) -> None:
        keys = self.priorities if self.scheme.evict == "lowest" else self.items
        victim = int(np.where(self.pinned, np.inf, keys).argmin())
        priority = self.initial()
        if self.scheme.admit == "if_higher" and not pinned and priority <= keys[victim]:
            self.gone[self.added] = "admission"
            self.added += 1
        else:
            self._replace(victim, priority, pinned)

    def _evict_all_but(self, kept: Ints | None, end: int, pinned: bool) -> None:
        """Items from `added` up to `end` were offered."""
        if kept is None:
            raise ValueError("a random victim cannot be followed without the items that were kept")
        victims = np.flatnonzero(~np.isin(self.items, kept))
        newcomers = kept[(kept >= self.added) & (kept < end)]
        if len(victims) != len(newcomers):
            raise Fault("contents", "a drawn tag was never added, or is back after an eviction")
        if self.pinned[victims].any():
            raise Fault("pins", "a pinned item is evicted")
        takes_all = pinned or self.scheme.admit == "always"
        if takes_all and end - 1 not in newcomers:
            raise Fault("eviction", "the newest item is not stored")
        for victim, item in zip(victims.tolist(), newcomers.tolist(), strict=True):
            self.admitted += (item - self.added) * takes_all
            self.added = item
            self._replace(victim, self.initial(), pinned)
        self.added = end

    def _replace(self, victim: int, priority: float, pinned: bool) -> None:
        self._slot_of[self.items[victim]] = -1
        self._admit(np.array([victim]), priority, pinned)

    def widened(self, count: int) -> "Oracle":
        """A copy with room for `count` more items."""
        wider = copy.deepcopy(self)
        wider.capacity += count
        wider._rearrange(lambda column: np.pad(column, (0, count)))
        return wider

    def _rearrange(self, change: Callable[[NDArray], NDArray]) -> None:
        for name in _PER_SLOT:
            setattr(self, name, change(getattr(self, name)))
        self.signals = {name: change(column) for name, column in self.signals.items()}

    def staleness(self) -> Ints:
        """The `sample` calls since each item was last drawn or was added."""
        return self.steps - self.last_visits[: self.size]

    def draws_left(self) -> Floats:
        """How often each item may still be drawn."""
        left = (self.scheme.max_replays or np.inf) - self.replays[: self.size]
        return np.where(self.pinned[: self.size], np.inf, left)

    def spent(self) -> NDArray[np.bool_]:
        """True for the items that the next draw or add removes."""
        return self.draws_left() <= 0

    def drop_spent(self) -> None:
        if self.scheme.max_replays is None or not (spent := self.spent()).any():
            return
        items = self.items[: self.size][spent]
        self.gone |= dict.fromkeys(items.tolist(), "max replays")
        self._slot_of[items] = -1
        order = np.append(spent.argsort(kind="stable"), np.arange(self.size, self.capacity))
        self._rearrange(lambda column: column[order])
        self.size -= len(items)
        self._slot_of[self.items[: self.size]] = np.arange(self.size)
        self._changed()

    def pin(self, items: Ints, pinned: bool) -> None:
        slots = self.slots(items)
        self.pinned[slots[slots >= 0]] = pinned

    def initial(self) -> float:
        """The priority of the next new item."""
        rule = self.scheme.initial
        if isinstance(rule, UntilFull):
            rule = rule.priority if self.size < self.capacity else "max_stored"
        if isinstance(rule, ShareOfTotal):
            return float(self._shares(rule, 1)[0])
        if not isinstance(rule, str):
            return rule
        if rule == "max_seen":
            return self.max_seen
        if not self.size:
            return 1.0
        stored = self.priorities[: self.size]
        return float(stored.max() if rule == "max_stored" else stored.mean())

    def _shares(self, rule: ShareOfTotal, count: int) -> Floats:
        """The priorities of the next new items, if none is evicted. The total is a faded one."""
        alpha = self.active.alpha
        shares = np.empty(count)
        total = float((self.priorities[: self.size] ** alpha * 2 ** -self._half_lives()).sum())
        kept = 2 ** (-1 / self.fade.half_life) if self.fade and self.fade.clock == "add" else 1.0
        for k in range(count):
            with np.errstate(over="ignore"):
                share = np.power(total / rule.batch_size, 1 / alpha) if total else 1.0
            shares[k] = min(share, rule.cap)
            total = total * kept + shares[k] ** alpha
        return shares

    def _half_lives(self) -> Floats:
        """Each item's age, in half-lives."""
        if self.fade is None:
            return np.zeros(self.size)
        by_adds = self.fade.clock == "add"
        ages = self.admitted - 1 - self.births if by_adds else self.steps - self._added_at_step
        return ages[: self.size] / self.fade.half_life

    def _admit(self, slots: Ints, priority: float | Floats, pinned: bool) -> None:
        items = np.arange(self.added, self.added + len(slots))
        self.items[slots] = items
        self.births[slots] = self.admitted + np.arange(len(slots))
        self._slot_of[items] = slots
        self.priorities[slots] = priority
        self.errors[slots] = np.nan
        self.replays[slots] = 0
        self._summed[slots] = self.scheme.initial == "mean" and priority != 1
        self.just_updated[slots] = False
        self.pinned[slots] = pinned
        self._added_at_step[slots] = self.last_visits[slots] = self.steps
        for name, value in self.declared.items():
            self.signals[name][slots] = value
        self.added += len(slots)
        self.admitted += len(slots)
        self._changed()

    def update(self, items: Ints, errors: Floats | None, signals: Signals | None = None) -> None:
        """Signals come first, so that `priority` sees them with the errors of the same call."""
        stored = self.slots(items) >= 0
        slots = self.slots(items[stored])
        for name, values in (signals or {}).items():
            self.signals[name][slots] = values[stored]
            self._changed()
        if errors is None or not len(slots):
            return
        errors = errors[stored]
        fresh = self._checked("priority", _Columns(self, slots, errors))
        self.max_seen = max(self.max_seen, float(fresh.max()))
        slots, from_end = np.unique(slots[::-1], return_index=True)
        fresh = fresh[::-1][from_end]
        self.priorities[slots] = fresh
        self.errors[slots] = errors[::-1][from_end]
        self._summed[slots] = self.just_updated[:] = False
        self.just_updated[slots] = True
        for share in self.active.spread():
            # The walk back along an episode ends at the first step that has been evicted.
            before = self.slots(self.items[slots] - 1)
            slots, fresh = before[before >= 0], fresh[before >= 0]
            np.maximum.at(self.priorities, slots, share * fresh)
        self._changed()

    def _changed(self) -> None:
        self._distribution = None
        self.__dict__.pop("ranks", None)

    def _checked(self, method: str, columns: _Columns) -> Floats:
        with np.errstate(all="ignore"):
            values = np.asarray(getattr(self.active, method)(columns), np.float64)
        if values.shape != (len(columns),) or not 0 <= values.min() <= values.max() < np.inf:
            raise ValueError(
                f"{type(self.scheme).__name__}.{method} must return one finite number, 0 or more, "
                f"for each of {len(columns)} items, not {np.array2string(values, threshold=6)}"
            )
        return values

    def masses(self) -> Floats:
        """Up to a constant, if they fade."""
        masses = self._checked("mass", _Columns(self, slice(self.size)))
        if self.fade is None or not masses.any():
            return masses
        with np.errstate(divide="ignore"):  # In logarithms, so that no age is too great.
            logs = np.log2(masses) - self._half_lives()
        return masses.max() * 2 ** (logs - logs.max())

    def distribution(self) -> Distribution:
        """The same object for as long as the sampling distribution does not change."""
        scheme = self.active
        plan = scheme.plan(self.steps, self.size)
        if plan.window is not None and plan.window > self.size:
            plan = plan._replace(window=self.size)
        cached = self._distribution
        if cached is None or (cached.alpha, cached.plan) != (scheme.alpha, plan):
            cached = self._distribution = Distribution(self, plan)
        return cached

    def may_refuse_sample(self) -> bool:
        """Whether there is no mass to draw by, or normalize="buffer" may underflow a float32."""
        if self.size <= sum(self.undrawable):
            return False
        distribution = self.distribution()
        if distribution.empty or distribution.normalize != "buffer":
            return bool(distribution.empty)
        # The margin covers rounding, and inclusion probabilities, which are random.
        ratio = distribution.chances[distribution.chances > 0].min() / 10**5
        return bool(ratio ** value_at(self.scheme.beta, self.steps) < np.finfo(np.float32).tiny)

    def ranks_are_clear(self) -> bool:
        """Whether rounding could not change any rank."""
        order = self.ranks.argsort()
        falling = self.priorities[order]
        summed = self._summed[order]
        gaps = falling[:-1] - falling[1:]
        unsure = (gaps > 0) | summed[:-1] | summed[1:]
        return not np.any(unsure & (gaps < NEAR_TIE * falling[:-1]))

    @property
    def moves_with_draws(self) -> bool:
        """Whether each batch changes the distribution of the next."""
        return "replays" in self.reads or bool(self.scheme.revisit or self.scheme.max_replays)

    def drew(self, slots: Ints) -> None:
        """Count the batches in `slots`, one a row. The caller has moved `steps` past them."""
        np.add.at(self.replays, slots.ravel(), 1)
        steps = np.arange(self.steps - len(slots), self.steps) + 1
        np.maximum.at(self.last_visits, slots.ravel(), steps.repeat(slots.shape[1]))
        if self.moves_with_draws:
            self._distribution = None
