"""Steps as Gymnasium's environments return them. Gymnasium itself is never imported."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer import ReplayBuffer
from pertools.storage.fields import Field, numbers
from pertools.storage.structure import Structure
from pertools.support.arrays import to_numpy
from pertools.support.checks import one_of
from pertools.writers.episodes import EpisodeWriter
from pertools.writers.nstep import NStep
from pertools.writers.sequences import Sequences
from pertools.writers.window import Flags, Indices

AUTORESET_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}


class EnvWriter(EpisodeWriter):
    """Follows a Gymnasium environment, vector or single, so that no item joins two episodes.

    Its items have the fields `obs`, `action`, `reward` (float32), `next_obs`, `terminated` and
    `truncated`. `num_envs` and `autoreset` ("next_step", "same_step" or "disabled") are read
    from `env`; give them for anything that does not tell.

        writer = EnvWriter(buffer, envs, NStep(3, gamma=0.99))
        obs, info = envs.reset()
        writer.reset(obs)
        while training:
            action = policy(obs)
            obs, reward, terminated, truncated, info = envs.step(action)
            writer.step(action, obs, reward, terminated, truncated, info)
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        env: Any = None,
        n_step: NStep | None = None,
        sequences: Sequences | None = None,
        *,
        num_envs: int | None = None,
        autoreset: Any = None,
        name: str | None = None,
    ) -> None:
        if not hasattr(env, "step") and (env is not None or autoreset is None):
            raise TypeError(
                f"env must be an environment, not {env!r:.60}; without one, give autoreset and, "
                "for a vector of them, num_envs"
            )
        num_envs = getattr(env, "num_envs", None) if num_envs is None else num_envs
        if autoreset is None:
            autoreset = "disabled" if num_envs is None else _mode_of(env)
        autoreset = getattr(autoreset, "value", autoreset)
        autoreset = _GYMNASIUM_MODES.get(str(autoreset), autoreset)
        self.autoreset = one_of("autoreset", autoreset, AUTORESET_MODES)
        super().__init__(buffer, n_step, sequences, num_envs, name)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"autoreset": self.autoreset}

    def reset(self, obs: Any, mask: ArrayLike | None = None) -> Indices:
        """Call after each `reset` of yours, with its observation and any `reset_mask`.

        An episode that was still running is cut, as a time limit would cut it.
        """
        with self.buffer.lock:
            progress, chosen, obs = self._progress, self._chosen(mask), self._copied(obs)
            over = ~chosen
            if progress.held is not None and (progress.cutter is not None or over.any()):
                obs, over = (
                    self._merged(progress.held["obs"], obs, chosen),
                    over & progress.held["over"],
                )
            elif over.any():
                raise ValueError("the first reset must be of all environments: leave out the mask")
            return self._advance(progress._replace(held={"obs": obs, "over": over}), chosen)

    def step(
        self,
        action: Any,
        next_obs: Any,
        reward: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        info: Any = None,
        *,
        errors: ArrayLike | None = None,
        **extra: Any,
    ) -> Indices:
        """Take an action and all that `env.step` returned; return the ids of the new items.

        Further keywords become further fields. `errors`, one for each environment, give the
        items their first priorities.
        """
        with self.buffer.lock:
            held = self._progress.held
            if held is None:
                raise ValueError("call writer.reset(obs) with the first observation before step")
            if "obs" in extra:
                raise TypeError("step takes no obs: the writer keeps it from the call before")
            over, next_obs = held["over"], self._copied(next_obs)
            active = ~over if np.count_nonzero(over) else None
            if active is not None and self.autoreset != "next_step":
                raise ValueError(
                    f"the episode of environment {over.argmax()} has ended: reset it and call "
                    "writer.reset(obs). If it resets itself, build the writer with autoreset="
                )
            if self._progress.cutter is None:
                _check_alike(held["obs"], next_obs)
            step = {
                "obs": held["obs"],
                "action": action,
                "reward": numbers("reward", reward).astype(np.float32),
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
                **extra,
            }
            cutter, leaves = self._read(step)
            ended = cutter.window.ended(leaves)
            if active is not None:  # Those environments were only reset, which is no step.
                ended &= active
            if self.autoreset != "same_step":
                over = ended
            elif np.count_nonzero(ended):
                cutter, leaves = self._read(step | {"next_obs": self._final(next_obs, ended, info)})
            return self._write(
                cutter, leaves, errors, ended, active, {"obs": next_obs, "over": over}
            )

    def _copied(self, obs: Any) -> Any:
        if type(obs) is np.ndarray and not obs.dtype.hasobject:
            return obs.copy()
        if isinstance(obs, Mapping):
            return {key: self._copied(part) for key, part in obs.items()}
        if isinstance(obs, tuple):
            if len(obs) == self.num_envs and all(isinstance(part, str) for part in obs):
                return np.array(obs, object)  # How Gymnasium batches a Text space.
            return tuple.__new__(type(obs), map(self._copied, obs))
        array = to_numpy(obs, "the observation")
        return array.copy() if array.dtype.kind in "fiubc" else copy.deepcopy(obs)

    def _merged(self, old: Any, new: Any, chosen: Flags) -> Any:
        """The observations of `new` for the chosen environments, and of `old` for the rest."""
        _check_alike(old, new)
        if chosen.all():
            return new
        structure = Structure.of(old)
        merged = [np.array(leaf) for leaf in structure.flatten(new)]
        for leaf, kept in zip(merged, structure.flatten(old), strict=True):
            leaf[~chosen] = np.asarray(kept)[~chosen]
        return structure.unflatten(iter(merged))

    def _final(self, obs: Any, ended: Flags, info: Any) -> Any:
        """`obs`, in which ended episodes show their last observation, not the next one's first."""
        structure = Structure.of(obs)
        leaves = structure.flatten(self._copied(obs))
        for env in ended.nonzero()[0].tolist():
            listed = isinstance(info, list | tuple)
            final = ((info[env] if listed else info) or {}).get("final_obs")
            if final is not None and self.num_envs is not None and not listed:
                final = _row(final, env)
            if final is None:
                raise ValueError(
                    f"environment {env} ended, but info has no 'final_obs' for it; with "
                    "autoreset='same_step', pass the info that env.step returned"
                )
            if self.num_envs is None:
                return final
            parts = structure.flatten(final, "final_obs")
            for name, leaf, part in zip(structure.names("final_obs"), leaves, parts, strict=True):
                field = Field(name, leaf.dtype, leaf.shape[1:])
                objects = leaf.dtype.hasobject
                leaf[env] = part if objects else field.converted(field.shaped(part, None))
        return structure.unflatten(iter(leaves))


def _mode_of(env: Any) -> Any:
    # The attribute comes first: vector environments of one class may share their metadata.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{type(env).__name__} does not say how it resets; give autoreset, one of "
            f"{AUTORESET_MODES}"
        )
    return mode


def _row(batch: Any, env: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, env) for key, part in batch.items()}
    return tuple(_row(part, env) for part in batch) if isinstance(batch, tuple) else batch[env]


def _check_alike(old: Any, new: Any) -> None:
    before, now = _shapes(old), _shapes(new)
    if before != now:
        raise ValueError(
            f"an observation of {now} cannot follow one of {before}; give reset the observation "
            "alone, without its info"
        )


def _shapes(obs: Any) -> dict[str, tuple[int, ...]]:
    structure = Structure.of(obs)
    shapes = (getattr(leaf, "shape", ()) for leaf in structure.flatten(obs))
    return dict(zip(structure.names("obs"), shapes, strict=True))
