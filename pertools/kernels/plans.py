"""Batches that are more than independent draws by mass, and any item's exact probability."""

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.draws import quantiles, slots_at_quantiles, slots_by_mass, uniform
from pertools.kernels.memory import Span, address_of, call_hook, floats_at, ints_at, part
from pertools.kernels.state import (
    BY_BUFFER,
    CHUNK,
    DRAWABLE,
    RANK_POWER,
    TAKEN,
    TOO_FEW,
    WITHOUT_REPLACEMENT,
    State,
    state_at,
)
from pertools.kernels.trees import find, repair

SPARE_PER_DRAW = 6  # int64 of `state.spare` that a draw without replacement needs


@kernel
def _nth_newest(state: State, nth: int) -> int:
    state.work[0] = nth
    call_hook(state.hooks.select, address_of(state.recency), address_of(state.work), 1)
    return state.work[0]


@kernel
def _window(state: State) -> int:
    """How many items a uniform draw chooses from."""
    return state.window if 0 < state.window < state.drawable else state.drawable


@kernel
def _uniform_share(state: State) -> float:
    return 1.0 if state.window or state.mass.top == 0 else state.uniform_share


@kernel
def _to_leaves(state: State, slots: Span, count: int) -> None:
    if state.law == RANK_POWER:
        call_hook(state.hooks.rank_of, address_of(state.ranks), address_of(slots), count)


@Hook
def chances(state_address: int, slots_address: int, count: int) -> int:
    """For up to CHUNK slots, the chance that a random place in a batch holds each.

    They go to `state.values`.
    """
    state, slots = state_at(state_address), ints_at(slots_address, count)
    values, leaves = state.values, state.work
    share, window, n = _uniform_share(state), _window(state), state.count.batch_size
    newest = _nth_newest(state, 0) if state.with_newest else -1
    narrow = window < state.drawable
    oldest_serial = state.serials[_nth_newest(state, window - 1)] if narrow else 0.0
    for i in range(count):
        values[i], leaves[i] = share / window, slots[i]
    if share < 1:
        _to_leaves(state, leaves, count)
        masses, total = state.mass.levels[0], state.mass.top
        for i in range(count):
            values[i] += (1 - share) * masses[leaves[i]] / total
    if narrow:
        for i in range(count):
            values[i] *= state.serials[slots[i]] >= oldest_serial
    if newest >= 0:
        for i in range(count):
            values[i] = ((n - 1) * values[i] + (slots[i] == newest)) / n
    if state.drawable < state.size:
        for i in range(count):
            values[i] *= state.records[slots[i]].tag & DRAWABLE != 0
    return 0


@kernel
def _least_probability(state: State) -> float:
    """The smallest probability above 0 of any item."""
    share, n = _uniform_share(state), state.count.batch_size
    least, zeros = state.least_mass.top, state.drawable - state.positive
    of_newest = 1.0
    if state.with_newest:
        leaf = part(state.changed, 0, 1)
        leaf[0] = _nth_newest(state, 0)
        call_hook(state.hooks.chances, address_of(state), address_of(leaf), 1)
        of_newest = state.values[0]
        if n == 1 or _window(state) == 1:
            return of_newest
        if share < 1:  # Look at the others with the newest item out of the way.
            _to_leaves(state, leaf, 1)
            masses = state.mass.levels[0]
            mass, masses[leaf[0]] = masses[leaf[0]], 0.0
            repair(state.least_mass, leaf, 1, state.work)
            least, zeros = state.least_mass.top, zeros - (mass == 0)
            masses[leaf[0]] = mass
            repair(state.least_mass, leaf, 1, state.work)
    probability = share / _window(state)
    if share < 1 and (share == 0 or zeros == 0):
        probability += (1 - share) * least / state.mass.top
    probability *= (n - state.with_newest) / n
    return probability if 0 < probability < of_newest else of_newest


@kernel
def _uniform_slots(state: State, slots: Span, count: int) -> None:
    """The slots at the quantiles in `state.values`, within the window if there is one."""
    window = _window(state)
    if window == state.drawable:
        slots_at_quantiles(state, slots, count)
        return
    for i in range(count):
        slots[i] = min(int(state.values[i] * window), window - 1)
    call_hook(state.hooks.select, address_of(state.recency), address_of(slots), count)


