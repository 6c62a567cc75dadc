"""A pertools buffer behind the interface of Stable-Baselines3's replay buffers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from pertools.buffer import ReplayBuffer
from pertools.writers import NStep, StepWriter


class SB3Buffer(buffers.ReplayBuffer):
    """`buffer` holds one item for each step of each environment, before any normalization."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any,
        n_envs: int,
        n_step: NStep | None,
        handle_timeout_termination: bool = True,
    ) -> None:
        # The direct base class would allocate arrays of its own.
        buffers.BaseBuffer.__init__(self, 0, observation_space, action_space, device, n_envs)
        self.buffer, self.n_step, self.buffer_size = buffer, n_step, buffer.capacity
        self.handle_timeout_termination = handle_timeout_termination
        self.optimize_memory_usage = False
        self.writer = StepWriter(buffer, n_step, num_envs=n_envs)

    def size(self) -> int:
        """The items stored, over all environments."""
        return len(self.buffer)

    def reset(self) -> None:
        self.buffer.clear()
        self._note_position()

    def set_n_envs(self, n_envs: int) -> None:
        if n_envs != self.writer.num_envs:
            self.writer.end_episode()
            del self.buffer.writers[self.writer.name]
            self.n_envs, self.writer = n_envs, StepWriter(self.buffer, self.n_step, num_envs=n_envs)

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        ended = np.asarray(done, bool).reshape(self.n_envs)
        cut = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination and ended.any():
            cut = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        step = {
            "obs": self._rows(obs),
            "action": np.reshape(action, (self.n_envs, self.action_dim)),
            "reward": self._kept_apart(np.asarray(reward, np.float32).reshape(self.n_envs)),
            "next_obs": self._rows(next_obs),
            "terminated": ended & ~cut,
            "truncated": cut,
        }
        self.writer.add(step)
        self._note_position()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch as Stable-Baselines3 shapes it, which has no place for weights or ids."""
        return self.samples_of(self.buffer.sample(batch_size).data, env)

    def samples_of(self, data: dict[str, Any], env: Any = None) -> Any:
        """Stored items as tensors, normalized by the `VecNormalize` in `env` if there is one."""

        def tensor(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: tensor(part) for key, part in value.items()}
            return self.to_torch(value, copy=False)

        rewards = self._returns(data["reward"], lambda reward: self._normalize_reward(reward, env))
        kind = DictReplayBufferSamples if isinstance(data["obs"], dict) else ReplayBufferSamples
        return kind(
            observations=tensor(self._normalize_obs(data["obs"], env)),
            actions=tensor(data["action"]),
            next_observations=tensor(self._normalize_obs(data["next_obs"], env)),
            dones=tensor(data["terminated"][:, None].astype(np.float32)),
            rewards=tensor(rewards[:, None]),
            discounts=tensor(data["discount"][:, None]) if self.n_step else None,
        )

    def _note_position(self) -> None:
        self.pos, self.full = self.buffer.sampler.added % self.buffer_size, self.buffer.full

    def _rows(self, obs: Any) -> Any:
        def rows(value: Any, space: spaces.Space, shape: tuple[int, ...]) -> Any:
            return np.asarray(value, space.dtype).reshape(self.n_envs, *shape)

        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: rows(obs[key], space[key], shape) for key, shape in self.obs_shape.items()}
        return rows(obs, space, self.obs_shape)

    # VecNormalize clips each step's reward when it is sampled, so an n-step item must keep its
    # rewards apart. Each of n steps in a row writes (r, 1) to a column of its own, and the
    # n-step sum leaves (gamma^i · r_i, gamma^i) there.

    def _kept_apart(self, reward: Any) -> Any:
        if self.n_step is None:
            return reward
        columns = np.zeros((self.n_envs, 2, self.n_step.n), np.float32)
        column = columns[:, :, self.writer.steps % self.n_step.n]
        column[:, 0], column[:, 1] = reward, 1
        return columns

    def _returns(self, stored: Any, normalize: Callable[[Any], Any]) -> Any:
        if self.n_step is None:
            return normalize(stored)
        discounted, powers = stored[:, 0], stored[:, 1]
        return (powers * normalize(discounted / np.where(powers > 0, powers, 1))).sum(1)
