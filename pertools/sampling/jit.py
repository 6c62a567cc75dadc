"""`SumTree` and `Sampler` inside a user's `@numba.njit` function.

Each method converts and checks its arguments, and calls the kernel that Python's calls. It does
so under a spin lock, so that the threads of a `prange` may share one.
"""

import hashlib
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import (
    overload,
    overload_attribute,
    overload_method,
    register_jitable,
    typeof_impl,
)

from pertools.kernels.slots import add_item
from pertools.kernels.state import DECLINED, NO_MEMORY, UNDERFLOW, Handle, state_of
from pertools.kernels.sum_tree import Forest, search, write_values
from pertools.kernels.trees import MAX_MASS
from pertools.kernels.updates import all_within, are_valid, update_items
from pertools.native.compile import fingerprint
from pertools.native.handles import HandleType, release_lock, span_over, struct_of, take_lock
from pertools.native.memory import scratch_floats, scratch_ints
from pertools.native.structs import Float32s, Floats, Ints, address_of, floats_at, part
from pertools.sampling.sampler import Draw, Placement, Sampler
from pertools.sampling.sum_tree import SumTree
from pertools.schemes.base import MAX_EXPONENT

_ints, _floats, _float32s = map(span_over, (Ints, Floats, Float32s))
_NUMBERS = types.Integer | types.Float | types.Boolean


class SumTreeType(HandleType):
    layout = Forest


class SamplerType(HandleType):
    layout = Handle


class AdmittingSamplerType(SamplerType):
    """Under an `admit` rule, where `add` may return None."""


@cache
def _type(kind: type[HandleType]) -> HandleType:
    source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    return kind(f"{kind.__name__.removesuffix('Type')}_{fingerprint()}{source}")


typeof_impl.register(SumTree)(lambda tree, context: _type(SumTreeType))


@typeof_impl.register(Sampler)
def _type_of_sampler(sampler: Sampler, context: Any) -> HandleType:
    return _type(SamplerType if sampler.scheme.admit == "always" else AdmittingSamplerType)


def _array(values: Any, dtype: Any) -> Any:
    """One number, a list or an array, as a contiguous array of `dtype`. Only compiled."""


@overload(_array)
def _array_for(values: Any, dtype: Any) -> Any:
    element, whole = getattr(values, "dtype", values), dtype.dtype == types.int64
    message = f"expected {'integers' if whole else 'real numbers'}, not {element}"

    def refuse(values: Any, dtype: Any) -> Any:
        if len(message):  # Always, but Numba needs a path that returns.
            raise ValueError(message)
        return np.zeros(0, dtype)

    def keep(values: Any, dtype: Any) -> Any:
        return values

    def convert(values: Any, dtype: Any) -> Any:
        return np.ascontiguousarray(np.asarray(values)).astype(dtype)

    if not isinstance(element, types.Integer if whole else _NUMBERS):
        return refuse
    is_plain = isinstance(values, types.Array) and values.layout == "C" and values.ndim > 0
    return keep if is_plain and element == dtype.dtype else convert


@register_jitable
def _check_one_each(keys: Any, values: Any) -> None:
    n = keys.size
    if values.size != n or len(keys) != n or len(values) != n:
        raise ValueError("there must be one number for each index or id, in the shape (n,)")


# SumTree

overload_attribute(SumTreeType, "capacity")(lambda tree: lambda tree: struct_of(tree).capacity)
overload_attribute(SumTreeType, "total")(lambda tree: lambda tree: struct_of(tree).sum.top)
overload_attribute(SumTreeType, "max")(lambda tree: lambda tree: struct_of(tree).max.top)
overload_attribute(SumTreeType, "min")(lambda tree: lambda tree: struct_of(tree).min.top or np.inf)


@register_jitable
def _check_indices(forest: Forest, indices: Ints) -> None:
    for i in range(len(indices)):
        if not 0 <= indices[i] < forest.capacity:
            raise ValueError("an index is outside the tree, which has 0 to capacity - 1")


