"""The memory that the kernels work on, built from a history for one scheme and one value of α.

Changing the scheme or α builds a new state and swaps it in, so a failure changes nothing.
"""

import ctypes
import sys
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import (
    bounds,
    draws,
    episodes,
    fading,
    masses,
    plans,
    ranks,
    runs,
    slots,
    updates,
)
from pertools.kernels import state as layout
from pertools.kernels.state import DIRTY, DRAWABLE, HAS_ERROR, PINNED, STORED, id_in
from pertools.kernels.trees import MAX, MAX_MASS, MIN, SUM, padded
from pertools.native.memory import Arena
from pertools.sampling.arguments import Ids, as_ids
from pertools.sampling.eviction import SpentItems, needed_orders, prepare_eviction
from pertools.sampling.history import COUNTERS, SamplerHistory
from pertools.sampling.revisiting import prepare_revisiting
from pertools.sampling.signals import SignalNames
from pertools.schemes import (
    Fade,
    Linear,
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
    declared_signals,
    extremes,
    normalization,
    replaces,
    with_alpha,
)
from pertools.support.arrays import check_range
from pertools.support.checks import real_number

# The masses that the kernels work out by themselves. Any other `mass` is called from Python.
_MASS_SOURCES = {
    Scheme.mass: layout.PRIORITY_POWER,
    RankBased.mass: layout.RANK_POWER,
    Uniform.mass: layout.NO_MASS,
}
_FADING_MASS_SOURCES = {Scheme.mass: layout.PRIORITY_POWER, Uniform.mass: layout.EQUAL_MASS}


