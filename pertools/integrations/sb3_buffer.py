"""A pertools buffer behind the interface of Stable-Baselines3's replay buffers."""

import copy
import dataclasses
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from pertools.buffer import ReplayBuffer
from pertools.storage import Disk, map_leaves
from pertools.support.arrays import is_tensor
from pertools.views import NStep
from pertools.writers import StepWriter

WRITER = "StepWriter"


class SB3Buffer(buffers.ReplayBuffer):
    """`buffer` holds one item for each step of each environment, before any normalization.

    The algorithms build this themselves, as their `replay_buffer`.
    """

    view: Any = None  # Relabels what `sample` draws. It holds an environment, so it is not saved.
    for_hindsight = False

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
        self.n_step = n_step
        self.handle_timeout_termination = handle_timeout_termination
        self.optimize_memory_usage = False
        self.attach(buffer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "view"}

    def attach(self, buffer: ReplayBuffer) -> None:
        """Write to this buffer, and take over the pending steps that it was saved with."""
        if WRITER in buffer.writers:
            self.n_envs = buffer.writers[WRITER].num_envs
        self.buffer = buffer
        self.buffer_size = buffer.capacity
        self.writer = StepWriter(buffer, self.n_step, num_envs=self.n_envs, name=WRITER)
        self._note_position()

    def write(self, path: Any, disk: Disk | None) -> None:
        """A pickle of this object. A buffer on `disk` may not fit in memory, so it is left out of
        the pickle, and follows it in the file as a checkpoint.
        """
        if disk is None:
            with _opened(path, "w") as file:
                pickle.dump(self, file, pickle.HIGHEST_PROTOCOL)
            return
        shell = copy.copy(self)
        del shell.buffer, shell.writer
        with _scratch_file(disk) as checkpoint:
            self.buffer.save(checkpoint)
            with _opened(path, "w") as file, checkpoint.open("rb") as items:
                pickle.dump(shell, file)
                pickle.dump(self.buffer.scheme, file)
                shutil.copyfileobj(items, file)

    def size(self) -> int:
        """The items stored, over all environments."""
        return len(self.buffer)

    def reset(self) -> None:
        """Drop every item."""
        self.buffer.clear()
        self._note_position()

    def set_n_envs(self, n_envs: int) -> None:
        """Take steps from this many environments. A change ends the episodes under way."""
        if n_envs != self.writer.num_envs:
            self.writer.end_episode()
            del self.buffer.writers[self.writer.name]
            self.n_envs = n_envs
            self.attach(self.buffer)

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Store one step of each environment. One reward or one `done` may stand for all."""
        ended = np.full(self.n_envs, np.ravel(done), bool)
        cut = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination and ended.any():
            cut = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        # Action noise makes float64 of a Box's actions, which no network takes.
        dtype = np.float32 if isinstance(self.action_space, spaces.Box) else None
        step = {
            "obs": self._rows(obs),
            "action": np.asarray(action, dtype).reshape(self.n_envs, self.action_dim),
            "reward": self._kept_apart(np.full(self.n_envs, np.ravel(reward), np.float32)),
            "next_obs": self._rows(next_obs),
            "terminated": ended & ~cut,
            "truncated": cut,
        }
        if self.n_step or self.buffer.links_steps:
            self.writer.add(step)
        elif self.n_envs > 1:  # The writer would only pass the rows on, at several times the cost.
            self.buffer.extend(step)
        else:
            self.buffer.add(map_leaves(itemgetter(0), step))
        self._note_position()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch as Stable-Baselines3 shapes it, which has no weights or ids."""
        return self.samples_of(self.buffer.sample(batch_size, view=self.view).data, env)

    def samples_of(self, data: dict[str, Any], env: Any = None) -> Any:
        """Stored items as tensors, normalized by the `VecNormalize` in `env` if there is one."""
        if env is not None and is_tensor(data["reward"]):  # From a `Device`; it takes only arrays.
            data = map_leaves(lambda leaf: leaf.cpu().numpy(), data)
        tensor = partial(map_leaves, partial(self.to_torch, copy=False))
        rewards = self._returns(data["reward"], lambda reward: self._normalize_reward(reward, env))
        kind = DictReplayBufferSamples if isinstance(data["obs"], dict) else ReplayBufferSamples
        return kind(
            observations=tensor(self._normalize_obs(data["obs"], env)),
            actions=tensor(data["action"]),
            next_observations=tensor(self._normalize_obs(data["next_obs"], env)),
            dones=tensor(data["terminated"][:, None]).float(),
            rewards=tensor(rewards[:, None]),
            discounts=tensor(data["discount"][:, None]) if self.n_step else None,
        )

    def _note_position(self) -> None:
        self.pos = self.buffer.sampler.added % self.buffer_size
        self.full = self.buffer.full

    def _rows(self, obs: Any) -> Any:
        lead = (self.n_envs,)
        space: Any = self.observation_space
        shapes = self.obs_shape
        if isinstance(shapes, dict):
            return {key: _shaped(obs[key], space[key].dtype, lead + shapes[key]) for key in shapes}
        return _shaped(obs, space.dtype, lead + shapes)

    # VecNormalize clips each step's reward when it is sampled, so an n-step item must keep its
    # rewards apart. Each of n steps in a row writes (r, 1) to a column of its own, and the
    # n-step sum leaves (gamma^i · r_i, gamma^i) there.

    def _kept_apart(self, reward: Any) -> Any:
        if self.n_step is None:
            return reward
        columns = np.zeros((self.n_envs, 2, self.n_step.n), np.float32)
        column = columns[:, :, self.writer.steps % self.n_step.n]
        column[:, 0] = reward
        column[:, 1] = 1
        return columns

    def _returns(self, stored: Any, normalize: Callable[[Any], Any]) -> Any:
        if self.n_step is None:
            return normalize(stored)
        discounted, powers = stored[:, 0], stored[:, 1]
        return (powers * normalize(discounted / (powers + (powers == 0)))).sum(1)


