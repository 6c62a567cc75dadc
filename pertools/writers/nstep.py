"""n-step returns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from pertools.episode_ends import FlagFields
from pertools.storage.fields import Field
from pertools.support.checks import real_number, suggestion, whole_number

MAX_STEPS = 100_000
_OBSERVATION = "(?:o|ob|obs|observations?|s|states?)"


@dataclass(frozen=True)
class NStep:
    """Makes each item reach `n` steps ahead, or to its episode's end if that comes first.

    Over those k steps the reward becomes Σ gamma^i · r_i. The end flags and the fields that
    describe what follows a step (`next_obs`, `obs_next`, `obs_tp1` and the like) come from the last
    step, and all others from the first. A new field `discount` is gamma^k, or 0 if the last step
    terminated, so the target is `reward + discount * value(next_obs)`.

    Args:
        n: The most steps that an item reaches over, from 1 to 100,000.
        gamma: The discount for one step, from 0 to 1.
        reward: The field to add up; by default `"reward"`. It may hold several numbers a step.
        from_last: Further fields to take from the last step; by default none.
    """

    n: int
    gamma: float
    _: KW_ONLY
    reward: str = "reward"
    from_last: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.reward, str):
            raise TypeError(f"reward must be the name of a field, not {self.reward!r}")
        vars(self).update(
            n=whole_number("n", self.n, 1, MAX_STEPS),
            gamma=real_number("gamma", self.gamma, high=1),
            from_last=field_names("from_last", self.from_last),
        )


class Returns:
    """An `NStep` applied to the fields of a step: which leaf comes from where, and the sums."""

    def __init__(self, n_step: NStep, fields: Sequence[Field], flags: FlagFields) -> None:
        names = [field.name for field in fields]
        if n_step.reward not in names:
            raise ValueError(
                f"the step has no field {n_step.reward!r} to add up; name the reward among "
                f"{names} with NStep(..., reward=...)"
            )
        later = next_fields({name.partition(".")[0] for name in names}, n_step.from_last)
        if not later:
            raise ValueError(
                "no field of the step begins with 'next', so there is nothing to bootstrap from; "
                f"name one of {names} with NStep(..., from_last=...)"
            )
        self.reward = names.index(n_step.reward)
        self.from_last = {*leaves_under(later, fields), *flags.leaves}
        dtype = fields[self.reward].dtype
        if dtype.kind not in "fiub":
            raise TypeError(f"field {n_step.reward!r} must be real numbers, not {dtype}")
        self.dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(float)
        self.powers = n_step.gamma ** np.arange(n_step.n + 1)
        self.discounts = self.powers.astype(self.dtype)

    def total(self, rewards: Any) -> Any:
        """The discounted sums of rewards whose first axis is time."""
        total = self.powers[: len(rewards)].dot(rewards.reshape(len(rewards), -1))
        return total.astype(self.dtype).reshape(rewards.shape[1:])


def next_fields(keys: Iterable[Any], named: tuple[str, ...] = ()) -> list[Any]:
    """The fields that describe what follows a step, such as `next_obs`, and the `named` ones."""
    names = {key: re.sub("(?<=[a-z])(?=Next)", "_", str(key)).lower() for key in keys}
    present, found = set(names.values()), []
    for key, name in names.items():
        # `goal_next` needs a `goal` beside it, or `time_to_next` would count.
        stem = re.sub("_(next|tp1)$", "", name)
        paired = present & {stem, f"{stem}_t"} or re.fullmatch(_OBSERVATION, stem)
        if name.startswith("next") or (stem != name and paired):
            found.append(key)
    next_obs = re.compile(f"^next$|(^|_|next){_OBSERVATION}($|_)")
    if not named and not any(next_obs.search(names[key]) for key in found):
        # Beside a `next_obs`, an `obs2` would be a second camera.
        for key, name in names.items():
            stem = re.sub("^new_|(_?2|_prime|_new|_)$", "", name)
            if stem != name and stem in present and re.fullmatch(_OBSERVATION, stem):
                found.append(key)
    return [*found, *named]


def leaves_under(names: Iterable[str], fields: Sequence[Field]) -> list[int]:
    """The places of the leaves at or below these names: `obs.image` is below `obs`."""
    leaves = []
    for name in names:
        found = [i for i, field in enumerate(fields) if f"{field.name}.".startswith(f"{name}.")]
        if not found:
            known = (field.name for field in fields)
            raise ValueError(f"the step has no field {name!r}: {suggestion(name, known)}")
        leaves += found
    return leaves


def field_names(setting: str, names: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    listed = (names,) if isinstance(names, str) else names
    if not isinstance(listed, tuple | list) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{setting} must be names of fields, such as ('hidden',), not {names!r}")
    return tuple(listed)
