"""What the workloads that train an agent share: Gymnasium environments, and their sizes."""

import itertools
import json
import warnings
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple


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


class Spaces(NamedTuple):
    observations: Any
    actions: Any


def spaces_of(name: str, options: dict[str, Any]) -> Spaces:
    """Remembered, since every arm of a study asks."""
    return _spaces(name, json.dumps(options))


@lru_cache(maxsize=64)
def _spaces(name: str, options: str) -> Spaces:
    with make_env(name, json.loads(options)) as env:
        return Spaces(env.observation_space, env.action_space)


def observation_size(space: Any) -> tuple[int, int]:
    """The values and the bytes of one observation, flattened."""
    from gymnasium.spaces import flatdim, flatten_space

    return flatdim(space), flatdim(space) * flatten_space(space).dtype.itemsize  # type: ignore[union-attr]


def network_sizes(
    inputs: int, hidden: tuple[int, ...], batch_size: int, networks: int = 1
) -> dict[str, int]:
    """The bytes of dense layers with their target copy, gradient, optimizer and activations."""
    widths = (inputs, *hidden)
    parameters = sum(a * b for a, b in itertools.pairwise(widths))
    name = f"a network with hidden = {list(hidden)} on batches of {batch_size:,}"
    return {name: networks * (20 * parameters + 16 * batch_size * sum(widths))}