class SamplerState:
    """Owns the kernels' `State`, as `native`, and reads it with NumPy.

    Args:
        scheme: The scheme to follow.
        history: What has happened so far. It is copied.
        extras: Indexes that are built only once they are needed: "recency" for a plan's window or
            newest item, "queue" to evict after a removal, "unpinned" after a pin, and "ages" for
            positions.
    """

    def __init__(self, scheme: Scheme, history: SamplerHistory, extras: set[str]) -> None:
        self.scheme = scheme
        self.origins = history.origins
        self._arena = Arena()
        self.native = native = layout.State(capacity=history.capacity, min_size=history.min_size)
        self.counters, self.settings = native.count, native.settings
        for name in COUNTERS:
            setattr(self.counters, name, history.counters[name])
        native.slot_bits = (history.capacity - 1).bit_length()
        self.slot_mask = (1 << native.slot_bits) - 1
        self.active = with_alpha(scheme, self.scheduled_alpha())
        self.own_priority = replaces(scheme, "priority") or replaces(scheme, "bounded")
        self.fade = scheme.fade
        self.extras = needed_orders(scheme, history, extras)
        self._read_keywords()
        self._allocate_slots(history)
        self._allocate_links(history)
        self._allocate_signals(history)
        prepare_eviction(native, self._arena, scheme, history, self.extras)
        if scheme.max_replays:
            self.spent = SpentItems(native, self._arena, scheme.max_replays)
        self._visits = None
        if scheme.revisit:
            self._visits = prepare_revisiting(native, self._arena, scheme.revisit, history)
        if self.fade is not None:
            self._allocate_fading(self.fade, history)
        self._allocate_trees()
        self._enable_hooks()
        ids = self.ids_in(self.slots_with(STORED))
        native.size, native.pinned = len(ids), len(self.slots_with(PINNED))
        if len(ids):
            slots.edit.run(native, slots.RESTORE, ids, None)
        if native.spent.count:
            self.spent.restore_order(history)

    def _read_keywords(self) -> None:
        settings, scheme, initial = self.settings, self.active, self.active.initial
        sources = _MASS_SOURCES if self.fade is None else _FADING_MASS_SOURCES
        settings.mass_source = sources.get(type(scheme).mass, layout.GIVEN_MASS)
        self.own_mass = settings.mass_source == layout.GIVEN_MASS
        beta, self.compiled_beta = scheme.beta, True
        if type(beta) is Linear and beta.steps * (beta.jumps or 1) < 2**53:
            ramp = beta.start, beta.end, beta.steps, beta.jumps or 0, self.origins[1]
            settings.beta = layout.Ramp(*ramp)
        elif isinstance(beta, Schedule):
            self.compiled_beta = False
        else:
            settings.beta.end = beta
        settings.alpha, settings.eps = scheme.alpha, scheme.eps
        settings.draw = DRAWS.index(scheme.draw)
        settings.normalize = NORMALIZATIONS.index(normalization(scheme))
        settings.has_plan = replaces(scheme, "plan")
        settings.mass_reads_replays = self.own_mass and "replays" in (scheme.depends_on or ())
        steepest = max(1.0, scheme.alpha, *extremes(self.scheme.alpha))
        limit = (
            MAX_MASS ** (1 / steepest)
            if settings.mass_source == layout.PRIORITY_POWER
            else MAX_MASS
        )
        settings.max_priority, settings.clip = limit, min(scheme.clip or limit, limit)
        unbounded = self.own_priority or settings.clip < limit
        settings.max_error = sys.float_info.max if unbounded else limit - scheme.eps
        if isinstance(initial, str):
            settings.initial = INITIALS.index(initial)
        elif isinstance(initial, ShareOfTotal):
            settings.initial = layout.SHARE_OF_TOTAL
            settings.initial_value, settings.initial_cap = initial.batch_size, initial.cap
        elif isinstance(initial, UntilFull):
            settings.initial, settings.initial_value = layout.UNTIL_FULL, initial.priority
        else:
            settings.initial, settings.initial_value = layout.FIXED, initial
        first = settings.initial_cap or settings.initial_value
        if (largest := max(first, scheme.eps, self.counters.max_seen)) > limit:
            raise ValueError(
                f"a priority of {largest:g} overflows under {self.scheme!r}, which takes at most "
                f"{limit:.3g}; lower alpha, or the priorities"
            )

    def _allocate_slots(self, history: SamplerHistory) -> None:
        native, allocate = self.native, self._arena.allocate
        capacity, known = history.capacity, len(history.records)
        self.records = allocate(native.records, capacity)
        self.serials = allocate(native.serials, padded(capacity))
        self._free_slots = allocate(native.free_slots, capacity)
        self.records[:known], self.serials[:known] = history.records, history.serials
        self.records["tag"][:known] &= ~DIRTY  # The old state's list of them is gone.
        self._free_slots[: len(history.free_slots)] = history.free_slots
        latest = self.ids_in(np.arange(min(known + 1, capacity)))
        native.issued_below = latest.min() + (1 << native.slot_bits)
        native.largest_id = latest.max()
        if self.own_mass and self.scheme.depends_on is not None:
            self.dirty = allocate(native.dirty, 2 * capacity)
        factors = np.asarray(self.active.spread(), np.float64).reshape(-1)
        check_range(factors, f"{type(self.scheme).__name__}.spread()", 0.0, 1.0)
        allocate(native.spread, len(factors))[:] = factors

    def _allocate_links(self, history: SamplerHistory) -> None:
        native = self.native
        self.episodes = history.episodes
        self.stream = self._arena.allocate(native.stream, 1)
        self.stream[:] = history.stream
        self.links: NDArray[Any] | None = None
        if history.links is None and not native.spread.length:
            return
        self.links = self._arena.allocate(native.links, native.capacity)
        if history.links is None:
            known = self.records["tag"][: len(history.records)]
            self.links["held"][: len(known)] = known & (STORED | DRAWABLE) == STORED
        else:
            self.links[: len(history.links)] = history.links
        native.hooks.enable(
            episodes.link_arrival,
            episodes.link_departure,
            episodes.link_end,
            episodes.is_uneventful,
        )
        if (wanted := self.episodes) is not None:
            native.horizon, native.before = wanted.horizon, wanted.before
            native.across = wanted.across
            if wanted.holds_steps_back:
                self._index_runs(native.horizon_runs, over_ends=True)

    def episode_runs(self) -> layout.RunIndex:
        """The index of each episode's stored steps. It takes O(N) at first, and is then kept."""
        if not self.native.episode_runs.members.length:
            self._index_runs(self.native.episode_runs, over_ends=False)
        return self.native.episode_runs

    def _index_runs(self, target: layout.RunIndex, *, over_ends: bool) -> None:
        index, capacity = layout.RunIndex(over_ends=over_ends), self.native.capacity
        self._arena.allocate(index.members, capacity)
        self._arena.allocate(index.runs, capacity // 2 + 2)
        self.native.hooks.enable(episodes.unite_runs, episodes.part_runs)
        runs.build_runs.run(index, self.links, self.counters.used)
        ctypes.pointer(target)[0] = index  # In one step, so that an interrupt leaves no half.

    def _allocate_signals(self, history: SamplerHistory) -> None:
        """A signal that the history lacks starts from its declared value."""
        native, known = self.native, len(history.records)
        self.default_signals = declared = declared_signals(self.scheme)
        self._arena.allocate(native.default_signals, len(declared))[:] = [*declared.values()]
        table = self._arena.allocate(native.signals, native.capacity * len(declared))
        self.signals = {name: table[i :: len(declared)] for i, name in enumerate(declared)}
        for name, values in self.signals.items():
            values[:known] = history.signals.get(name, declared[name])
        seen = history.signals.keys() - history.unseen_signals
        unseen = [name for name in declared if name not in seen]
        self.signal_names = SignalNames(declared, unseen, history.distinct_signals)

    def _allocate_fading(self, fade: Fade, history: SamplerHistory) -> None:
        """Where the history has not counted `sample` calls, its items' ages start now."""
        native, births = self.native.fade, history.serials
        native.half_life, native.shift = fade.half_life, history.fade_shift
        native.by_samples = fade.clock == "sample"
        if native.by_samples:
            births = self.counters.steps if history.births is None else history.births
        self._births = self._arena.allocate(native.records, self.native.capacity)["birth"]
        self._births[: len(history.records)] = births

    def _allocate_trees(self) -> None:
        native, settings, arena = self.native, self.settings, self._arena
        capacity, leaves = native.capacity, native.mass.levels[0]
        native.drawable_slots.allocate(arena, capacity)
        if settings.mass_source != layout.NO_MASS:
            self._masses = arena.allocate(leaves, padded(capacity))
            native.mass.allocate(arena, SUM, leaves)
            is_distinct = settings.draw == layout.WITHOUT_REPLACEMENT
            if settings.normalize == layout.BY_BUFFER or is_distinct:
                native.least_mass.allocate(arena, MIN, leaves)
        blocks = -(-capacity >> bounds.BLOCK_BITS)
        if settings.initial in (layout.MAX_STORED, layout.UNTIL_FULL):
            native.highest.allocate_with_leaves(arena, MAX, blocks)
        if settings.initial == layout.MEAN:
            native.priority_sum.allocate_with_leaves(arena, SUM, capacity)
        if settings.mass_source == layout.RANK_POWER:
            native.ranks.allocate(arena, capacity, DRAWABLE)
            native.ranks.by_priority = True
        if "recency" in self.extras:
            native.recency.allocate(arena, capacity, DRAWABLE)
        if "ages" in self.extras:
            native.ages.allocate(arena, capacity, STORED)

    def _enable_hooks(self) -> None:
        """Only those that this scheme can reach, since each takes time to compile."""
        native, settings, enable = self.native, self.settings, self.native.hooks.enable
        enable(slots.insert, masses.refresh)
        enable(draws.choose_slots, draws.finish_draw, draws.draw_uniformly)
        if native.highest.depth:
            enable(bounds.widen_bounds, bounds.find_extreme)
        if native.priority_sum.depth:
            enable(masses.refresh_priority_sum)
        if settings.mass_source in (layout.EQUAL_MASS, layout.GIVEN_MASS):
            enable(masses.other_masses)
        if self.fade is not None:
            enable(fading.fade_from, fading.fade_masses, fading.faded_total)
        if self.signals:
            enable(updates.write_signals)
        if native.dirty.length:
            enable(masses.mark_dirty)
        if native.spread.length:
            enable(updates.spread)
        if native.ranks.root or self.extras & {"recency", "ages"} or native.eviction.unpinned.root:
            enable(masses.reindex, ranks.slots_at_ranks, ranks.ranks_of_slots)
        if settings.normalize == layout.BY_MEAN:
            enable(draws.mean_reference)
        if settings.draw == layout.REWEIGHTED:
            enable(draws.reweight)
        if settings.has_plan or settings.draw in (layout.WITHOUT_REPLACEMENT, layout.REWEIGHTED):
            enable(plans.draw_planned, plans.probabilities_of)

    def history(self) -> SamplerHistory:
        """Views of this state's memory, valid until it next changes."""
        known = min(self.counters.added, self.native.capacity)
        history = SamplerHistory(
            self.native.capacity,
            self.native.min_size,
            self.origins,
            {name: getattr(self.counters, name) for name in COUNTERS},
            self.records[:known],
            self.serials[:known],
            self._free_slots[: self.counters.free],
            self.stream,
            self.episodes,
            None if self.links is None else self.links[:known],
            {name: values[:known] for name, values in self.signals.items()},
            tuple(self.signal_names.unseen),
            tuple(self.signal_names.distinct),
            self._births[:known] if self.native.fade.by_samples else None,
            self.native.fade.shift,
            None if self._visits is None else self._visits[:known],
        )
        return self.spent.undone(history) if self.native.spent.count else history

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

    def slots_with(self, flag: int) -> Ids:
        return np.flatnonzero(self.records["tag"][: self.counters.used] & flag)

    def ids_in(self, slots: Ids) -> Ids:
        return id_in(self.records["tag"][slots], slots, self.native.slot_bits)

    def issued_ids(self, ids: Any) -> Ids:
        """Ids as the kernels take them. One that was never issued is refused."""
        ids = as_ids(ids, self.native.largest_id)
        issued = (ids >= 0) & (ids <= self._latest(ids)[0])
        if not issued.all():
            position = int(issued.argmin())
            padding = ", and a window's padding with mask=" if ids[position] == -1 else ""
            raise ValueError(
                f"id {ids[position]} (position {position}) was never issued; pass ids as add, "
                f"extend and sample of this buffer returned them{padding}"
            )
        return ids

    def slots_of(self, ids: Any) -> Ids:
        """The slots of these items, which must be stored."""
        ids = as_ids(ids, self.native.largest_id)
        stored = self.stored(ids)
        if not stored.all():
            self.issued_ids(ids)
            raise ValueError(
                f"the item with id {ids[stored.argmin()]} is no longer stored: it was evicted or "
                "removed"
            )
        return ids & self.slot_mask

    def open_slots(self, ids: Ids) -> Ids:
        """The slot of each step that is stored and has not ended its episode, and otherwise -1."""
        assert self.links is not None
        slots = np.where(self.stored(ids), ids & self.slot_mask, -1)
        return np.where(self.links["ends"][slots], -1, slots)

    def stored(self, ids: Ids) -> NDArray[np.bool_]:
        latest, tags = self._latest(ids)
        return (ids == latest) & (tags & STORED != 0)

    def _latest(self, ids: Ids) -> tuple[Ids, Ids]:
        """The last id that each id's slot was given (negative for none), and the slot's tag."""
        slots = ids & self.slot_mask
        exists = slots < self.native.capacity
        tags = self.records["tag"][slots * exists] * exists
        return id_in(tags, slots, self.native.slot_bits), tags

    def slots_by_age(self, positions: Ids | None = None) -> Ids:
        """The slots at these positions, 0 the oldest, or all."""
        size = self.native.size
        if self.counters.in_ring:
            start = self.counters.cursor if size == self.native.capacity else 0
            return ((np.arange(size) if positions is None else positions) + start) % max(size, 1)
        if positions is None or not self.native.ages.root:
            slots = self.slots_with(STORED)
            slots = slots[np.argsort(self.serials[slots], kind="stable")]
            return slots if positions is None else slots[positions]
        ranks = size - 1 - positions
        masses.slots_by_recency.run(self.native, ranks)
        return ranks

    def scattered_slots(self, count: int) -> Ids:
        """About `count` stored slots in O(count), one from each of as many equal stretches."""
        used = self.counters.used
        stretches = min(count * used // self.native.size, used)
        edges = np.arange(stretches + 1) * used // stretches
        # The golden ratio keeps the picks out of step with any pattern in the items.
        offsets = np.arange(stretches) * 2654435769 & 0xFFFFFFFF
        slots = edges[:-1] + (offsets * np.diff(edges) >> 32)
        return slots[self.records["tag"][slots] & STORED != 0] if self.counters.free else slots

    def probabilities(self, slots: Ids) -> NDArray[np.float64]:
        native, out = self.native, np.zeros(len(slots), np.float64)
        if self.fade is not None:
            fading.prepare_faded.run(native)
        if self.own_mass and self.lacks_mass():
            return out
        is_ranked = self.settings.mass_source == layout.RANK_POWER
        if native.drawable and (self.settings.has_plan or is_ranked or self.scheme.revisit):
            native.hooks.enable(plans.probabilities_of)
            plans.read_probabilities.run(native, slots, out)
        elif native.mass.top > 0:
            out = self._masses[slots] / native.mass.top
        elif native.drawable:
            out = (self.records["tag"][slots] & DRAWABLE != 0) / native.drawable
        return out

    def lacks_mass(self) -> bool:
        """Whether a draw would go by masses that are all 0, although some priority is not."""
        native = self.native
        if native.positive or native.fade.positive:
            return False
        goes_by_mass = not native.plan.window and native.plan.uniform_share < 1
        return goes_by_mass and bool(self.records["priority"][self.slots_with(DRAWABLE)].any())

    def refuse_draw(self, status: int, n: int) -> NoReturn:
        """Say why a kernel could not draw n items."""
        native, episodes = self.native, self.episodes
        if status == layout.NO_MEMORY:
            raise MemoryError
        if status == layout.UNDERFLOW:
            raise ValueError(
                'under normalize="buffer" this batch\'s weights underflow, because the least '
                "likely stored item is so much less likely than the drawn ones: use set_scheme "
                'with normalize="batch", or with a longer half-life if items fade'
            )
        if not native.size:
            raise ValueError("cannot sample from an empty buffer: add items first")
        if native.drawable >= native.min_size:
            possible = np.count_nonzero(self.probabilities(self.slots_with(DRAWABLE)))
            raise ValueError(
                f"cannot draw {n:,} distinct items without replacement: only {possible:,} can be "
                "drawn; ask for fewer, or use draw='iid'"
            )
        fix = "add more first"
        if native.spent.count:
            fix = f"{native.spent.count:,} have had their max_replays, so add more first"
        if episodes is not None and episodes.holds_steps_back:
            across = "" if episodes.across else ", or go on over their ends with across=True"
            fix = (
                f"a step must start a run of horizon={episodes.horizon:,} steps, with "
                f"before={episodes.before:,} behind it. Add more, or for short episodes lower "
                f"those{across}"
            )
        raise ValueError(
            f"cannot sample yet: {native.drawable:,} of {native.size:,} stored items can be drawn, "
            f"and min_size is {native.min_size:,}; {fix}"
        )

    def columns(self, slots: Ids) -> dict[str, NDArray[Any]]:
        records = self.records.take(slots)
        columns = {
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
        if self.settings.draw == layout.REWEIGHTED:
            columns["scheme_probability"] = columns["probability"]
            columns["probability"] = columns["drawable"] / max(self.native.drawable, 1)
        if self.native.pinned:
            columns["pinned"] = records["tag"] & PINNED != 0
        if self._visits is not None:
            columns["since_draw"] = self.counters.steps - self._visits[slots]
        if self.native.fade.by_samples:
            columns["sample_age"] = self.counters.steps - self._births[slots].astype(np.int64)
        return columns | {name: values[slots] for name, values in self.signals.items()}
