"""An update that also lifts the steps before an item in its episode."""

from pertools.kernels.compile import Hook
from pertools.kernels.ledger import refresh, slot_of
from pertools.kernels.memory import address_of, prefetch
from pertools.kernels.state import CHUNK, state_at


@Hook
def spread(state_address: int, _: int, __: int) -> int:
    """Follow up the update in `state.ids`, `state.errors` and `state.priorities`."""
    state = state_at(state_address)
    records, follows, shift, ids = state.records, state.follows, state.slot_bits, state.ids
    factors, changed, lifted = state.spread, state.changed, 0
    masses, mask = address_of(state.mass.levels[0]), (1 << shift) - 1
    for i in range(-16, len(ids)):
        if i + 16 < len(ids):  # Steps of one episode are usually in neighbouring slots.
            ahead = ids[i + 16] & mask
            prefetch(address_of(follows) + 8 * ahead)
            prefetch(address_of(follows) + 8 * (ahead - 4))
            for back in range(1, 6, 2):
                prefetch(address_of(records) + 32 * (ahead - back))
        slot = slot_of(records, shift, ids[i]) if i >= 0 else -1
        if slot < 0 or records[slot].error != state.errors[i]:  # Gone, or a later duplicate won.
            continue
        for back in range(len(factors)):
            slot = slot_of(records, shift, follows[slot])
            if slot < 0:
                break
            old, floor = records[slot].priority, factors[back] * state.priorities[i]
            records[slot].priority = max(old, floor)
            changed[lifted], state.values[lifted] = slot, 0.0
            prefetch(masses + 8 * slot * (floor > old))
            lifted += floor > old
            if lifted == CHUNK:
                refresh(state, lifted)
                lifted = 0
    refresh(state, lifted)
    return 0