@kernel
def _with_replacement(state: State, wanted: int) -> None:
    share, values = _uniform_share(state), state.values
    for first in range(0, wanted, CHUNK):
        count = min(wanted - first, CHUNK)
        slots, saved = part(state.ids, first, count), part(state.probabilities, first, count)
        quantiles(state, first, count, wanted)
        if share == 1:
            _uniform_slots(state, slots, count)
            continue
        # The quantiles below `share` draw uniformly, and the others by mass.
        for i in range(count):
            saved[i], values[i] = values[i], max(values[i] - share, 0.0) / (1 - share)
        slots_by_mass(state, slots, floats_at(address_of(state.changed), count), count)
        for i in range(count):
            if saved[i] < share:
                values[0] = saved[i] / share
                _uniform_slots(state, part(slots, i, 1), 1)


@kernel
def _shuffled_cell(table: Span, position: int) -> int:
    """Where a hash table keeps what a shuffle, begun but never written out, has at `position`."""
    cells = len(table) >> 1
    cell = int(uniform(position) * cells)
    while table[2 * cell] != 0 and table[2 * cell] != position + 1:
        cell = cell + 1 if cell + 1 < cells else 0
    if table[2 * cell] == 0:
        table[2 * cell + 1] = position
    return 2 * cell


@kernel
def _without_replacement(state: State, wanted: int) -> bool:
    """Each draw leaves the law it came from. One that the other law already gave is passed over.

    So there are at most two turns for each item of the batch.
    """
    ids, records, mass, n = state.ids, state.records, state.mass, len(state.ids)
    table, removed = part(state.spare, 0, 4 * n), part(state.spare, 4 * n, n)
    removed_masses = floats_at(address_of(part(state.spare, 5 * n, n)), n)
    for cell in range(len(table)):
        table[cell] = 0
    share, window, total = _uniform_share(state), _window(state), mass.top
    left, drawn, removals, slot = window, 0, 0, part(state.changed, 0, 1)
    if wanted < n:
        records[ids[wanted]].tag |= TAKEN
    while drawn < wanted:
        even, has_mass = share * left / window, share < 1 and mass.top > 0
        if even == 0 and not has_mass:
            break
        choice, quantile = uniform(state.count.random), uniform(state.count.random + 1)
        state.count.random += 2
        if not has_mass or choice * (even + (1 - share) * mass.top / total) < even:
            position = min(int(quantile * left), left - 1)
            left -= 1
            last = table[_shuffled_cell(table, left) + 1]
            cell = _shuffled_cell(table, position)
            state.values[0] = (table[cell + 1] + 0.5) / window
            table[cell], table[cell + 1] = position + 1, last
            _uniform_slots(state, slot, 1)
        else:
            state.values[0] = quantile * mass.top
            find(mass, state.values, slot, 1, state.work)
            removed[removals], removed_masses[removals] = slot[0], mass.levels[0][slot[0]]
            removals += 1
            mass.levels[0][slot[0]] = 0.0
            repair(mass, slot, 1, state.work)
            if state.law == RANK_POWER:
                call_hook(state.hooks.select, address_of(state.ranks), address_of(slot), 1)
        if not records[slot[0]].tag & TAKEN:
            records[slot[0]].tag |= TAKEN
            ids[drawn] = slot[0]
            drawn += 1
    for i in range(removals):
        mass.levels[0][removed[i]] = removed_masses[i]
    for first in range(0, removals, CHUNK):
        count = min(removals - first, CHUNK)
        repair(mass, part(removed, first, count), count, state.work)
    for i in range(n):
        if i < drawn or i >= wanted:
            records[ids[i]].tag &= ~TAKEN
    return drawn == wanted


@Hook
def draw_planned(state_address: int, _: int, __: int) -> int:
    """Fill `state.ids` with slots, and `state.probabilities`."""
    state = state_at(state_address)
    n, random = len(state.ids), state.count.random
    if state.with_newest:
        state.ids[n - 1] = _nth_newest(state, 0)
    if state.draw != WITHOUT_REPLACEMENT:
        _with_replacement(state, n - state.with_newest)
    elif not _without_replacement(state, n - state.with_newest):
        state.count.random = random
        return TOO_FEW
    state.count.batch_size = n
    for first in range(0, n, CHUNK):
        count = min(n - first, CHUNK)
        slots = address_of(part(state.ids, first, count))
        call_hook(state.hooks.chances, state_address, slots, count)
        for i in range(count):
            state.probabilities[first + i] = state.values[i]
    if state.normalize == BY_BUFFER:
        state.least_probability = _least_probability(state)
    return 0
