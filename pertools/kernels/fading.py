"""Masses that halve with age, at no cost for the items that merely grow older.

Every mass fades by the same factor as time passes, and a common factor cancels. So a leaf holds
mass × 2^(birth / half_life − shift), and the shift is moved when the total leaves a safe range.
It is a whole number, so a move rounds nothing.
"""

import math

from pertools.kernels.masses import write_masses
from pertools.kernels.state import FadeRecord, State
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.power import TINY, power_of_two
from pertools.native.structs import Floats, Ints, address_of, part

# Below the first, a mass of 1e-200 of the largest could underflow.
_LEAST_TOTAL, _LARGEST_TOTAL = 2.0**-320, 2.0**960


@kernel
def _half_lives(state: State, time: float) -> tuple[int, float]:
    """time / half_life as a whole number and a fraction, which loses no digit to a large time."""
    half_life = state.fade.half_life
    rest = time % half_life
    return int((time - rest) / half_life + 0.5), rest / half_life


@hook
def fade_from(state: State, slot: int, birth: float) -> None:
    record, (doublings, fraction) = state.fade.records[slot], _half_lives(state, birth)
    record.birth, record.doublings, record.factor = birth, doublings, math.pow(2.0, fraction)


@kernel
def _leaf(record: FadeRecord, shift: int) -> float:
    exponent = max(min(record.doublings - shift, 2040), -2040)
    half = exponent >> 1  # Two factors, since one alone might not be a float.
    leaf = record.mass * record.factor * power_of_two(half) * power_of_two(exponent - half)
    return leaf if leaf >= TINY else 0.0


@hook
def fade_masses(state: State, slots: Ints, masses: Floats) -> None:
    """Keep these slots' new masses, and turn them into their leaves."""
    fade, records = state.fade, state.fade.records
    for i in range(len(slots)):
        prefetch(address_of(records[slots[i]]))
    shift, positive = fade.shift, fade.positive
    for i in range(len(slots)):
        record = records[slots[i]]
        positive += (masses[i] > 0) - (record.mass > 0)
        record.mass = masses[i]
        masses[i] = _leaf(record, shift)
    fade.positive = positive


@hook
def faded_total(state: State) -> float:
    """The sum of the masses as they are now. The tree is fit to be read only after this call."""
    fade = state.fade
    if fade.positive and not _LEAST_TOTAL <= state.mass.top <= _LARGEST_TOTAL:
        _move_shift(state)
    doublings, fraction = _half_lives(
        state, state.count.steps if fade.by_samples else state.count.added
    )
    return (
        state.mass.top * math.pow(2.0, fade.shift - doublings - fraction) if fade.positive else 0.0
    )


@entry
def prepare_faded(state: State) -> None:
    state.hooks.faded_total(state)


@kernel
def _move_shift(state: State) -> None:
    """Bring the largest leaf near 1. O(N), once in some 900 half-lives."""
    records, used, shift = state.fade.records, state.count.used, -(2**62)
    for slot in range(used):
        if records[slot].mass > 0:
            shift = max(shift, records[slot].doublings + math.frexp(records[slot].mass)[1])
    state.fade.shift, slots, leaves = shift, scratch_ints(), scratch_floats()
    for first in range(0, used, CHUNK):
        count = min(used - first, CHUNK)
        for i in range(count):
            slots[i], leaves[i] = first + i, _leaf(records[first + i], shift)
        write_masses(state, part(slots, 0, count), leaves)
