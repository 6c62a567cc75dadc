"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pertools.buffer.protocols import LinkedSteps, Reader, View
from pertools.episodes import EndFlags
from pertools.kernels.views import GOALS, choose_goals
from pertools.sampling.arguments import Ids
from pertools.storage import Field, Layout, Store, Structure, leaves_under
from pertools.storage.device import indexable
from pertools.storage.fields import first_changed
from pertools.support.arrays import is_tensor, to_numpy
from pertools.support.checks import one_of, real_number
from pertools.support.frozen import Checked, setting
from pertools.views.fields import (
    Nest,
    as_dict,
    check_single_steps,
    field_name,
    field_names,
    float_for,
    reward_leaf,
)


@dataclass(frozen=True)
class Hindsight(Checked, View):
    """A view that gives some steps a goal which their episode did reach, and the reward for it.

    It adds a bool field `relabelled`. End flags stay as they were stored. Relabelling has a random
    stream of its own, so it changes no draw.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(100, episodes=pt.Episodes())
    >>> for t in range(3):
    ...     obs, next_obs = ({"achieved_goal": at, "desired_goal": 9} for at in (t, t + 1))
    ...     _ = buffer.add({"obs": obs, "reward": 0.0, "next_obs": next_obs, "done": t == 2})
    >>> view = pt.Hindsight(lambda achieved, desired: achieved == desired, share=1, goal="final")
    >>> data = buffer.get(buffer.ids(), view=view)
    >>> data["obs"]["desired_goal"], data["reward"]
    (array([3, 3, 3]), array([0., 0., 1.]))

    Args:
        reward: `reward(achieved, desired)` returns one reward a row. It is called once a batch,
            with what the relabelled rows achieved and their new goals, and not at all if there is
            no such row. For Gymnasium-Robotics it is `lambda a, d: env.compute_reward(a, d, {})`.
        share: The probability that a row is relabelled; by default 0.8.
        goal: Which step's achieved goal becomes the desired one. `"future"`, the default, picks
            uniformly from this step and the later ones of its episode, `"final"` takes the last of
            those, and `"episode"` picks from the earlier ones too. Each goes as far as the steps
            are stored in a row.
        achieved: The field with what a step achieved; by default `"next_obs.achieved_goal"`.
        desired: The fields that get the new goal; by default `"obs.desired_goal"` and
            `"next_obs.desired_goal"`.
        reward_field: The field that gets the new reward; by default `"reward"`.
    """

    reward: Callable[[Any, Any], Any]
    share: float = setting(0.8, real_number, high=1)
    goal: str = setting("future", one_of, GOALS)
    _: KW_ONLY
    achieved: str = setting("next_obs.achieved_goal", field_name)
    desired: tuple[str, ...] = setting(("obs.desired_goal", "next_obs.desired_goal"), field_names)
    reward_field: str = setting("reward", field_name)

    needs_last_steps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.reward):
            raise TypeError(
                f"reward must be a function reward(achieved, desired), not {self.reward!r:.60}"
            )
        super().__post_init__()

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        check_single_steps("Hindsight", end_flags)
        return partial(self._read, _fields(layout, self.achieved, self.desired, self.reward_field))

    def _read(
        self, fields: "_Fields", steps: LinkedSteps, slots: Ids, are_drawn: bool
    ) -> dict[Any, Any]:
        store = steps.store
        state = steps.core.state
        leaves = store.take(slots)
        relabelled = np.empty(len(slots), bool)
        sources = np.empty_like(slots)
        count = choose_goals.run(
            state.episode_runs(), state.links, slots, GOALS.index(self.goal), self.share,
            steps.view_position(), relabelled, sources,
        )  # fmt: skip
        if count:
            (rows,) = relabelled.nonzero()
            goals = store.take(sources[:count], fields.achieved)
            for target in fields.desired:
                for i, new in zip(target, goals, strict=True):
                    new = new.to(leaves[i].dtype) if is_tensor(new) else new
                    indexable(leaves[i])[rows] = indexable(new)
            reached = (indexable(leaves[i])[rows].view(leaves[i].dtype) for i in fields.achieved)
            given = self.reward(fields.goal.unflatten(reached), fields.goal.unflatten(iter(goals)))
            leaves[fields.reward] = _with_rewards(store, fields.reward, leaves, rows, given)
        data = fields.nest(leaves)
        data["relabelled"] = store.like(relabelled)
        return data


class _Fields(NamedTuple):
    """The indices of the goals and the reward among the leaves."""

    nest: Nest
    reward: int
    achieved: tuple[int, ...]
    desired: list[list[int]]  # for each desired goal, where each achieved leaf goes
    goal: Structure


@lru_cache(256)  # Not by view, whose `reward` may be a method that would keep its agent alive.
def _fields(layout: Layout, achieved: str, desired: tuple[str, ...], reward: str) -> _Fields:
    nest = as_dict("Hindsight", layout, ["relabelled"])
    leaf = reward_leaf(reward, layout.fields, "replace", "Hindsight(reward_field=...)")
    try:
        sources = tuple(leaves_under("Hindsight", [achieved], layout.names))
        parts = [layout.names[i].removeprefix(achieved) for i in sources]
        targets = [[layout.index(name + part) for part in parts] for name in desired]
    except ValueError as error:
        raise ValueError(
            f"{error}; name the goals with Hindsight(achieved=..., desired=...)"
        ) from None
    for target in targets:
        for i, j in zip(sources, target, strict=True):
            _check_holds(layout.fields[j], layout.fields[i])
    return _Fields(nest, leaf, sources, targets, _structure_at(achieved, layout.structure))


def _check_holds(target: Field, source: Field) -> None:
    fits = np.can_cast(source.dtype, target.dtype) or target.dtype.kind == "f"
    if source.shape != target.shape or source.is_numeric != target.is_numeric or not fits:
        raise ValueError(
            f"field {target.name!r} is {target.dtype} of shape {target.shape}, so it cannot hold "
            f"the goals in {source.name!r}, which is {source.dtype} of shape {source.shape}"
        )


def _structure_at(name: str, structure: Structure) -> Structure:
    """The nesting below a name such as `next_obs.achieved_goal`."""
    for key, child in zip(structure.keys, structure.children, strict=True):
        if name == str(key):
            return child
        if child.keys and name.startswith(f"{key}."):
            return _structure_at(name.removeprefix(f"{key}."), child)
    return Structure()


def _with_rewards(store: Store, index: int, leaves: list[Any], rows: Any, given: Any) -> Any:
    """The stored rewards with these rows replaced. Integers become floats rather than round."""
    field = store.layout.fields[index]
    rewards = leaves[index]
    new = to_numpy(given, "the result of reward()")
    shape = (len(rows), *field.shape)
    if new.dtype.kind not in "fiub" or new.shape[:1] != shape[:1] or new.size != math.prod(shape):
        raise ValueError(
            f"reward(achieved, desired) is given {len(rows)} rows at once and must return numbers "
            f"of shape {shape}, not {new.dtype} of shape {new.shape}"
        )
    dtype = field.dtype
    if dtype.kind != "f" and first_changed(new, dtype) is not None:
        dtype = float_for(field, store)
        rewards = store.like(to_numpy(rewards, field.name).astype(dtype))
    indexable(rewards)[rows] = indexable(store.like(new.astype(dtype).reshape(shape)))
    return rewards
