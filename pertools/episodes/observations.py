"""Which fields describe what follows a step, and whether two steps' observations meet."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage import Field
from pertools.storage.device import indexable
from pertools.storage.streams import CHUNK_BYTES
from pertools.support.arrays import is_tensor

_OBSERVATION = "(?:o|ob|obs|observations?|s|states?)"
_NEXT_OBSERVATION = re.compile(f"^next$|(^|_|next){_OBSERVATION}($|_)")


def _snake_case(key: Any) -> str:
    return re.sub("(?<=[a-z])(?=Next)", "_", str(key)).lower()


def next_fields(keys: Iterable[Any], *, by_guess: bool = True) -> dict[Any, Any]:
    """The keys that hold the next step's value of something, each with this step's key or None.

    Those are the next observation, and a `next_X`, `X_next` or `X_tp1` with an `X` beside it.
    `by_guess` also takes an `obs2` or `new_obs`, where no name says "next" of the observation.
    """
    names = {_snake_case(key): key for key in keys}
    found = {}
    for name, key in names.items():
        stem = re.sub("^next_?|_(next|tp1)$", "", name)
        present = names.get(stem, names.get(f"{stem}_t"))
        is_observation = re.fullmatch(_OBSERVATION, stem) or (
            name.startswith("next") and _NEXT_OBSERVATION.search(name)
        )
        if stem != name and (present is not None or is_observation):
            found[key] = present
    # Beside a `next_obs`, an `obs2` would be a second camera.
    if by_guess and not any(_NEXT_OBSERVATION.search(_snake_case(key)) for key in found):
        for name, key in names.items():
            stem = re.sub("^new_|(_?2|_prime|_new|_)$", "", name)
            if stem != name and stem in names and re.fullmatch(_OBSERVATION, stem):
                found[key] = names[stem]
    return found


def observation_pairs(names: Sequence[str]) -> list[tuple[int, int]]:
    """The index of each leaf of the observation, with that of the same leaf of the next one."""
    keys = dict.fromkeys(name.partition(".")[0] for name in names)
    later = next_fields(keys)
    indices = {name: i for i, name in enumerate(names)}
    # Beside an observation, a "state" is often a recurrent one, which need not go on.
    for word in ("(o|ob|obs|observations?)", "(s|states?)"):
        # `next_observation` goes with `obs` if it has no namesake.
        spare = [k for k in later if not later[k] and re.fullmatch(f"next_?{word}", k.lower())]
        pairs = []
        for i, name in enumerate(names):
            key = name.partition(".")[0]
            if re.fullmatch(f"{word}(_t)?", key.lower()):
                # TorchRL and LeRobot nest the next step under "next".
                paths = [f"next.{key}", *(k for k in later if later[k] == key), *spare]
                found = [path + name.removeprefix(key) for path in paths]
                pairs += [(i, indices[path]) for path in found if path in indices][:1]
        if pairs:
            return pairs
    return []


def are_comparable(one: Field, other: Field) -> bool:
    kinds = {"numbers" if field.is_numeric else field.kind for field in (one, other)}
    return one.shape == other.shape and one.size > 0 and kinds in ({"numbers"}, {"text"})


def differ(earlier: Any, later: Any, *dtypes: np.dtype[Any]) -> NDArray[np.bool_]:
    """Which rows differ in the narrowest of their own dtypes and these. NaN equals NaN."""
    step = max(CHUNK_BYTES * len(later) // max(later.nbytes, 1), 1)
    if len(later) > step:
        parts = [slice(start, start + step) for start in range(0, len(later), step)]
        return np.concatenate([differ(earlier[rows], later[rows], *dtypes) for rows in parts])
    if is_tensor(later):
        dtype = min(earlier.dtype, later.dtype, key=lambda d: (d.itemsize, not d.is_floating_point))
        earlier, later = indexable(earlier.to(dtype)), indexable(later.to(dtype))
    elif len(kinds := {earlier.dtype, later.dtype, *dtypes}) > 1 and not later.dtype.hasobject:
        dtype = min(kinds, key=lambda d: (d.itemsize, d.kind != "f", d.kind))
        with np.errstate(all="ignore"):
            earlier, later = earlier.astype(dtype, copy=False), later.astype(dtype, copy=False)
    unequal = earlier != later
    if not unequal.any():
        return np.zeros(len(later), bool)
    unequal &= (earlier == earlier) | (later == later)
    rows = unequal.reshape(len(later), -1).any(1)
    return rows.numpy(force=True) if is_tensor(rows) else rows
