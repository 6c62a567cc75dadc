"""What the workloads that train an agent share: Gymnasium environments, and their sizes."""

import itertools
import json
import warnings
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from pertools.study.settings import BufferSettings
from pertools.study.workloads.base import buffer_sizes


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"this workload needs {package}: pip install 'pertools[{extra}]'")


def make_env(name: str, options: dict[str, Any]) -> Any:
    require("gymnasium", "agents")
    import gymnasium as gym

    if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        require("minatar", "agents")
        from minatar.gym import register_envs

        register_envs()
    try:
        with warnings.catch_warnings():
            # MinAtar's v0 is no old version: it is the game with all six actions.
            warnings.filterwarnings("ignore", ".*MinAtar/.* is out of date")
            return gym.make(name, disable_env_checker=True, **options)
    except gym.error.Error as error:
        raise ValueError(f"cannot make the environment {name!r}: {error}") from error


@lru_cache(maxsize=64)
def _spaces(name: str, options: str) -> tuple[Any, Any]:
    """Of the observations and the actions. Remembered, since every arm of a study asks."""
    with make_env(name, json.loads(options)) as env:
        return env.observation_space, env.action_space


def check_agent(algorithm: str, settings: dict[str, Any]) -> None:
    """Refuse an agent that could not act in its environment, or would never learn."""
    env, starts, steps = (settings[name] for name in ("env", "learning_starts", "steps"))
    _, actions = _spaces(env, json.dumps(settings["env_options"]))
    from gymnasium.spaces import Box, Discrete

    kind, needed = (Discrete, "discrete") if algorithm == "DQN" else (Box, "continuous")
    if not isinstance(actions, kind):
        raise ValueError(f"{algorithm} needs {needed} actions, and {env!r} has {actions}")
    if starts >= steps:
        raise ValueError(f"learning_starts ({starts:,}) must be below steps ({steps:,})")


def agent_sizes(settings: dict[str, Any], buffer: BufferSettings, networks: int) -> dict[str, int]:
    """The bytes of the buffer, and of dense layers with all that training keeps beside them."""
    from gymnasium.spaces import flatten_space

    spaces = _spaces(settings["env"], json.dumps(settings["env_options"]))
    observation, action = (flatten_space(space).low for space in spaces)
    batch_size = settings["batch_size"]
    widths = [observation.size, *(settings["hidden"] or ())]
    parameters = sum(a * b for a, b in itertools.pairwise(widths))
    network = f"a network with hidden = {widths[1:]} on batches of {batch_size:,}"
    item_bytes = 2 * observation.nbytes + action.nbytes + 8
    return {
        **buffer_sizes(buffer, item_bytes=item_bytes, batch_size=batch_size),
        network: networks * (20 * parameters + 16 * batch_size * sum(widths)),
    }
