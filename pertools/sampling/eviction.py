"""What `evict`, `admit` and `max_replays` need in the kernels' state, and what they refuse."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import bounds, eviction, slots, spending
from pertools.kernels.state import DRAWABLE, LOWEST, OLDEST, PINNED, RANDOM, SPENT, STORED, State
from pertools.kernels.trees import MIN
from pertools.native.memory import Arena
from pertools.sampling.arguments import Ids
from pertools.sampling.episodes import Episodes
from pertools.sampling.history import SamplerHistory
from pertools.schemes import Scheme
from pertools.schemes.base import ADMISSIONS, EVICTIONS, TURNOVER_KEYWORDS


def needed_orders(scheme: Scheme, history: SamplerHistory, extras: set[str]) -> set[str]:
    """`extras`, with those that eviction needs. "queue" says that items may leave out of turn."""
    if (history.records["tag"] & PINNED).any():
        extras = extras | {"unpinned"}
    is_ring = scheme.evict == "oldest" and history.counters["in_ring"] and not scheme.max_replays
    return extras if is_ring and "unpinned" not in extras else extras | {"queue"}


def prepare_eviction(
    native: State, arena: Arena, scheme: Scheme, history: SamplerHistory, extras: set[str]
) -> None:
    """Allocate the order in which items are evicted, and enable the hooks that keep it."""
    order, capacity = native.eviction, native.capacity
    order.rule, order.admit = EVICTIONS.index(scheme.evict), ADMISSIONS.index(scheme.admit)
    if order.admit:
        if native.links.length:
            raise ValueError(
                f'admit="{scheme.admit}" does not combine with linked steps, since a declined step '
                "would break its episode: use a buffer without episodes=, under a scheme that has "
                "never spread priorities. A writer's n-step items and sequences need neither"
            )
        native.hooks.enable(slots.contest)
    if order.rule == RANDOM:
        native.hooks.enable(eviction.choose_victims, eviction.random_victim)
    if order.rule == LOWEST:
        order.lowest.allocate_with_leaves(arena, MIN, -(-capacity >> bounds.BLOCK_BITS))
        native.hooks.enable(eviction.choose_victims, bounds.widen_bounds, bounds.find_extreme)
        native.hooks.enable(bounds.anticipate_lowest)
    elif "unpinned" in extras:
        order.unpinned.allocate(arena, capacity, STORED, without=PINNED)
        native.hooks.enable(eviction.choose_victims)
    elif order.rule == OLDEST and "queue" in extras:
        queue, stored = arena.allocate(order.queue, capacity + 1), np.flatnonzero(history.serials)
        ring = np.append(stored[np.argsort(history.serials[stored], kind="stable")], capacity)
        queue["older"][ring], queue["newer"][ring] = np.roll(ring, 1), np.roll(ring, -1)


class SpentItems:
    """The items that have had their `max_replays`. The kernels find them as the state is built."""

    def __init__(self, native: State, arena: Arena, max_replays: int) -> None:
        self._native = native.spent
        self._native.max_replays = max_replays
        self._slots = arena.allocate(self._native.slots, native.capacity)
        self._flags = arena.allocate(self._native.flags, native.capacity)
        native.hooks.enable(spending.spend, spending.unspend, spending.drop_spent)

    def among(self, slots: Ids) -> NDArray[np.bool_]:
        return self._flags[slots] != 0

    def undone(self, history: SamplerHistory) -> SamplerHistory:
        """The history as it would be under another scheme, with the order in which they leave."""
        slots = self._slots[: self._native.count].copy()
        records, links = history.records.copy(), history.links
        records["tag"][slots] |= self._flags[slots] & DRAWABLE
        if links is not None:
            links = links.copy()
            links["held"] &= ~np.uint8(SPENT)
        return replace(history, records=records, links=links, spent=slots)

    def restore_order(self, history: SamplerHistory) -> None:
        """It decides which slots the next items get."""
        slots = self._slots[: self._native.count]
        if history.spent is not None and np.array_equal(np.sort(history.spent), slots):
            slots[:] = history.spent


def check_no_turnover(scheme: Scheme) -> None:
    """For a state from before these keywords, in which such a name was the scheme's own."""
    for name in TURNOVER_KEYWORDS:
        if getattr(scheme, name) != getattr(Scheme, name):
            raise ValueError(
                f"this was saved before {name} became a keyword of every scheme: rename "
                f"{type(scheme).__name__}'s {name} to own_{name}, and load it again"
            )


def crowds_out(scheme: Scheme, episodes: Episodes | None) -> bool:
    return scheme.evict == "lowest" and episodes is not None and episodes.holds_steps_back


def check_eviction(scheme: Scheme, episodes: Episodes | None) -> None:
    if crowds_out(scheme, episodes):
        raise ValueError(
            f'{episodes!r} does not combine with evict="lowest": a step that cannot be drawn keeps '
            "its first priority, so such steps crowd out all others. Use Episodes() and a window's "
            'mask, or a scheme with evict="oldest", to which set_scheme(...) can change'
        )
