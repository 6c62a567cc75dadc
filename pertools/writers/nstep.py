"""n-step returns."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.episode_ends import FlagFields
from pertools.support.checks import real_number, whole_number
from pertools.writers.window import Indices, Leaves, Window, field_names

MAX_STEPS = 100_000
_OBSERVATION = "(?:o|ob|obs|observations?|s|states?)"


@dataclass(frozen=True)
class NStep:
    """Makes each item reach `n` steps ahead, or to its episode's end if that comes first.

    Over those k steps, the field named by `reward` becomes Σ gamma^i · r_i. The end flags, the
    fields that begin with `next` and those in `from_last` come from the last step, and all others
    from the first. A new field `discount` is gamma^k, or 0 if the last step terminated:

        target = reward + discount * value(next_obs)
    """

    n: int
    gamma: float
    _: KW_ONLY
    reward: str = "reward"
    from_last: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("n", self.n, 1, MAX_STEPS))
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, high=1))
        object.__setattr__(self, "from_last", field_names("from_last", self.from_last))
        if not isinstance(self.reward, str):
            raise TypeError(f"reward must be the name of a field, not {self.reward!r}")


def next_fields(keys: Iterable[Any], named: tuple[str, ...] = ()) -> list[Any]:
    """The fields that describe what follows a step, such as `next_obs`, and the `named` ones."""
    names = {key: re.sub("(?<=[a-z])(?=Next)", "_", str(key)).lower() for key in keys}
    present, found = set(names.values()), []
    for key, name in names.items():
        # `goal_next` needs a `goal` beside it, or `time_to_next` would count.
        stem = re.sub("[_.](next|tp1)$", "", name)
        paired = present & {stem, f"{stem}_t"} or re.fullmatch(_OBSERVATION, stem)
        if name.startswith("next") or (stem != name and paired):
            found.append(key)
    next_obs = re.compile(f"^next$|(^|[_.]|next){_OBSERVATION}($|[_.])")
    if not named and not any(next_obs.search(names[key]) for key in found):
        # Beside a `next_obs`, an `obs2` would be a second camera.
        for key, name in names.items():
            stem = re.sub("^new_|(_?2|_prime|_new|_)$", "", name)
            if stem != name and stem in present and re.fullmatch(_OBSERVATION, stem):
                found.append(key)
    return [*found, *named]


class Returns:
    """An `NStep` at work on the fields of one window."""

    def __init__(self, part: NStep, window: Window, flags: FlagFields) -> None:
        self.window, self.n, self.flags = window, part.n, flags
        if part.reward not in window.owners:
            raise ValueError(
                f"the step has no field {part.reward!r} to add up; name the reward among "
                f"{list(window.structure.keys)} with NStep(..., reward=...)"
            )
        self.reward = window.leaf(part.reward)
        later = next_fields(window.owners, part.from_last)
        if not later:
            raise ValueError(
                "no field of the step begins with 'next', so there is nothing to bootstrap from; "
                f"name one of {list(window.structure.keys)} with NStep(..., from_last=...)"
            )
        late = window.leaves(later) + flags.leaves
        self.is_late = [leaf in late for leaf in range(len(window.rings))]
        dtype = window.fields[self.reward].dtype
        if dtype.kind not in "fiub":
            raise TypeError(f"field {part.reward!r} must be real numbers, not {dtype}")
        self.dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(float)
        self.ahead = np.arange(part.n)[:, None]
        self.powers = part.gamma ** np.arange(part.n)
        self.discounts = (part.gamma ** np.arange(1, part.n + 1)).astype(self.dtype)

    def gather(
        self, origins: Indices, times: Indices, last: Indices | None
    ) -> tuple[Leaves, NDArray[Any]]:
        """The leaves and discounts of the items that start at `times`.

        `last` is the last step of each one's episode, or None if no episode ends in them.
        """
        window, reached = self.window, times + self.ahead
        cells = origins + (reached if last is None else np.minimum(reached, last)) % window.span
        first, final = cells[0], cells[-1]
        leaves = [
            ring.take(cells if leaf == self.reward else final if self.is_late[leaf] else first, 0)
            for leaf, ring in enumerate(window.rings)
        ]
        rewards = leaves[self.reward]
        if last is None:
            discount = self.discounts[-1:].repeat(len(times))
        else:
            rewards[reached > last] = 0
            discount = self.discounts[np.minimum(last - times, self.n - 1)]
            if (terminal := self.flags.terminal(leaves)) is not None:
                discount[terminal] = 0
        total = self.powers.dot(rewards.reshape(self.n, -1))
        leaves[self.reward] = total.astype(self.dtype).reshape(rewards.shape[1:])
        return leaves, discount