def _shaped(obs: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Only axes of length 1 may come or go. Any other reshape would scramble the values."""
    array = np.asarray(obs, dtype)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(
            f"the observations must have shape {shape}, not {array.shape}. Images need their "
            "channels first: put VecTransposeImage inside VecNormalize, as in "
            "VecNormalize(VecTransposeImage(env)), or transpose them before add"
        )
    return array.reshape(shape)


def read_buffer(path: Any, disk: Disk | None, check: Callable[[Any], None]) -> SB3Buffer:
    """What `write` wrote, in memory or in `disk`. `check` sees it before the folder is touched."""
    with _opened(path, "r") as file:
        loaded = pickle.load(file)
        check(loaded)
        whole = hasattr(loaded, "buffer")
        if whole and disk is None:
            return loaded
        with _scratch_file(disk) as checkpoint:
            if whole:
                scheme = loaded.buffer.scheme
                loaded.buffer.save(checkpoint)
            else:
                scheme = pickle.load(file)
                with checkpoint.open("wb") as items:
                    shutil.copyfileobj(file, items)
            disk = disk and dataclasses.replace(disk, overwrite=True)
            buffer = ReplayBuffer.load(checkpoint, allow_pickle=True, storage=disk, scheme=scheme)
    loaded.attach(buffer)
    return loaded


def _opened(path: Any, mode: str) -> AbstractContextManager[Any]:
    """The file that the library's own methods would open. One that came open is left open."""
    file = open_path(path, mode, suffix="pkl")
    return file if isinstance(path, str | os.PathLike) else nullcontext(file)


@contextmanager
def _scratch_file(disk: Disk | None) -> Iterator[Path]:
    """Beside the buffer's folder, since the system's temporary folder may be small."""
    beside = Path(disk.folder).absolute().parent if disk else None
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=beside) as folder:
        yield Path(folder, "checkpoint")
