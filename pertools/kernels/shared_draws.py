"""A large batch, drawn, copied and weighted by threads, with the result of one thread."""

from pertools.kernels.draws import count_replays, draw_chunk, write_weights
from pertools.kernels.rows import Rows, copy_rows
from pertools.kernels.sharing import join_helpers, start_helpers, take_turn
from pertools.kernels.state import State
from pertools.native.compile import hook
from pertools.native.memory import CHUNK
from pertools.native.structs import Float32s, Floats, Ints, address_of, part, pointer_at

_rows_at = pointer_at(Rows)


@hook
def draw_in_threads(state: State, rows: Rows, slots: Ints, probabilities: Floats) -> None:
    """`choose_slots` and `gather`, for draws without a plan from enough items."""
    if len(state.fade.records):
        state.hooks.faded_total(state)
    shared, routine = state.shared_draw, address_of(state.hooks.draw_in_turns)
    shared.rows, shared.slots, shared.probabilities = address_of(rows), slots, probabilities
    start_helpers(state.sharing, routine, address_of(state), len(slots) // rows.shared_draws)
    join_helpers(state.sharing, state.hooks.draw_in_turns(state), len(slots))
    state.count.random += len(slots)


@hook
def draw_in_turns(state: State) -> int:
    """Draw and copy chunks until none is left, and return how many places. Threads start here."""
    shared, drawn = state.shared_draw, 0
    rows, slots = _rows_at(shared.rows), shared.slots
    while True:
        first = take_turn(state.sharing, CHUNK)
        if first >= len(slots):
            return drawn
        count = draw_chunk(state, slots, shared.probabilities, first)
        if rows.extent:
            copy_rows(rows, part(slots, 0, first + count), first)
        drawn += count


@hook
def weigh_in_threads(
    state: State,
    slots: Ints,
    weights: Float32s,
    probabilities: Floats,
    reference: float,
    beta: float,
) -> None:
    """`write_weights`, beside `count_replays`. A slot may recur, so one thread counts."""
    shared, n = state.shared_draw, len(slots)
    shared.weights, shared.probabilities = weights, probabilities
    shared.reference, shared.beta = reference, beta
    start_helpers(state.sharing, address_of(state.hooks.weigh_in_turns), address_of(state), 1)
    count_replays(state, slots)
    join_helpers(state.sharing, n + state.hooks.weigh_in_turns(state), 2 * n)


@hook
def weigh_in_turns(state: State) -> int:
    """Weigh chunks until none is left, and return how many places. Threads start here."""
    shared, weighed = state.shared_draw, 0
    while True:
        first = take_turn(state.sharing, CHUNK)
        count = min(len(shared.weights) - first, CHUNK)
        if count <= 0:
            return weighed
        chances = part(shared.probabilities, first, count)
        write_weights(part(shared.weights, first, count), chances, shared.reference, shared.beta)
        weighed += count
