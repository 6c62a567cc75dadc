"""What `evict`, `admit` and `max_replays` need in the kernels' state, and what they refuse."""

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import bounds, eviction, slots, spending
from pertools.kernels.state import LOWEST, PINNED, RANDOM, STORED, State
from pertools.kernels.trees import MIN
from pertools.native.memory import Arena
from pertools.sampling.episodes import Episodes
from pertools.schemes import Scheme
from pertools.schemes.base import ADMISSIONS, EVICTIONS, TURNOVER_KEYWORDS


def prepare_eviction(native: State, arena: Arena, scheme: Scheme, *, out_of_turn: bool) -> None:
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
    elif out_of_turn:
        order.unpinned.allocate(arena, capacity, STORED, without=PINNED)
        native.hooks.enable(eviction.choose_victims)


def prepare_spending(native: State, arena: Arena, max_replays: int) -> NDArray[np.uint8]:
    """Returns the flags that each slot's item had before it was spent, or 0."""
    native.spent.max_replays = max_replays
    native.spent.slots.allocate(arena, native.capacity)
    native.hooks.enable(spending.spend, spending.unspend, spending.drop_spent)
    return arena.allocate(native.spent.flags, native.capacity)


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
