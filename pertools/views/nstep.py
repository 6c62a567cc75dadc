"""n-step returns, for writers and as a view."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pertools.episode_ends import EndFlags, FlagFields
from pertools.kernels.bridge import take_returns
from pertools.kernels.views import n_step_slots
from pertools.storage import Field, Layout, Store, leaves_under
from pertools.support.checks import real_number, whole_number
from pertools.views.fields import (
    MAX_STEPS,
    Reader,
    Slots,
    as_dict,
    field_name,
    field_names,
    reward_leaf,
)

_OBSERVATION = "(?:o|ob|obs|observations?|s|states?)"


@dataclass(frozen=True)
class NStep:
    """Makes each item reach `n` steps ahead, or to its episode's end if that comes first.

    Over those k steps the reward becomes Σ gamma^i · r_i. The end flags and the fields that
    describe what follows a step (`next_obs`, `obs_next`, `obs_tp1` and the like) come from the last
    step, and all others from the first. A new field `discount` is gamma^k, or 0 if the last step
    terminated, so the target is `reward + discount * value(next_obs)`.

    Give it to a writer to store such items, or to `sample` as a view. A view also stops at the
    newest step and before one that has left.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(100, episodes=pt.Episodes())
    >>> ids = buffer.extend({"reward": [4.0, 2.0, 1.0], "next_obs": [1, 2, 3], "done": [0, 0, 1]})
    >>> data = buffer.get(ids, view=pt.NStep(2, gamma=0.5))
    >>> data["reward"], data["next_obs"], data["discount"]
    (array([5. , 2.5, 1. ]), array([2, 3, 3]), array([0.25, 0.  , 0.  ]))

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
        vars(self).update(
            n=whole_number("n", self.n, 1, MAX_STEPS),
            gamma=real_number("gamma", self.gamma, high=1),
            reward=field_name("reward", self.reward),
            from_last=field_names("from_last", self.from_last),
        )

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        """Refuse steps that lack a field, or return the function that reads n-step items.

        Args:
            layout: The fields of the buffer's steps.
            end_flags: Which fields tell that a step terminated.
        """
        return _reader(self, layout, end_flags)


class Sources(NamedTuple):
    """Where an n-step item's leaves come from: the reward is summed, and others are the first's."""

    reward: int
    dtype: np.dtype[Any]  # of the sum
    from_last: frozenset[int]

    @classmethod
    def of(
        cls, fields: Sequence[Field], flags: FlagFields, reward: str, from_last: tuple[str, ...]
    ) -> "Sources":
        leaf = reward_leaf(reward, fields, "add up", "NStep(..., reward=...)")
        names = [field.name for field in fields]
        later = next_fields({name.partition(".")[0] for name in names}, from_last)
        if not later:
            raise ValueError(
                "no field of the step begins with 'next', so there is nothing to bootstrap from; "
                f"name one of {names} with NStep(..., from_last=...)"
            )
        dtype = fields[leaf].dtype
        dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(float)
        return cls(leaf, dtype, frozenset(leaves_under("NStep", later, names) + flags.leaves))


class Returns:
    """The arithmetic of an `NStep`, which the writers and the view share."""

    def __init__(self, n_step: NStep, sources: Sources) -> None:
        self.reward, self.dtype, self.from_last = sources
        self.powers = n_step.gamma ** np.arange(n_step.n + 1)
        self.discounts = self.powers.astype(self.dtype)  # by the number of steps

    def total(self, rewards: Any) -> Any:
        """The discounted sums of rewards whose first axis is time."""
        powers, rows = self.powers[: len(rewards)], rewards.reshape(len(rewards), -1)
        if type(rewards) is np.ndarray:
            return powers.dot(rows).astype(self.dtype).reshape(rewards.shape[1:])
        rows = rows.double()  # a tensor, which stays on its device
        total = (rows.new_tensor(powers) @ rows).reshape(rewards.shape[1:])
        return total.float() if self.dtype == np.float32 else total


@lru_cache(16)
def _reader(view: NStep, layout: Layout, end_flags: EndFlags) -> Reader:
    nest, flags, sources, early, late = _places(layout, end_flags, view.reward, view.from_last)
    returns, reward = Returns(view, sources), (sources.reward,)
    order = sorted(range(len(layout.fields)), key=(early + late + reward).__getitem__)
    field, flag = layout.fields[sources.reward], flags.sole_terminal
    if flag is None or layout.fields[flag].dtype not in (np.bool_, np.float32):
        flag = -1  # The kernel reads only the usual flags.
    summed = sources.reward, flag, returns.powers
    is_one_float32 = field.dtype == np.float32 and not field.shape

    def read(store: Store, links: Any, slots: Slots, random: Any) -> dict[Any, Any]:
        last, rows, count = slots.copy(), store.plain, len(slots)
        if is_one_float32 and rows is not None:
            discount = np.empty(count, np.float32)
            first_rows, last_rows = rows.subset(early, count), rows.subset(late, count)
            data = take_returns.run(
                links, rows.native, first_rows, last_rows, *summed, slots, last, discount
            )
            leaves, data = ([*data.values()], data) if rows.keyed else (data, nest(data))
            terminal = flags.terminal(leaves) if flag < 0 else None
        else:
            path, steps = np.empty((min(view.n, len(links)), count), np.int64), slots.copy()
            depth = n_step_slots.run(links, slots, len(path), path, last, steps)
            total = returns.total(store.take(path[:depth], reward)[0])
            taken = [*store.take(slots, early), *store.take(last, late), total]
            leaves = [taken[place] for place in order]
            data, discount = nest(leaves), store.like(returns.discounts.take(steps))
            terminal = flags.terminal(leaves)
        if terminal is not None:
            discount[terminal] = 0
        data["discount"] = discount
        return data

    return read


@lru_cache(16)  # An agent that anneals gamma brings a new view with every call.
def _places(layout: Layout, end_flags: EndFlags, reward: str, from_last: tuple[str, ...]) -> Any:
    nest, flags = as_dict("NStep", layout, end_flags, "discount"), end_flags.among(layout.fields)
    sources = Sources.of(layout.fields, flags, reward, from_last)
    others = [i for i in range(len(layout.fields)) if i != sources.reward]
    early = tuple(i for i in others if i not in sources.from_last)
    return nest, flags, sources, early, tuple(i for i in others if i in sources.from_last)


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
