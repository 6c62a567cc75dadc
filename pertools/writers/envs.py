"""Steps as Gymnasium's environments return them. Gymnasium itself is never imported."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.protocols import Sink
from pertools.episodes.markers import Flags
from pertools.episodes.observations import next_fields
from pertools.sampling.arguments import Ids
from pertools.sampling.signals import Signals
from pertools.storage.fields import Field, has_leading_axis, is_numbers, numbers
from pertools.storage.structure import Structure
from pertools.support.arrays import as_pandas, to_numpy
from pertools.support.checks import one_of
from pertools.views.nstep import NStep
from pertools.writers.base import Writer
from pertools.writers.cutting import Sequences, Shape

AUTORESET_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_NEEDS_INFO = (
    "this environment names its rows by info['env_id']: pass the info to every step, and to "
    "writer.reset(obs, info=info)"
)


class EnvWriter(Writer):
    """Follows a Gymnasium environment, vector or single, so that no item joins two episodes.

    Its items have the fields `obs`, `action`, `reward` (float32), `next_obs`, `terminated` and
    `truncated`. Call `reset` after each reset of yours, and `step` after each step.

    >>> from pertools import ReplayBuffer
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

    OWN_FLAGS = ("terminated", "truncated")

    def __init__(
        self,
        buffer: Sink,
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
        tuples = _tuples_in(getattr(env, "single_observation_space", None), "obs")
        tuples |= _tuples_in(getattr(env, "single_action_space", None), "action")
        if autoreset is None:
            autoreset = "disabled" if num_envs is None else _mode_of(env)
        autoreset = getattr(autoreset, "value", autoreset)
        autoreset = _GYMNASIUM_MODES.get(str(autoreset), autoreset)
        settings = {"num_envs": num_envs, "pinned": pinned}
        mode = one_of("autoreset", autoreset, AUTORESET_MODES)
        self._enter(buffer, Shape(n_step, sequences), name, **settings, autoreset=mode)
        self._tuples.update(tuples)

    @property
    def autoreset(self) -> str:
        """How the environment resets itself."""
        return self._pending.settings["autoreset"]

    @property
    def _tuples(self) -> dict[str, bool]:
        return self._pending.notes["tuples"]

    def reset(self, obs: Any, mask: ArrayLike | None = None, *, info: Any = None) -> Ids:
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
            shown = chosen = cut = self._chosen(mask)
            obs, envs = self._copied(obs, "obs"), self._envs_of(info)
            progress = self._pending.progress
            held = dict(progress.held or {})
            if "refused" in held:  # The environments have moved on from the refused step.
                held, cut = self._past_refusal(held, chosen), self._chosen(None)
            if not held and not chosen.all():
                raise ValueError("the first reset must be of all environments: leave out the mask")
            if envs is not None:
                rows, arrived = self._rows_of(envs)
                obs, shown = _spread(obs, rows, len(envs), "obs"), chosen & arrived
                held["envs"] = envs if mask is None else held.get("envs", envs)
                held["unseen"] = (held.get("unseen", False) | chosen) & ~shown
            elif "envs" in held:
                raise ValueError(_NEEDS_INFO)
            if "obs" in held and (progress.ring is not None or not chosen.all()):
                self._check_alike(held["obs"], obs)
                obs = _merged(held["obs"], obs, shown)
            held |= {"obs": obs, "over": held.get("over", False) & ~chosen}
            return self._pending.end_episodes(self.buffer, cut, held)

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
        signals: Signals = None,
        **extra: Any,
    ) -> Ids:
        """Take an action and all that `env.step` returned; return the ids of the new items.

        After a refusal, give that step again, mended, or go on with the next, which then begins a
        new episode.

        Args:
            action: What `env.step` was given.
            next_obs: Its observation.
            reward: Its reward.
            terminated: Whether the episode has reached a terminal state.
            truncated: Whether it was cut short.
            info: Needed with `autoreset="same_step"`, and for rows named by `info["env_id"]`.
            errors: One for each environment, which gives its item the first priority.
            signals: As in `StepWriter.add`, with rows like those of `errors`.
            **extra: Further fields. With `info["env_id"]` their rows go with the action's, but
                those of a field such as `next_state` with `next_obs`.
        """
        with self.buffer.lock:
            pending = self._pending
            if pending.progress.held is None:
                raise ValueError("call writer.reset(obs) with the first observation before step")
            given = action, next_obs, reward, terminated, truncated
            cut = None
            try:
                held = pending.progress.held
                if "refused" in held and not (is_repeat := self._repeats(held, given)):
                    everyone = self._chosen(None)
                    held = self._past_refusal(held, ~everyone)
                    cut = pending.end_episodes(self.buffer, everyone, held)
                    if is_repeat is None:
                        raise ValueError(
                            "this step has the observation of the refused one, but another action, "
                            "reward or flag, so it could be that step or the next. Both are left "
                            "out: go on with the next step"
                        )
                ids = self._step(*given, info, errors, signals, extra)
            except Exception:
                held = pending.progress.held | {"refused": self._snapshot(given)}
                pending.progress = pending.progress._replace(held=held)
                raise
            return ids if cut is None else np.concatenate([cut, ids])

    def _step(
        self, action: Any, next_obs: Any, reward: Any, terminated: Any, truncated: Any,
        info: Any, errors: Any, signals: Signals, extra: dict[str, Any],
    ) -> Ids:  # fmt: skip
        pending = self._pending
        held, ring = pending.progress.held, pending.progress.ring
        if "obs" in extra:
            raise TypeError("step takes no obs: the writer keeps it from the call before")
        if ring is not None and "own_signals" in extra and "signals" in ring.store.layout.names:
            extra["signals"] = extra.pop("own_signals")  # Version 0.2 stored a field of that name.
        over, next_obs = held["over"], self._copied(next_obs, "obs")
        active = ~over if np.count_nonzero(over) else None  # The others were only reset.
        if active is not None and self.autoreset != "next_step":
            raise ValueError(
                f"the episode of environment {over.argmax()} has ended: reset it and call "
                "writer.reset(obs). If it resets itself, build the writer with autoreset="
            )
        if self.num_envs is not None and (self._tuples or self.buffer.object_fields):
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
        values = self._values(errors, signals, len(over if envs is None else envs))
        if "envs" in held:
            if envs is None:
                raise ValueError(_NEEDS_INFO)
            rows, arrived = self._rows_of(envs)
            step, sent = self._in_order(step, held, envs)
            values = {name: given[rows] for name, given in values.items()}
            active = arrived & ~over & ~held["unseen"]
            self._check_alike(held["obs"], step["next_obs"])
            after = {"obs": _merged(held["obs"], step["next_obs"], arrived), "sent": sent}
            after |= {"envs": envs, "unseen": held["unseen"] & ~arrived}
        elif envs is not None and envs.tolist() != list(range(len(over))):
            raise ValueError(_NEEDS_INFO)
        step = {"obs": held["obs"]} | step
        if ring is None:
            self._check_alike(held["obs"], step["next_obs"])
        try:
            read = pending.read(self.buffer, step)
        except (ValueError, TypeError):
            self._check_alike(held["obs"], step["next_obs"])  # the likeliest cause
            raise
        resets = _ended(step["terminated"], step["truncated"], len(over))
        resets = resets if active is None else resets & active
        if self.autoreset == "same_step" and np.count_nonzero(resets):
            step["next_obs"] = self._final(step["next_obs"], resets, info, rows)
            read = pending.read(self.buffer, step)
            resets = over
        after["over"] = resets if rows is None else resets | (over & ~arrived)
        return pending.write(self.buffer, read, active, values, after)

    # After a refused step

    def _snapshot(self, given: tuple[Any, ...]) -> list[Any]:
        """Copies of a step's action, observation, reward and flags. What is unreadable is None."""
        copies: list[Any] = [None] * len(given)
        for i, value in enumerate(given):
            with suppress(ValueError, TypeError):
                copies[i] = self._copied(value, "obs" if i == 1 else "action" if i == 0 else "")
        return copies

    def _repeats(self, held: dict[str, Any], given: tuple[Any, ...]) -> bool | None:
        """Whether this is the refused step again, mended. None if that cannot be told."""
        refused, envs = held["refused"], len(held["over"])
        with suppress(ValueError, TypeError):  # No environment ends again before it is reset.
            ended = _ended(refused[3], refused[4], envs) & ~held["over"]
            again = ended & _ended(given[3], given[4], envs)
            if again.any() and self.autoreset != "same_step" and "envs" not in held:
                return True
        agreements = list(map(_agreement, refused, self._snapshot(given)))
        if agreements[1] is None:
            return False not in agreements and self._is_misshapen(held)
        return None if agreements[1] and False in agreements else agreements[1]

    def _is_misshapen(self, held: dict[str, Any]) -> bool:
        try:
            self._check_alike(held["obs"], held["refused"][1])
        except (ValueError, TypeError):
            return True
        return held["refused"][1] is None

    def _past_refusal(self, held: dict[str, Any], reset: Flags) -> dict[str, Any]:
        """What the writer would hold if it had taken the refused step."""
        _, obs, _, terminated, truncated = held["refused"]
        others = {key: value for key, value in held.items() if key != "refused"}
        if reset.all():
            return others
        with suppress(ValueError, TypeError):
            ended = _ended(terminated, truncated, len(reset)) & (self.autoreset != "same_step")
            if "envs" not in held and not self._is_misshapen(held):
                over = (
                    ended & ~held["over"] if self.autoreset == "next_step" else ended | held["over"]
                )
                return others | {"obs": obs, "over": over}
        raise ValueError(
            "the step before was refused, and does not tell where the environments now stand: give "
            "it again, mended, or reset all of them and call writer.reset(obs)"
        )

    # Observations and actions

    def _is_object(self, path: str) -> bool:
        objects = self.buffer.object_fields
        return path in objects and (path[:3] != "obs" or f"next_{path}" in objects)

    def _copied(self, value: Any, path: str) -> Any:
        """A copy of observations or actions, in which each leaf has a row for each environment."""
        if self._is_object(path):
            value = copy.deepcopy(value)
            return value if self.num_envs is None else self._split(value, path)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if isinstance(value, Mapping):
            return {key: self._copied(part, f"{path}.{key}") for key, part in value.items()}
        if isinstance(value, tuple):
            if self._is_per_env(value, path, all(isinstance(part, str) for part in value)):
                return _object_rows(copy.deepcopy(value))
            parts = zip(getattr(value, "_fields", count()), value, strict=False)
            return tuple.__new__(type(value), (self._copied(p, f"{path}.{k}") for k, p in parts))
        array = to_numpy(value, f"field {path!r}")
        if array.dtype.kind in "fiubc":
            is_table = as_pandas(value[0] if type(value) is list and value else value) is not None
            return np.array(self._in_label_order(path, value) if is_table else array)
        return copy.deepcopy(value) if self.num_envs is None else _object_rows(copy.deepcopy(value))

    def _in_label_order(self, path: str, value: Any) -> NDArray[Any]:
        """Pandas rows as an array, in the order of the first that came for this field."""
        field = Field.like(path, value, batched=self.num_envs is not None, declared=False)
        labels = self._pending.notes["labels"].setdefault(path, field.labels)
        return dataclasses.replace(field, labels=labels).shaped(value, self.num_envs and len(value))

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
        objects = _object_rows(rows)
        if objects.ndim == 0:
            raise ValueError(f"field {path!r} needs one value for each environment, in a list")
        return objects

    def _envs_of(self, info: Any) -> Ids | None:
        """The environment of each row, if `info` names them."""
        # With an `_env_id`, Gymnasium has only gathered what the environments say of themselves.
        if type(info) is not dict or "env_id" not in info or "_env_id" in info or not self.num_envs:
            return None
        envs = to_numpy(info["env_id"], "info['env_id']")
        if envs.dtype.kind not in "iu" or envs.ndim != 1 or len(set(envs.tolist())) < len(envs):
            return None
        if not len(envs) or envs.min() < 0 or envs.max() >= self.num_envs:
            raise ValueError(
                f"info['env_id'] names the environments {envs.tolist()}, but the writer has "
                f"{self.num_envs}: num_envs counts all of them, not the rows of one batch. If "
                "these are only labels, leave them out of the info"
            )
        return envs.astype(np.int64)

    def _rows_of(self, envs: Ids) -> tuple[Ids, Flags]:
        """Each environment's row in a batch of these, or row 0, and whether it has one."""
        rows = np.full(self.num_envs or 1, -1)
        rows[envs] = np.arange(len(envs))
        return np.maximum(rows, 0), rows >= 0

    def _in_order(self, step: dict[str, Any], held: Any, envs: Ids) -> tuple[Any, Any]:
        """An asynchronous step with a row for each environment, and the actions under way.

        The actions answer the batch before, while the results come from whichever environments
        finished first. So each action waits here for its result.
        """
        results = {"reward", "terminated", "truncated", *next_fields(step)}
        results.update(key for key in step if key.lower().startswith("next"))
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

    def _final(self, obs: Any, ended: Flags, info: Any, rows: Ids | None) -> Any:
        """`obs`, in which ended episodes show their last observation, not the next one's first."""
        structure = Structure.of(obs)
        leaves = copy.deepcopy(structure.flatten(obs))
        for env in ended.nonzero()[0].tolist():
            listed = isinstance(info, list | tuple)
            final = ((info[env] if listed else info) or {}).get("final_obs")
            if final is not None and self.num_envs is not None and not listed:
                final = _row(final, env if rows is None else rows[env])
            if final is None and info is None:
                raise ValueError(
                    f"environment {env} ended, and with autoreset='same_step' its final "
                    "observation is in the info: pass the info that env.step returned"
                )
            if final is None:
                raise ValueError(
                    f"environment {env} ended, but its final observation is missing from the info, "
                    "which has no 'final_obs' for it: have the environment report it, as Isaac Lab "
                    "does with compute_final_obs=True"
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
        objects = () if self.num_envs else self.buffer.object_fields
        opaque = frozenset(filter(self._is_object, objects))
        before, now = _shapes(old, opaque), _shapes(new, opaque)
        if before != now:
            raise ValueError(
                f"an observation of {now} cannot follow one of {before}; if their shape changes, "
                "give the buffer storage=Objects('obs', 'next_obs')"
            )


def _ended(terminated: Any, truncated: Any, envs: int) -> Flags:
    ends = numbers("terminated", terminated).reshape(-1)
    cuts = numbers("truncated", truncated).reshape(-1)
    if len(ends) != envs or len(cuts) != envs:
        raise ValueError(
            f"terminated and truncated must each be one flag for each of the {envs} environments; "
            "for several, give the writer num_envs"
        )
    return np.logical_or(ends, cuts)


def _agreement(refused: Any, given: Any) -> bool | None:
    """Whether values are equal wherever the refused ones were finite. None if that is nowhere."""
    found = None
    with suppress(ValueError, TypeError):
        structure = Structure.of(refused)
        for old, new in zip(structure.flatten(refused), structure.flatten(given), strict=True):
            are_alike = is_numbers(old) and is_numbers(new) and np.shape(old) == np.shape(new)
            if are_alike and (sound := np.isfinite(old)).any():
                found = found is not False and bool((old == new)[sound].all())
    return found


def _object_rows(values: Any) -> NDArray[Any]:
    """One object for each row of a list or an array. Anything else has no leading axis."""
    return np.fromiter(values, object) if has_leading_axis(values) else np.array(None)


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


def _spread(batch: Any, rows: Ids, size: int, path: str) -> Any:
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