@register_jitable
def _set(forest: Forest, indices: Ints, values: Floats) -> None:
    _check_indices(forest, indices)
    if not all_within(values, 0.0, MAX_MASS):
        raise ValueError("values must be finite, and from 0 to 1e290")
    take_lock(forest.busy)
    write_values(forest, indices, values)
    release_lock(forest.busy)


@register_jitable
def _set_arrays(tree: Any, indices: Any, values: Any) -> None:
    _check_one_each(indices, values)
    _set(struct_of(tree), _ints(indices), _floats(values))


@overload_method(SumTreeType, "set")
def _set_for(tree: Any, indices: Any, values: Any) -> Any:
    def set_one(tree: Any, indices: Any, values: Any) -> None:
        index, value = part(scratch_ints(), 0, 1), part(scratch_floats(), 0, 1)
        index[0], value[0] = indices, values
        _set(struct_of(tree), index, value)

    def set_many(tree: Any, indices: Any, values: Any) -> None:
        _set_arrays(tree, _array(indices, np.int64), _array(values, np.float64))

    is_one = isinstance(indices, types.Integer) and isinstance(values, _NUMBERS)
    return set_one if is_one else set_many


@register_jitable
def _get_arrays(tree: Any, indices: Any, out: Any) -> Any:
    forest, some, values = struct_of(tree), _ints(indices), _floats(out)
    _check_indices(forest, some)
    for i in range(len(some)):
        values[i] = forest.sum.levels[0][some[i]]
    return out


@overload_method(SumTreeType, "get")
def _get_for(tree: Any, indices: Any) -> Any:
    def get_one(tree: Any, indices: Any) -> Any:
        index = part(scratch_ints(), 0, 1)
        index[0] = indices
        _check_indices(struct_of(tree), index)
        return struct_of(tree).sum.levels[0][index[0]]

    def get_many(tree: Any, indices: Any) -> Any:
        checked = _array(indices, np.int64)
        return _get_arrays(tree, checked, np.empty(checked.shape, np.float64))

    return get_one if isinstance(indices, types.Integer) else get_many


@register_jitable
def _find(forest: Forest, prefix_sums: Floats, out: Ints) -> None:
    take_lock(forest.busy)
    is_empty = len(out) > 0 and forest.sum.top == 0
    are_within = all_within(prefix_sums, 0.0, forest.sum.top)
    if are_within and not is_empty:
        search(forest, prefix_sums, out)
    release_lock(forest.busy)
    if is_empty:
        raise ValueError("cannot search an empty tree: set a positive value first")
    if not are_within:
        raise ValueError("prefix_sums must be from 0 to the total")


@register_jitable
def _find_arrays(tree: Any, prefix_sums: Any, out: Any) -> Any:
    _find(struct_of(tree), _floats(prefix_sums), _ints(out))
    return out


@overload_method(SumTreeType, "find")
def _find_for(tree: Any, prefix_sums: Any) -> Any:
    def find_one(tree: Any, prefix_sums: Any) -> Any:
        target, found = part(scratch_floats(), 0, 1), part(scratch_ints(), 0, 1)
        target[0] = prefix_sums
        _find(struct_of(tree), target, found)
        return found[0]

    def find_many(tree: Any, prefix_sums: Any) -> Any:
        targets = _array(prefix_sums, np.float64)
        return _find_arrays(tree, targets, np.empty(targets.shape, np.int64))

    return find_one if isinstance(prefix_sums, _NUMBERS) else find_many


# Sampler


@register_jitable
def _state(sampler: Any) -> Any:
    """The present state, which Python may have replaced since the sampler was passed."""
    if struct_of(sampler).needs_python:
        raise ValueError(
            "since this sampler was passed to compiled code, it got a recorder or a scheme that "
            "needs Python: call it from Python, or set_scheme back"
        )
    return state_of(address_of(struct_of(sampler)))


@overload(len)
def _len_for(sampler: Any) -> Any:
    def size(sampler: Any) -> int:
        return state_of(address_of(struct_of(sampler))).size

    return size if isinstance(sampler, SamplerType) else None


