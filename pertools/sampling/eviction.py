"""What a scheme's `evict` needs in the kernels' state, and what it does not combine with."""

from pertools.kernels import bounds, eviction
from pertools.kernels.state import LOWEST, OLDEST, PINNED, STORED, State
from pertools.kernels.trees import MIN
from pertools.native.memory import Arena
from pertools.sampling.episodes import Episodes
from pertools.schemes import Scheme


def prepare_eviction(native: State, arena: Arena, scheme: Scheme, *, out_of_turn: bool) -> None:
    """Allocate the order in which items are evicted, and enable the hooks that keep it."""
    order, capacity = native.eviction, native.capacity
    order.rule = LOWEST if scheme.evict == "lowest" else OLDEST
    if order.rule == LOWEST:
        order.lowest.allocate_with_leaves(arena, MIN, -(-capacity >> bounds.BLOCK_BITS))
        native.hooks.enable(eviction.choose_victims, bounds.widen_bounds, bounds.find_extreme)
    elif out_of_turn:
        order.unpinned.allocate(arena, capacity, STORED, without=PINNED)


def crowds_out(scheme: Scheme, episodes: Episodes | None) -> bool:
    return scheme.evict == "lowest" and episodes is not None and episodes.holds_steps_back


def check_eviction(scheme: Scheme, episodes: Episodes | None) -> None:
    if crowds_out(scheme, episodes):
        raise ValueError(
            f'{episodes!r} does not combine with evict="lowest": a step that cannot be drawn keeps '
            "its first priority, so such steps crowd out all others. Use Episodes() and a window's "
            'mask, or a scheme with evict="oldest", to which set_scheme(...) can change'
        )
