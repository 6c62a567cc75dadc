"""Steps as Gymnasium's environments return them. Gymnasium itself is never imported."""

import copy
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer import ReplayBuffer
from pertools.episode_ends import EndFlags
from pertools.schemes.base import declared_signals
from pertools.storage import leaves_under
from pertools.storage.fields import Field, numbers
from pertools.storage.structure import Structure
from pertools.support.arrays import reals, to_numpy
from pertools.support.checks import one_of
from pertools.views.nstep import NStep, next_fields
from pertools.writers.cutting import Sequences
from pertools.writers.ring import Flags, Indices, StepRing, in_label_order, object_rows
from pertools.writers.steps import EpisodeWriter, checked_signals

AUTORESET_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_NEEDS_INFO = (
    "this environment names its rows by info['env_id']: pass the info to every step, and to "
    "writer.reset(obs, info=info)"
)


class EnvWriter(EpisodeWriter):
    """Follows a Gymnasium environment, vector or single, so that no item joins two episodes.

    Its items have the fields `obs`, `action`, `reward` (float32), `next_obs`, `terminated` and
    `truncated`. Call `reset` after each reset of yours, and `step` after each step.

    >>> buffer = ReplayBuffer(100)
    >>> writer = EnvWriter(buffer, autoreset="disabled")  # or EnvWriter(buffer, env)
    >>> ids = writer.reset([0.0, 0.0])
    >>> ids = writer.step(1, [0.5, 0.0], reward=1.0, terminated=False, truncated=False)
    >>> buffer.at(0)["next_obs"]
    array([0.5, 0. ])

    Args:
        buffer: Where the items go. For observations whose shape changes, it needs
            `storage=Objects("obs", "next_obs")`. With a client of `serve` in its place, no call
            returns ids.
        env: The environment. The writer reads its settings and never steps it.
        n_step: An `NStep`, to store n-step returns. By default each step is an item.
        sequences: A `Sequences`, to store sequences of steps, or of n-step returns.
        num_envs: How many environments a vector has; by default what `env` says.
        autoreset: By default what `env` says. `"next_step"` passes over the step that only resets,
            `"same_step"` takes `next_obs` from `info["final_obs"]`, and `"disabled"`, the mode of a
            single environment, waits for your `reset`.
        name: Its name in `buffer.writers`; by default `EnvWriter`, `EnvWriter-2` and so on. Built
            on a loaded buffer, a writer takes over the steps that were saved under its name.
        pinned: With `True` all of its items are pinned, as for demonstrations; by default `False`.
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
        pinned: bool = False,
    ) -> None:
        if not hasattr(env, "step") and (env is not None or autoreset is None):
            raise TypeError(
                f"env must be an environment, not {env!r:.60}; without one, give autoreset and, "
                "for a vector of them, num_envs"
            )
        inner = getattr(env, "unwrapped", env)
        if num_envs is None:
            num_envs = getattr(env, "num_envs", None)
        elif num_envs < getattr(env, "num_envs", 0) and _is_asynchronous(inner):
            raise ValueError(
                f"num_envs counts all {env.num_envs} environments, not the rows of one batch; "
                f"{_NEEDS_INFO}"
            )
        self._tuples = _tuples_in(getattr(env, "single_observation_space", None), "obs")
        self._tuples |= _tuples_in(getattr(env, "single_action_space", None), "action")
        if autoreset is None:
            autoreset = "disabled" if num_envs is None else _mode_of(env)
        autoreset = getattr(autoreset, "value", autoreset)
        autoreset = _GYMNASIUM_MODES.get(str(autoreset), autoreset)
        self.autoreset = one_of("autoreset", autoreset, AUTORESET_MODES)
        super().__init__(buffer, n_step, sequences, num_envs=num_envs, name=name, pinned=pinned)

    def settings(self) -> dict[str, Any]:
        """The keywords that build this writer again, apart from the buffer and the name."""
        return super().settings() | {"autoreset": self.autoreset}

    def pending(self) -> Any:
        """A copy of the last observation and of the steps that are not yet items."""
        return super().pending() | ({"tuples": dict(self._tuples)} if self._tuples else {})

    def resume(self, pending: Any) -> None:
        """Hold a saved observation and saved steps in place of its own.

        Args:
            pending: What `pending` returned.
        """
        super().resume(pending)
        self._tuples = pending.get("tuples", {}) | self._tuples

    def reset(self, obs: Any, mask: ArrayLike | None = None, *, info: Any = None) -> Indices:
        """Call after each `reset` of yours. An episode that was still running is cut.

        Args:
            obs: The observation that `env.reset` returned, without the info.
            mask: The `reset_mask`, if only some environments were reset.
            info: Needed if the rows are named by `info["env_id"]`, as in the asynchronous modes of
                ale-py and EnvPool.

        Returns:
            The ids of the items that the cut episodes gave.
        """
        with self.buffer.lock:
            progress, chosen, obs = self._progress, self._chosen(mask), self._copied(obs, "obs")
            held, envs, shown = dict(progress.held or {}), self._envs_of(info), chosen
            if not held and not chosen.all():
                raise ValueError("the first reset must be of all environments: leave out the mask")
            if envs is not None:
                rows, arrived = self._rows_of(envs)
                obs, shown = _spread(obs, rows, len(envs), "obs"), chosen & arrived
                held["envs"] = envs if mask is None else held.get("envs", envs)
                held["unseen"] = (held.get("unseen", False) | chosen) & ~shown
            elif "envs" in held:
                raise ValueError(_NEEDS_INFO)
            if "obs" in held and (progress.cutter is not None or not chosen.all()):
                self._check_alike(held["obs"], obs)
                obs = _merged(held["obs"], obs, shown)
            held |= {"obs": obs, "over": held.get("over", False) & ~chosen}
            return self._advance(progress._replace(held=held), chosen)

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

        Args:
            action: What `env.step` was given.
            next_obs: Its observation.
            reward: Its reward.
            terminated: Whether the episode has reached a terminal state.
            truncated: Whether it was cut short.
            info: Needed with `autoreset="same_step"`, and for rows named by `info["env_id"]`.
            errors: One for each environment, which gives its item the first priority.
            **extra: Further fields. With `info["env_id"]` their rows go with the action's, but
                those of a field such as `next_state` with `next_obs`. Under a scheme that declares
                signals, `signals=` is no field: it is as in `StepWriter.add`, with rows like those
                of `errors`.
        """
        with self.buffer.lock:
            held = self._progress.held
            if held is None:
                raise ValueError("call writer.reset(obs) with the first observation before step")
            if "obs" in extra:
                raise TypeError("step takes no obs: the writer keeps it from the call before")
            signals = extra.pop("signals") if self._are_signals(extra) else None
            over, next_obs = held["over"], self._copied(next_obs, "obs")
            active = ~over if np.count_nonzero(over) else None
            if active is not None and self.autoreset != "next_step":
                raise ValueError(
                    f"the episode of environment {over.argmax()} has ended: reset it and call "
                    "writer.reset(obs). If it resets itself, build the writer with autoreset="
                )
            if self.num_envs is not None and (self._tuples or self._objects):
                action = self._copied(action, "action")
            step = {
                "action": action,
                "reward": numbers("reward", reward).astype(np.float32),
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
                **extra,
            }
            envs, rows, after = self._envs_of(info), None, {"obs": next_obs}
            size = self._envs if envs is None else len(envs)
            options = {} if signals is None else checked_signals(signals, size)
            if "envs" in held:
                if envs is None:
                    raise ValueError(_NEEDS_INFO)
                rows, arrived = self._rows_of(envs)
                step, sent = self._in_order(step, held, envs)
                errors = None if errors is None else reals(errors, "errors", len(envs), "row")[rows]
                options = {name: values[rows] for name, values in options.items()}
                active = arrived & ~over & ~held["unseen"]
                self._check_alike(held["obs"], step["next_obs"])
                after = {"obs": _merged(held["obs"], step["next_obs"], arrived), "sent": sent}
                after |= {"envs": envs, "unseen": held["unseen"] & ~arrived}
            elif envs is not None and envs.tolist() != list(range(self._envs)):
                raise ValueError(_NEEDS_INFO)
            step = {"obs": held["obs"]} | step
            try:
                cutter, leaves = self._read(step)
            except (ValueError, TypeError):
                self._check_alike(held["obs"], step["next_obs"])  # the likeliest cause
                raise
            if is_first := self._progress.cutter is None:
                self._check_alike(held["obs"], step["next_obs"])
            ended = cutter.flags.ended(leaves)
            if active is not None:  # Those environments were only reset, which is no step.
                ended = ended & active
            resets = ended
            if np.count_nonzero(ended):  # A flag among the extra fields resets no environment.
                own = leaves_under("EnvWriter", ("terminated", "truncated"), cutter.ring.names)
                resets = ended & np.logical_or(*(leaves[leaf].reshape(-1) for leaf in own))
                if self.autoreset == "same_step":
                    step["next_obs"] = self._final(step["next_obs"], resets, info, rows)
                    (cutter, leaves), resets = self._read(step), over
            after["over"] = resets if rows is None else resets | (over & ~arrived)
            ids = self._write(cutter, leaves, errors, ended, active, after, options)
            if is_first and not self._is_remote and self.buffer.sampler.episodes:
                self.buffer.end_flags = self._end_flags(cutter.ring)  # so that views agree
            return ids

    def _end_flags(self, ring: StepRing) -> EndFlags:
        """The environment says where episodes end, whatever else a step holds."""
        return self.buffer.end_flags.without_guesses(ring.names)

    def _are_signals(self, extra: dict[str, Any]) -> bool:
        """A program that keeps a field called `signals` goes on storing it."""
        if "signals" not in extra:
            return False
        if (cutter := self._progress.cutter) is not None:
            return "signals" not in cutter.ring.structure.keys
        return extra["signals"] is None or bool(declared_signals(self.buffer.scheme))

    def _is_object(self, path: str) -> bool:
        return path in self._objects and (path[:3] != "obs" or f"next_{path}" in self._objects)

    def _copied(self, value: Any, path: str) -> Any:
        """A copy of observations or actions, in which each leaf has a row for each environment."""
        if self._objects and self._is_object(path):
            value = copy.deepcopy(value)
            return value if self.num_envs is None else self._split(value, path)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if isinstance(value, Mapping):
            return {key: self._copied(part, f"{path}.{key}") for key, part in value.items()}
        if isinstance(value, tuple):
            if self._is_per_env(value, path, all(isinstance(part, str) for part in value)):
                return object_rows(copy.deepcopy(value))
            parts = zip(getattr(value, "_fields", count()), value, strict=False)
            return tuple.__new__(type(value), (self._copied(p, f"{path}.{k}") for k, p in parts))
        array = to_numpy(value, f"field {path!r}")
        if array.dtype.kind in "fiubc":
            ordered = in_label_order(path, value, self.num_envs is not None, self._labels)
            return np.array(array if ordered is value else ordered)
        return copy.deepcopy(value) if self.num_envs is None else object_rows(copy.deepcopy(value))

    def _is_per_env(self, value: tuple[Any, ...], path: str, likely: bool) -> bool:
        """Whether a tuple has a value for each environment, and not the parts of a Tuple space."""
        plain = type(value) is tuple and len(value) == self.num_envs
        return self._tuples.get(path, plain and likely)

    def _split(self, value: Any, path: str) -> NDArray[Any]:
        """One object for each environment, from a vector environment's nest of batches."""
        if isinstance(value, Mapping):
            parts = [self._split(part, f"{path}.{key}") for key, part in value.items()]
            rows: Any = [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        elif isinstance(value, tuple) and not self._is_per_env(value, path, True):
            parts = [self._split(part, f"{path}.{key}") for key, part in enumerate(value)]
            rows = [tuple.__new__(type(value), row) for row in zip(*parts, strict=True)]
        else:
            rows = value
        objects = object_rows(rows)
        if objects.ndim == 0:
            raise ValueError(f"field {path!r} needs one value for each environment, in a list")
        return objects

    def _envs_of(self, info: Any) -> Indices | None:
        """The environment of each row, if `info` names them."""
        # With an `_env_id`, Gymnasium has only gathered what the environments say of themselves.
        if type(info) is not dict or "env_id" not in info or "_env_id" in info or not self.num_envs:
            return None
        envs = to_numpy(info["env_id"], "info['env_id']")
        if envs.dtype.kind not in "iu" or envs.ndim != 1 or len(set(envs.tolist())) < len(envs):
            return None
        if not len(envs) or envs.min() < 0 or envs.max() >= self._envs:
            raise ValueError(
                f"info['env_id'] names the environments {envs.tolist()}, but the writer has "
                f"{self._envs}: num_envs counts all of them, not the rows of one batch. If these "
                "are only labels, leave them out of the info"
            )
        return envs.astype(np.int64)

    def _rows_of(self, envs: Indices) -> tuple[Indices, Flags]:
        """Each environment's row in a batch of these, or row 0, and whether it has one."""
        rows = np.full(self._envs, -1)
        rows[envs] = np.arange(len(envs))
        return np.maximum(rows, 0), rows >= 0

    def _in_order(self, step: dict[str, Any], held: Any, envs: Indices) -> tuple[Any, Any]:
        """An asynchronous step with a row for each environment, and the actions under way.

        The actions answer the batch before, while the results come from whichever environments
        finished first. So each action waits here for its result.
        """
        results = {"reward", "terminated", "truncated", *next_fields(step)}
        rows, (asked_rows, asked) = self._rows_of(envs)[0], self._rows_of(held["envs"])
        sent, ordered = {}, {}
        for key, value in step.items():
            if key in results:
                value = value if key == "next_obs" else self._copied(value, key)
                ordered[key] = _spread(value, rows, len(envs), key)
            else:
                sent[key] = _spread(self._copied(value, key), asked_rows, len(held["envs"]), key)
        sent = _merged(held.get("sent", sent), sent, asked)
        return {key: (ordered if key in results else sent)[key] for key in step}, sent

    def _final(self, obs: Any, ended: Flags, info: Any, rows: Indices | None) -> Any:
        """`obs`, in which ended episodes show their last observation, not the next one's first."""
        structure = Structure.of(obs)
        leaves = copy.deepcopy(structure.flatten(obs))
        for env in ended.nonzero()[0].tolist():
            listed = isinstance(info, list | tuple)
            final = ((info[env] if listed else info) or {}).get("final_obs")
            if final is not None and self.num_envs is not None and not listed:
                final = _row(final, env if rows is None else rows[env])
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

    def _check_alike(self, old: Any, new: Any) -> None:
        if _has_info(old) and not _has_info(new):
            raise ValueError("give reset the observation alone, without its info")
        opaque = frozenset(filter(self._is_object, self._objects) if self.num_envs is None else ())
        before, now = _shapes(old, opaque), _shapes(new, opaque)
        if before != now:
            raise ValueError(
                f"an observation of {now} cannot follow one of {before}; if their shape changes, "
                "give the buffer storage=Objects('obs', 'next_obs')"
            )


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


def _is_asynchronous(env: Any) -> bool:
    return bool(getattr(env, "is_async", False)) or 0 < getattr(env, "batch_size", 0) < env.num_envs


def _tuples_in(space: Any, path: str) -> dict[str, bool]:
    """Where a batch from this space holds a tuple, and if it has a value for each environment."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Space" not in kinds or space.shape is not None:
        return {}
    if not kinds & {"Dict", "Tuple"}:  # Graph, Sequence, OneOf, Text, or a user's own
        return {path: True}
    found = {path: False} if "Tuple" in kinds else {}
    for key, part in enumerate(space.spaces) if found else space.spaces.items():
        found |= _tuples_in(part, f"{path}.{key}")
    return found


def _row(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, row) for key, part in batch.items()}
    return tuple(_row(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def _spread(batch: Any, rows: Indices, size: int, path: str) -> Any:
    """These rows of a batch that must have `size` of them."""
    structure = Structure.of(batch)
    leaves = structure.flatten(batch)
    for name, leaf in zip(structure.names(path), leaves, strict=True):
        if leaf.shape[:1] != (size,):
            raise ValueError(
                f"field {name!r} needs a row for each of the {size} environments in its "
                f"info['env_id'], but has shape {leaf.shape}"
            )
    return structure.unflatten(leaf[rows] for leaf in leaves)


def _merged(old: Any, new: Any, chosen: Flags) -> Any:
    """The rows of `new` for the chosen environments, and of `old` for the rest."""
    if chosen.all() or not chosen.any():
        return new if chosen.all() else old
    structure = Structure.of(old)
    pairs = zip(structure.flatten(old), structure.flatten(new), strict=True)
    return structure.unflatten(np.where(chosen, now.T, kept.T).T for kept, now in pairs)


def _has_info(obs: Any) -> bool:
    return type(obs) is tuple and len(obs) == 2 and isinstance(obs[1], Mapping)


def _shapes(obs: Any, opaque: frozenset[str]) -> dict[str, tuple[int, ...]]:
    structure = Structure.of(obs, opaque, "obs")
    return {
        name: leaf.shape if type(leaf) is np.ndarray and name not in opaque else ()
        for name, leaf in zip(structure.names("obs"), structure.flatten(obs), strict=True)
    }