@register_jitable
def _add(sampler: Any, error: Any) -> int:
    """The new item's id, or DECLINED."""
    handle, state = struct_of(sampler), _state(sampler)
    given = math.nan
    if handle.has_storage:
        raise ValueError("this sampler belongs to a buffer, where a slot needs an item")
    if error is not None:
        given = np.float64(error)
        if not abs(given) <= state.settings.max_error:
            raise ValueError("the error must be finite, and its mass at most 1e290")
    take_lock(handle.busy)
    new_id = add_item(state, given)
    release_lock(handle.busy)
    if new_id < 0 and new_id != DECLINED:
        raise ValueError("every slot is pinned: remove or unpin an item first")
    return new_id


@overload_method(SamplerType, "add")
def _add_for(sampler: Any, error: Any = None) -> Any:
    def add(sampler: Any, error: Any = None) -> Any:
        state = _state(sampler)
        if state.eviction.admit:
            raise ValueError("this sampler has got an admit rule: pass it to compiled code again")
        new_id = _add(sampler, error)
        return Placement(new_id & ((1 << state.slot_bits) - 1), new_id)

    def offer(sampler: Any, error: Any = None) -> Any:
        new_id = _add(sampler, error)
        if new_id == DECLINED:
            return None
        return Placement(new_id & ((1 << _state(sampler).slot_bits) - 1), new_id)

    return offer if isinstance(sampler, AdmittingSamplerType) else add


@register_jitable
def _draw(sampler: Any, ids: Any, weights: Any, probabilities: Any, beta: float) -> None:
    handle, state = struct_of(sampler), _state(sampler)
    slots, chances = _ints(ids), _floats(probabilities)
    take_lock(handle.busy)
    status = state.hooks.choose_slots(state, slots, chances, beta)
    if status == 0:
        state.hooks.finish_draw(state, slots, _float32s(weights), chances, 1.0)
    release_lock(handle.busy)
    if status == NO_MEMORY:
        raise MemoryError
    if status == UNDERFLOW:
        raise ValueError('the weights underflow under normalize="buffer": use normalize="batch"')
    if status:
        raise ValueError("cannot sample yet: too few items can be drawn; add more first")


@overload_method(SamplerType, "sample")
def _sample_for(sampler: Any, n: Any, beta: Any = None) -> Any:
    def sample(sampler: Any, n: Any, beta: Any = None) -> Any:
        size, exponent = int(n), math.nan
        if size != n or not 1 <= size <= 2**40:
            raise ValueError("the batch size must be a whole number from 1 up")
        if beta is not None:
            exponent = np.float64(beta)
            if not 0 <= exponent <= MAX_EXPONENT:
                raise ValueError("beta must be from 0 to 100")
        block = np.empty(4 * size, np.int64)  # One allocation costs less than four.
        slots, ids = block[:size], block[size : 2 * size]
        weights = block[2 * size : 3 * size].view(np.float32)[:size]
        probabilities = block[3 * size :].view(np.float64)
        _draw(sampler, ids, weights, probabilities, exponent)
        mask = (1 << _state(sampler).slot_bits) - 1
        for i in range(size):
            slots[i] = ids[i] & mask
        return Draw(slots, ids, weights, probabilities)

    return sample


@register_jitable
def _update_arrays(sampler: Any, ids: Any, errors: Any) -> None:
    _check_one_each(ids, errors)
    handle, state = struct_of(sampler), _state(sampler)
    none = floats_at(0, 0)
    take_lock(handle.busy)
    status = update_items(state, _ints(ids), _floats(errors), none, none, none)
    release_lock(handle.busy)
    if status:
        if are_valid(state.settings, _floats(errors), none, none, none):
            raise ValueError("an id was never issued; pass ids as add and sample returned them")
        raise ValueError("errors must be finite, and their masses at most 1e290")


@overload_method(SamplerType, "update")
def _update_for(sampler: Any, ids: Any, errors: Any) -> Any:
    def update(sampler: Any, ids: Any, errors: Any) -> None:
        _update_arrays(sampler, _array(ids, np.int64), _array(errors, np.float64))

    return update
