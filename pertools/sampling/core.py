"""A history under one scheme at one α: the memory that the kernels work on.

Changing the scheme or α builds a new core and swaps it in, so a failure changes nothing.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import cpython, draws, ledger, plans, ranks, spread, upkeep
from pertools.kernels import state as layout
from pertools.kernels.state import DRAWABLE, FLAG_BITS, HAS_ERROR, MAX, MAX_MASS, MIN, STORED, SUM
from pertools.sampling.allocation import Arena, padded
from pertools.sampling.history import COUNTERS, RECORD, History
from pertools.schemes import (
    BatchPlan,
    RankBased,
    Schedule,
    Scheme,
    ShareOfTotal,
    Uniform,
    UntilFull,
)
from pertools.schemes.base import (
    DRAWS,
    INITIALS,
    MAX_EXPONENT,
    NORMALIZATIONS,
    extremes,
    replaces,
    with_alpha,
)
from pertools.support.arrays import check_range
from pertools.support.checks import real_number, whole_number

Ids = NDArray[np.int64]
NO_VALUES = np.zeros(0, np.float64)
_LAWS = {
    Scheme.mass: layout.PRIORITY_POWER,
    RankBased.mass: layout.RANK_POWER,
    Uniform.mass: layout.NO_MASS,
}


class Core:
    def __init__(
        self,
        capacity: int,
        min_size: int,
        scheme: Scheme,
        history: History,
        origins: tuple[int, int],
        needs_recency: bool = False,
    ) -> None:
        """`origins` are the steps at which the schedules of α and β started."""
        self.scheme, self.origins, self.arena = scheme, origins, Arena()
        self.state = state = layout.State(capacity=capacity, min_size=min_size)
        self.address, self.counters = ctypes.addressof(state), state.count
        for name in COUNTERS:
            setattr(self.counters, name, history.counters[name])
        self.active = with_alpha(scheme, self.scheduled_alpha())
        self.slot_mask = (1 << (capacity - 1).bit_length()) - 1
        state.slot_bits, state.numpy = (capacity - 1).bit_length(), cpython.addresses()
        self.has_plan = replaces(scheme, "plan")
        self.own_priority = replaces(scheme, "priority") or replaces(scheme, "bounded")
        self._read_keywords()
        self._allocate_slots(history)
        self._allocate_trees(needs_recency)
        self.own_mass = state.law == layout.GIVEN_MASS
        self.tree_mass = self.own_mass and scheme.depends_on is not None
        self.reads_replays = self.own_mass and "replays" in (scheme.depends_on or ())
        self.spreads = state.spread.length > 0
        # The items whose own mass has yet to be evaluated: their ids, or None for all.
        self.unsettled: Ids | None = None
        self.plain_update = not (self.own_priority or self.own_mass or self.spreads)
        self.moving_alpha, self.max_error = isinstance(scheme.alpha, Schedule), state.max_error
        self.plain_draw = not (self.own_mass or state.hooks.draw_planned or self.moving_alpha)
        self.fixed_beta = None if isinstance(scheme.beta, Schedule) else float(scheme.beta)
        self._order: tuple[object, Ids] = None, np.zeros(0, np.int64)
        self._restore()

    def scheduled_alpha(self) -> float:
        return self._scheduled("alpha", self.scheme.alpha, self.origins[0])

    def scheduled_beta(self) -> float:
        return self._scheduled("beta", self.scheme.beta, self.origins[1])

    def _scheduled(self, name: str, setting: float | Schedule, origin: int) -> float:
        if not isinstance(setting, Schedule):
            return setting
        value = setting(self.counters.steps - origin)
        if type(value) is float and 0 <= value <= MAX_EXPONENT:
            return value
        return real_number(f"{name} from {setting!r}", value, high=MAX_EXPONENT)

    def _read_keywords(self) -> None:
        state, scheme, initial = self.state, self.active, self.active.initial
        state.law = _LAWS.get(type(scheme).mass, layout.GIVEN_MASS)
        state.alpha, state.eps = scheme.alpha, scheme.eps
        state.draw = DRAWS.index(scheme.draw)
        state.normalize = NORMALIZATIONS.index(scheme.normalize)
        state.evict_lowest = scheme.evict == "lowest"
        steepest = max(1.0, scheme.alpha, *extremes(self.scheme.alpha))
        limit = MAX_MASS ** (1 / steepest) if state.law == layout.PRIORITY_POWER else MAX_MASS
        state.max_priority, state.clip = limit, min(scheme.clip or limit, limit)
        unbounded = self.own_priority or state.clip < limit
        state.max_error = sys.float_info.max if unbounded else limit - scheme.eps
        if isinstance(initial, str):
            state.initial = INITIALS.index(initial)
        elif isinstance(initial, ShareOfTotal):
            state.initial = layout.SHARE_OF_TOTAL
            state.initial_value, state.initial_cap = initial.batch_size, initial.cap
        elif isinstance(initial, UntilFull):
            state.initial, state.initial_value = layout.UNTIL_FULL, initial.priority
        else:
            state.initial, state.initial_value = layout.FIXED, initial
        largest = max(state.initial_cap or state.initial_value, scheme.eps, self.counters.max_seen)
        if largest > limit:
            raise ValueError(
                f"a priority of {largest:g} overflows under {self.scheme!r}, which takes at most "
                f"{limit:.3g}; lower alpha, or the priorities"
            )

    def _allocate_slots(self, history: History) -> None:
        state, arena, capacity = self.state, self.arena, self.state.capacity
        known = len(history.records)
        self.records = arena.array(state.records, capacity, RECORD)
        self.serials = arena.array(state.serials, padded(capacity), np.float64)
        self.free_slots = arena.array(state.free_slots, capacity, np.int32)
        self.records[:known], self.serials[:known] = history.records, history.serials
        self.free_slots[: len(history.free_slots)] = history.free_slots
        self.follows: Ids | None = None
        factors = np.asarray(self.active.spread(), np.float64).reshape(-1)
        check_range(factors, f"{type(self.scheme).__name__}.spread()", 0.0, 1.0)
        if len(factors):
            arena.array(state.spread, len(factors), np.float64)[:] = factors
            state.hooks.spread = spread.spread.address
        if len(factors) or history.follows is not None:
            self.follows = arena.array(state.follows, capacity, np.int64)
            self.follows[:known] = -1 if history.follows is None else history.follows

    def _allocate_trees(self, needs_recency: bool) -> None:
        state, arena, capacity, hooks = (
            self.state,
            self.arena,
            self.state.capacity,
            self.state.hooks,
        )
        hooks.follow_records = ledger.follow_records.address
        hooks.draw_batch = draws.draw_batch.address
        if state.evict_lowest:
            hooks.choose_victims = ledger.choose_victims.address
        words = -(-capacity // 64)
        arena.array(state.drawable_bits, words, np.int64)
        arena.tree_with_leaves(state.drawable_count, SUM, words)
        if state.law != layout.NO_MASS:
            self.masses = arena.tree_with_leaves(state.mass, SUM, capacity)
            if state.normalize == layout.BY_BUFFER:
                arena.tree(state.least_mass, MIN, state.mass.levels[0])
        if not state.evict_lowest:
            arena.tree(state.oldest, MIN, state.serials)
        for tree, kind, needed in (
            (state.lowest_key, MIN, state.evict_lowest),
            (state.highest_key, MAX, state.initial in (layout.MAX_STORED, layout.UNTIL_FULL)),
            (state.key_sum, SUM, state.initial == layout.MEAN),
        ):
            if needed:
                if not state.keys.length:
                    arena.array(state.keys, padded(capacity), np.float64)
                    hooks.follow_keys = ledger.follow_keys.address
                arena.tree(tree, kind, state.keys)
        if state.law == layout.RANK_POWER:
            arena.rank_index(state.ranks, capacity, by_priority=True)
            hooks.rank_of = ranks.rank_of.address
        self.has_recency = needs_recency
        if self.has_plan:
            first = self.plan(capacity)
            self.has_recency |= first.newest or first.window is not None
        if self.has_recency:
            arena.rank_index(state.recency, capacity, by_priority=False)
        if self.has_recency or state.law == layout.RANK_POWER:
            hooks.reindex, hooks.select = ranks.reindex.address, ranks.select.address
        state.plain_masses = state.law != layout.RANK_POWER and not self.has_plan
        if self.has_plan or state.draw == layout.WITHOUT_REPLACEMENT:
            hooks.draw_planned, hooks.chances = plans.draw_planned.address, plans.chances.address

    def _restore(self) -> None:
        ids = self.ids_in(self.slots_with(STORED))
        self.state.size = len(ids)
        if len(ids):
            self.edit(upkeep.RESTORE, ids)

    def history(self) -> History:
        """Views of this core's memory, valid until it next changes."""
        known = min(self.counters.added, self.state.capacity)
        return History(
            {name: getattr(self.counters, name) for name in COUNTERS},
            self.records[:known],
            self.serials[:known],
            self.free_slots[: self.counters.free],
            None if self.follows is None else self.follows[:known],
        )

    def edit(self, action: int, ids: Ids, values: NDArray[np.float64] = NO_VALUES) -> None:
        upkeep.edit.run(self.address, action, ids, values)

    def plan(self, size: int) -> BatchPlan:
        """The scheme's checked plan for the next batch."""
        plan, name = self.active.plan(self.counters.steps, size), type(self.scheme).__name__
        if not isinstance(plan, BatchPlan):
            raise TypeError(f"{name}.plan must return a BatchPlan, not {plan!r}")
        share, window, _ = plan
        if type(share) is not float or not 0 <= share <= 1:
            real_number(f"the uniform share from {name}.plan", share, high=1)
        if window is not None and (type(window) is not int or window < 1):
            whole_number(f"the window from {name}.plan", window, 1)
        return plan

    def follow(self, plan: BatchPlan) -> None:
        state = self.state
        state.uniform_share, state.with_newest = plan.uniform, bool(plan.newest)
        state.window = 0 if plan.window is None else min(int(plan.window), layout.MAX_CAPACITY)

    def reserve(self, n: int) -> None:
        """Make room for a draw of n without replacement."""
        if self.state.spare.length < plans.SPARE_PER_DRAW * n:
            self.state.spare.length = 0
            self._spare = np.empty(plans.SPARE_PER_DRAW * n, np.int64)
            self.state.spare.point_at(self._spare)

    def slots_with(self, flag: int) -> Ids:
        return np.flatnonzero(self.records["tag"][: self.counters.used] & flag)

    def ids_in(self, slots: Ids) -> Ids:
        return ((self.records["tag"][slots] >> FLAG_BITS) - 1) << self.state.slot_bits | slots

    def issued(self, ids: Ids) -> NDArray[np.bool_]:
        return self._items_since(ids)[0] >= 0

    def stored(self, ids: Ids) -> NDArray[np.bool_]:
        later, tags = self._items_since(ids)
        return (later == 0) & (tags & STORED != 0)

    def _items_since(self, ids: Ids) -> tuple[Ids, Ids]:
        """How many items took each id's slot after it (negative if never issued), and the tag."""
        slots = ids & self.slot_mask
        possible = (ids >= 0) & (slots < self.state.capacity)
        tags = self.records["tag"][slots * possible] * possible
        return (tags >> FLAG_BITS) - 1 - (ids >> self.state.slot_bits) * possible, tags

    def slots_by_age(self, positions: Ids | None = None) -> Ids:
        """The slots at these positions, 0 the oldest; O(1) each while slots form a ring."""
        size = self.state.size
        if self.counters.in_ring:
            start = self.counters.cursor if size == self.state.capacity else 0
            return ((np.arange(size) if positions is None else positions) + start) % max(size, 1)
        moment = self.counters.added, size
        if self._order[0] != moment:
            slots = self.slots_with(STORED)
            self._order = moment, slots[np.argsort(self.serials[slots])]
        return self._order[1].copy() if positions is None else self._order[1][positions]

    def scattered_slots(self, count: int) -> Ids:
        """About `count` stored slots in O(count), one from each of as many equal stretches."""
        used = self.counters.used
        stretches = min(count * used // self.state.size, used)
        edges = np.arange(stretches + 1) * used // stretches
        # The golden ratio keeps the picks out of step with any pattern in the items.
        offsets = np.arange(stretches) * 2654435769 & 0xFFFFFFFF
        slots = edges[:-1] + (offsets * np.diff(edges) >> 32)
        return slots[self.records["tag"][slots] & STORED != 0] if self.counters.free else slots

    def probabilities(self, slots: Ids) -> NDArray[np.float64]:
        state, out = self.state, np.zeros(len(slots), np.float64)
        if state.drawable and not state.plain_masses:
            state.hooks.chances = plans.chances.address
            upkeep.probabilities.run(self.address, slots, out)
        elif state.mass.top > 0:
            out = self.masses[slots] / state.mass.top
        elif state.drawable:
            out = (self.records["tag"][slots] & DRAWABLE != 0) / state.drawable
        return out

    def columns(self, slots: Ids) -> dict[str, NDArray[Any]]:
        records = self.records.take(slots)
        return {
            "id": self.ids_in(slots),
            "slot": slots,
            "age": self.counters.added - self.serials.take(slots).astype(np.int64),
            "error": np.where(records["tag"] & HAS_ERROR, records["error"], np.nan),
            "priority": records["priority"].copy(),
            "probability": self.probabilities(slots),
            "replays": records["replays"].astype(np.int64),
            "since_update": (self.counters.steps - records["updated"].astype(np.int64)) % 2**32,
            "drawable": records["tag"] & DRAWABLE != 0,
        }
