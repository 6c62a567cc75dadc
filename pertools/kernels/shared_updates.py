"""A very large update, shared among threads by ranges of slots, with the result of one thread.

Each range goes through a copy of the state, whose sum tree ends below where ranges would meet.
The copies share the arrays, and keep counters of their own. Only `mass` may follow the priorities.
"""

import ctypes

from pertools.kernels.sharing import join_helpers, start_helpers, take_turn
from pertools.kernels.state import State
from pertools.kernels.trees import Tree, repair
from pertools.kernels.updates import prefetch_record, write_errors
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, copy_bytes, scratch_floats, scratch_ints
from pertools.native.structs import Floats, Ints, address_of, bytes_at, floats_at, part, pointer_at
from pertools.native.vectors import FAN

STATE_BYTES = ctypes.sizeof(State)
_state_at = pointer_at(State)


@hook
def update_in_threads(state: State, ids: Ints, errors: Floats) -> None:
    """`write_errors`, for a scheme without methods of its own."""
    shared, counters, depth = state.shared_update, state.count, _own_depth(state.mass)
    ranges, node_bits = state.sharing.threads, 3 * (depth - 1)
    shared.ids, shared.errors = ids, errors
    shared.width = ((counters.used // ranges >> node_bits) + 1) << node_bits
    for turn in range(ranges):
        own = _copy_for(state, turn)
        copy_bytes(bytes_at(address_of(own), STATE_BYTES), bytes_at(address_of(state), STATE_BYTES))
        own.mass.depth, own.positive, own.count.stale_updates = depth, 0, 0
    routine = address_of(state.hooks.update_in_turns)
    start_helpers(state.sharing, routine, address_of(state), ranges)
    join_helpers(state.sharing, state.hooks.update_in_turns(state), ranges)
    for turn in range(ranges):
        own = _copy_for(state, turn)
        state.positive += own.positive
        state.tracker_has_masses &= own.tracker_has_masses
        counters.stale_updates += own.count.stale_updates
        counters.max_seen = max(counters.max_seen, own.count.max_seen)
    leaves = part(scratch_ints(), 0, len(state.mass.levels[depth - 1]) // FAN)
    for i in range(len(leaves)):  # One leaf below each node that the copies left out will do.
        leaves[i] = i << 3 * depth
    repair(state.mass, leaves)


@hook
def update_in_turns(state: State) -> int:
    """Update ranges until none is left, and return how many. Threads start here."""
    shared, ranges, done = state.shared_update, state.sharing.threads, 0
    while True:
        turn = take_turn(state.sharing, 1)
        if turn >= ranges:
            return done
        # An id of an item that has left may name any slot, so the last range has no end.
        low = turn * shared.width
        high = low + shared.width if turn + 1 < ranges else state.capacity
        for first in range(0, len(shared.ids), CHUNK):
            count = min(len(shared.ids) - first, CHUNK)
            ids, errors = part(shared.ids, first, count), part(shared.errors, first, count)
            _update_range(_copy_for(state, turn), ids, errors, low, high)
        done += 1


@kernel
def _update_range(state: State, ids: Ints, errors: Floats, low: int, high: int) -> None:
    """Of a chunk of ids, update those whose slots are from `low` to below `high`."""
    mask, count, none = (1 << state.slot_bits) - 1, 0, floats_at(0, 0)
    for i in range(len(ids)):
        count += (ids[i] & mask >= low) & (ids[i] & mask < high)
    if 0 < count < len(ids):  # A stratified batch is in the order of its slots, so this is rare.
        own_ids, own_errors, count = scratch_ints(), scratch_floats(), 0
        for i in range(len(ids)):
            own_ids[count], own_errors[count] = ids[i], errors[i]
            count += (ids[i] & mask >= low) & (ids[i] & mask < high)
        ids, errors = own_ids, own_errors
    for i in range(count):
        prefetch_record(state, ids[i])
    write_errors(state, part(ids, 0, count), errors, none, none)


@kernel
def _own_depth(tree: Tree) -> int:
    """Above so many levels, `repair` may sum a whole level, and so write to others' ranges."""
    depth = 1
    while len(tree.levels[depth - 1]) > CHUNK * FAN:
        depth += 1
    return depth


@kernel
def _copy_for(state: State, turn: int) -> State:
    return _state_at(address_of(part(state.shared_update.copies, turn * STATE_BYTES, STATE_BYTES)))
