"""Which fields of a step tell that its episode has ended, and how."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.fields import Field
from pertools.support.arrays import as_pandas, to_numpy
from pertools.support.checks import one_of, suggestion

Flags = NDArray[np.bool_]

# Nothing follows "terminated". "truncated" cuts an episode short. "done" is either of the two.
MEANINGS = ("terminated", "truncated", "done")
# What D4RL, Minari, RLDS, Dreamer, Dopamine, RLlib, Stable-Baselines3, Brax, Isaac Lab, TorchRL and
# LeRobot call them. These words have other uses too, so such a field is a flag only if it holds
# one value a step, and only 1 or True raises it.
OTHER_NAMES = {
    "terminated": (
        "terminal", "terminals", "is_terminal", "termination", "terminations", "terminateds",
        "next.terminated",
    ),
    "truncated": (
        "timeout", "timeouts", "time_outs", "truncation", "truncations", "truncateds",
        "TimeLimit.truncated", "next.truncated",
    ),
    "done": ("dones", "is_last", "episode_end", "next.done"),
}  # fmt: skip
_LIKE_A_FLAG = re.compile(r"(^|\.)d$|done|termin|trunc|game_?over", re.IGNORECASE)


class EndFlags:
    """The fields that end an episode: the usual ones, and those that a user has named.

    Args:
        named: Further fields, each with its meaning, as in `{"game_over": "terminated"}`. The
            meaning `None` says that a field with a usual name is no flag.
    """

    def __init__(self, named: Mapping[str, str | None] | None = None) -> None:
        named = {} if named is None else named
        if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
            raise TypeError(
                "end_flags must give each field its meaning, as in {'game_over': 'terminated'}, "
                f"not {named!r:.80}"
            )
        self.named = dict(named)
        for name, meaning in named.items():
            if meaning is not None:
                one_of(f"the meaning of {name!r}", meaning, MEANINGS)
        usual = {name: meaning for meaning in MEANINGS for name in (meaning, *OTHER_NAMES[meaning])}
        self._meanings = {
            name: meaning for name, meaning in (usual | self.named).items() if meaning
        }
        self._certain = {*MEANINGS, *named}
        self._keys = {key for name in self._meanings for key in (name, *name.split("."))}

    def ends(self, item: Any) -> bool:
        """Whether this item is the last of its episode."""
        for name, value in self._values(item):
            if value is not False and value is not np.False_:
                flags = _numbers(value)
                if flags is not None and self._raised(name, flags[None])[0]:
                    return True
        return False

    def ends_of(self, items: Any, count: int) -> Flags:
        """`ends` for each of `count` items, given with a leading axis or as a list."""
        whole = isinstance(items, list) or (isinstance(items, np.ndarray) and items.dtype.hasobject)
        if whole and len(items) == count:
            return np.fromiter(map(self.ends, items), bool, count)
        ends = np.zeros(count, bool)
        for name, value in self._values(items):
            flags = _numbers(value)
            if flags is not None and flags.shape[:1] == (count,):
                ends |= self._raised(name, flags)
        return ends

    def check(self, names: Sequence[str]) -> None:
        """Refuse a named flag that these fields lack. With no flag, warn of a likely one."""
        self._check_named(names)
        unknown = [name for name in names if name not in self.named and _LIKE_A_FLAG.search(name)]
        if unknown and self._meanings.keys().isdisjoint(names):
            name = unknown[0]
            warnings.warn(
                f"the steps have no end flag, so views go on over {name!r}. If that is true at an "
                f"episode's last step, build the buffer with end_flags={{{name!r}: 'done'}}; "
                f"otherwise store a 'terminated' too, or say end_flags={{{name!r}: None}}",
                stacklevel=2,
            )

    def _check_named(self, names: Sequence[str]) -> None:
        for name, meaning in self.named.items():
            if meaning and name not in names:
                raise ValueError(
                    f"end_flags names the field {name!r}, which the step lacks: "
                    f"{suggestion(name, names)}"
                )

    def without_guesses(self, names: Sequence[str]) -> "EndFlags":
        """Flags under which none of these fields counts for having one of the `OTHER_NAMES`."""
        guessed = (self._meanings.keys() - self._certain).intersection(names)
        return EndFlags(self.named | dict.fromkeys(sorted(guessed))) if guessed else self

    def among(self, fields: Sequence[Field]) -> "FlagFields":
        """The flags among a step's fields."""
        self._check_named([field.name for field in fields])
        found = []
        for leaf, field in enumerate(fields):
            name, certain = field.name, field.name in self._certain
            if name not in self._meanings:
                continue
            if not _is_flag(name, field.dtype, field.shape, certain):
                if certain:
                    raise ValueError(
                        f"field {name!r} must be one flag for each environment, not {field.dtype} "
                        f"of shape {field.shape}; for several, give the writer num_envs"
                    )
            else:
                found.append((leaf, self._meanings[name], certain))
        return FlagFields(found)

    def _values(self, item: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        if type(item) in (tuple, list):
            item = {str(place): value for place, value in enumerate(item if self.named else ())}
        elif type(item) is not dict and not isinstance(item, Mapping):
            item = item if (table := as_pandas(item)) is None else table
            item = {key: getattr(item, key) for key in self._keys if hasattr(item, key)}
        for key in self._keys.intersection(item):
            if path + key in self._meanings:
                yield path + key, item[key]
            elif isinstance(item[key], Mapping | tuple):
                yield from self._values(item[key], f"{path}{key}.")

    def _raised(self, name: str, flags: NDArray[Any]) -> Any:
        if name in self._certain:
            return flags.any(axis=tuple(range(1, flags.ndim)))
        usable = _is_flag(name, flags.dtype, flags.shape[1:], False)
        return flags.reshape(-1) == 1 if usable else np.zeros(len(flags), bool)


class FlagFields:
    """Reads the end flags from steps that are given as a list of leaves with a leading axis."""

    def __init__(self, found: list[tuple[int, str, bool]]) -> None:
        self._found = found
        self.leaves = [leaf for leaf, _, _ in found]
        meanings = {meaning for _, meaning, _ in found}
        self._terminal_meaning = "terminated" if "terminated" in meanings else "done"
        self._less_truncated = self._terminal_meaning == "done" and "truncated" in meanings

    def ended(self, leaves: Any, meanings: tuple[str, ...] = MEANINGS) -> Any:
        """Which steps raise a flag of one of these meanings. None if there is no such flag."""
        ended = None
        for leaf, meaning, certain in self._found:
            if meaning in meanings:
                flags = leaves[leaf].ravel()
                if certain and type(flags) is np.ndarray:
                    flags = flags.astype(bool, copy=False)  # faster than a comparison
                else:
                    flags = flags != 0 if certain else flags == 1
                ended = flags if ended is None else ended | flags
        return ended

    @property
    def sole_terminal(self) -> int | None:
        """The leaf that is not 0 just where `terminal` is true, if one leaf tells that."""
        found = [flag for flag in self._found if flag[1] == self._terminal_meaning]
        if len(found) != 1 or self._less_truncated:
            return None
        leaf, _, certain = found[0]
        return leaf if certain else None

    def terminal(self, leaves: Any) -> Any:
        """After which steps there is nothing to bootstrap from. None if no flag can tell."""
        ended = self.ended(leaves, (self._terminal_meaning,))
        if ended is None or not self._less_truncated:
            return ended
        return ended & ~self.ended(leaves, ("truncated",))


def _is_flag(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], certain: bool) -> bool:
    kinds = "b" if name == "timeout" and not certain else "biuf"  # A number there is a duration.
    return shape in ((), (1,)) and dtype.kind in kinds


def _numbers(value: Any) -> NDArray[Any] | None:
    """None for what is no flag. If it is also no valid field, storing it says so."""
    try:
        array = to_numpy(value, "an episode's end")
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None
