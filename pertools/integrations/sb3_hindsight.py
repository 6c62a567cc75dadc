"""Stable-Baselines3's arguments for hindsight replay, as a view of ours."""

from functools import partial
from typing import Any

from stable_baselines3 import HerReplayBuffer

from pertools.support.arrays import to_numpy
from pertools.support.checks import one_of, whole_number
from pertools.views import Hindsight

HINDSIGHT_KEYWORDS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


def hindsight_view(model: Any) -> Hindsight | None:
    """The view that does what `HerReplayBuffer` would for this model, if it asks for that."""
    if model.replay_buffer_class is not HerReplayBuffer:
        return None
    keywords = model.replay_buffer_kwargs
    space = model.observation_space
    if not {"achieved_goal", "desired_goal"} <= set(getattr(space, "spaces", ())):
        raise ValueError(
            f"HerReplayBuffer needs observations with achieved_goal and desired_goal, not {space}"
        )
    if keywords.get("copy_info_dict"):
        raise ValueError(
            "copy_info_dict cannot work, since no infos are stored: put what compute_reward needs "
            "into the goals"
        )
    if model.n_steps != 1:
        raise ValueError("hindsight relabels single steps: leave out n_steps")
    if model.laber is not None:
        raise ValueError("laber draws stored steps, not relabelled ones: leave it out")
    virtual = whole_number("n_sampled_goal", keywords.get("n_sampled_goal", 4))
    strategy = keywords.get("goal_selection_strategy", "future")
    name = str(getattr(strategy, "name", strategy)).lower()
    goal = one_of("goal_selection_strategy", name, ("future", "final", "episode"))
    return Hindsight(partial(_reward, model.env), share=virtual / (virtual + 1), goal=goal)


def _reward(env: Any, achieved: Any, desired: Any) -> Any:
    if env is None:
        raise ValueError("hindsight asks the environment for its rewards: give load an env")
    infos: list[dict[str, Any]] = [{} for _ in achieved]
    goals = [to_numpy(goal, "a goal") for goal in (achieved, desired)]  # `Device` gives tensors.
    return env.env_method("compute_reward", *goals, infos, indices=[0])[0]
