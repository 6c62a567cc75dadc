"""Arms and tasks, and their expansion over a grid into points: fully resolved settings."""

import dataclasses
import inspect
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pertools.schemes import Scheme, presets
from pertools.schemes.base import migrate_settings
from pertools.schemes.spec import find_type, from_spec, keywords
from pertools.study.definition.tuning import Range, combinations, spread
from pertools.study.settings import BufferSettings, check_keys, field_names, located, table, text
from pertools.study.workloads import BUILT_IN, Custom, Workload
from pertools.support.checks import fits_in_memory, real_number, suggestion
from pertools.support.imports import import_object

MAX_ARMS = 10_000
# A study may be defined on a laptop and run on a cluster, so at first only more is refused.
LARGEST_MEMORY = 2**44
OWNERS = ("scheme", "buffer", "workload")
TASK_KEYS = ("name", "type", "range", "higher_is_better")
# Whose setting, and its name.
Key = tuple[str, str]
Grid = dict[str, Sequence[Any]]
Tuned = Mapping[str, Sequence[Any] | Range]


class Arm:
    """A named scheme, with settings and perhaps a grid of its own: one `[[arms]]` table.

    >>> from pertools import study
    >>> arm = study.Arm("steep", "Proportional", alpha=1.0, grid={"beta": [0, 0.5]})
    >>> [name for name, seed in study.Study("cliffwalk", [arm], seeds=1).runs()]
    ['steep beta=0', 'steep beta=0.5']

    Args:
        name: Its label, to which a grid appends its values. By default the scheme's name.
        scheme: A scheme or its class, a built-in scheme's or a preset's name (`"RankBased"`,
            `"cpprb"`), an import path, or a dict of a `type` and keywords.
        grid: Factors for this arm alone, each with a list of values.
        **settings: Keywords of the scheme, the buffer or the workload. They hold against the
            study's grid. Write `workload={"alpha": 1}` where two of the three share a name.
    """

    def __init__(
        self,
        name: str | None = None,
        scheme: Any = None,
        *,
        grid: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if scheme is None:
            if name is None:
                raise ValueError('an arm needs a scheme, such as scheme = "Proportional"')
            name, scheme = (name if isinstance(name, str) else None), name
        self.kind, self.keywords = _scheme_parts(scheme)
        words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})", "-", self.kind.__name__).lower()
        if isinstance(scheme, str) and scheme.removeprefix("presets.") in presets.__all__:
            words = scheme.removeprefix("presets.")
        self.name = words if name is None else text("an arm's name", name)
        self.settings = flatten(settings)
        self.grid = read_grid(grid)


def _scheme_parts(scheme: Any) -> tuple[type, dict[str, Any]]:
    given: dict[str, Any] = {}
    if isinstance(scheme, Mapping):
        given = dict(scheme)
        if "type" not in given:
            raise ValueError(f'the scheme {given!r} needs a type, such as type = "Proportional"')
        scheme = given.pop("type")
    found = scheme
    if isinstance(scheme, str):
        if (preset := scheme.removeprefix("presets.")) in presets.__all__:
            found = getattr(presets, preset)
        else:
            found = import_object(scheme) if ":" in scheme else find_type(scheme)
    if inspect.isfunction(found):
        found = found()
    if isinstance(found, Scheme):
        found, given = type(found), {**keywords(found), **given}
    if not (isinstance(found, type) and issubclass(found, Scheme)):
        raise TypeError(f"{scheme!r} is not a scheme: it must be a pertools.Scheme or a subclass")
    given = migrate_settings(found, given)
    check_keys(found.__name__, given, field_names(found))
    return found, given


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `workload.steps = 5` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in OWNERS and isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[text("a setting's name", key)] = value
    return flat


def read_grid(grid: Mapping[str, Any] | None, what: str = "the grid") -> Grid:
    factors = flatten(table(what, grid))
    for key, values in factors.items():
        if isinstance(values, np.ndarray):
            factors[key] = values = values.tolist()
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise TypeError(f"{what}'s {key} must be a list of values, not {values!r}")
        if not values:
            raise ValueError(f"{what}'s {key} has no values")
    return factors


def read_tuned(tune: Mapping[str, Any]) -> Tuned:
    return {
        key: Range.read(key, v) if isinstance(v, Mapping) else read_grid({key: v}, "[tune]")[key]
        for key, v in flatten(tune).items()
    }


def as_workload(given: Any) -> Workload:
    """From a workload or its name, or a training function or its import path."""
    if isinstance(given, str) and given in BUILT_IN:
        return BUILT_IN[given]()
    return given if isinstance(given, Workload) else Custom(given)


@dataclass(frozen=True)
class Task:
    """Settings of the workload or buffer that go together, and the scores that count as 0 and 1."""

    name: str
    settings: dict[str, Any]
    range: tuple[float, float] | None
    workload: Workload | None = None
    # None in a task that an earlier release pickled.
    higher_is_better: bool | None = None

    @classmethod
    def read(cls, given: Any, *, higher_is_better: bool) -> "Task":
        settings = table("a task", given)
        if "name" not in settings:
            raise ValueError(f'the task {settings!r} needs a name, such as name = "CartPole"')
        name = text("a task's name", settings.pop("name"))
        workload = settings.pop("type", None)
        ends = settings.pop("range", None)
        if ends is not None:
            what = f"the range of task {name!r}"
            if not isinstance(ends, list | tuple | np.ndarray) or len(ends) != 2:
                raise ValueError(
                    f"{what} must be the two scores that count as 0 and 1, such as [20, 500], "
                    f"not {ends!r}"
                )
            ends = tuple(real_number(f"each end of {what}", end, -math.inf) for end in ends)
            if ends[0] == ends[1]:
                raise ValueError(f"{what} has two equal ends: 0 and 1 need different scores")
            if higher_is_better and ends[0] > ends[1]:
                raise ValueError(
                    f"{what} falls, but a higher score is better: put the score that counts as 0 "
                    "first, or set higher_is_better = false in [report]"
                )
        return cls(name, flatten(settings), ends, workload, higher_is_better)


@dataclass(frozen=True)
class Point:
    """One arm at one point of the grid, on one task: all that a run needs but its seed.

    A point that is tuned stands for whichever of its `candidates` is chosen.
    """

    label: str
    name: str
    scheme: Scheme
    buffer: BufferSettings
    workload: Workload
    varied: dict[Key, str]
    task: str | None = None
    tuned: tuple[tuple[Key, str], ...] = ()
    candidates: tuple["Point", ...] = ()
    # For a control, its arm's label and which control it is.
    control_of: tuple[str, str] | None = None

    def check_memory(self, limit: int) -> None:
        for what, size in self.workload.sizes(self.buffer).items():
            fits_in_memory(what, size, "make it smaller", limit=limit)


def expand(
    arms: Sequence[Arm],
    tasks: Sequence[Task],
    grid: Grid,
    tune: Tuned,
    workload: Workload,
    buffer: BufferSettings,
    *,
    most: int,
    tries: int,
) -> list[Point]:
    """Every arm on every task at every combination of its factors, counted before any is built.

    An arm that is tuned over a range gets `tries` points.
    """
    each: Sequence[Task | None] = [*tasks] or [None]
    plans = [_Plan(arm, task, grid, tune, tries, workload) for arm in arms for task in each]
    for what, factors in (("the grid", grid), ("[tune]", tune)):
        for key in factors:
            found = [(plan, plan.find(key)) for plan in plans]
            if not any(setting for _, setting in found):
                known = dict.fromkeys(name for plan in plans for name in plan.known())
                raise ValueError(f"{what} has no setting {key!r}: {suggestion(key.lower(), known)}")
            if all(setting is None or setting in plan.own for plan, setting in found):
                raise ValueError(f"{what}'s {key} changes nothing: every arm sets its own")
    count = sum(math.prod(map(len, plan.factors.values())) * plan.tries for plan in plans)
    if count > most:
        raise ValueError(
            f"the grid makes {count:,} arms{', with tasks and tuning' * bool(tasks or tune)}, and "
            f"with these seeds the limit is {most:,}: vary fewer settings, or use fewer seeds"
        )
    points = [point for plan in plans for point in plan.points(buffer)]
    for (label, _), uses in Counter((point.label, point.task) for point in points).items():
        if uses > 1:
            raise ValueError(
                f"two arms are both {label!r}: give each arm its own name, "
                "and list each value of a grid once"
            )
    return points


class _Plan:
    """Which settings of one arm on one task are fixed, which vary and which are tuned."""

    def __init__(
        self, arm: Arm, task: Task | None, grid: Grid, tune: Tuned, tries: int, workload: Workload
    ) -> None:
        self.arm = arm
        self.task = task
        self.workload = task.workload if task and task.workload else workload
        self.where = f"arm {arm.name!r}" + (f" on task {task.name!r}" if task else "")
        self.names = {
            "scheme": field_names(arm.kind),
            "buffer": field_names(BufferSettings),
            "workload": self.workload.settings_known(),
        }
        fixed = {self._of_arm(key): value for key, value in arm.settings.items()}
        own_grid = {self._of_arm(key): values for key, values in arm.grid.items()}
        of_task = {self._of_task(task, key): v for key, v in task.settings.items()} if task else {}
        shared = {found: values for key, values in grid.items() if (found := self.find(key))}
        tuned = {found: values for key, values in tune.items() if (found := self.find(key))}
        if both := fixed.keys() & own_grid.keys():
            raise ValueError(f"arm {arm.name!r} sets {min(both)[1]} and also has it in its grid")
        if both := tuned.keys() & (shared | own_grid).keys():
            raise ValueError(
                f"{min(both)[1]} is in [tune] and also in the grid: keep it in [tune] to choose "
                "its best value, or in the grid to report on every value"
            )
        if task and (both := of_task.keys() & (shared | own_grid | tuned).keys()):
            section = "[tune]" if min(both) in tuned else "the grid"
            raise ValueError(f"task {task.name!r} sets {min(both)[1]}, which is also in {section}")
        self.own = fixed | own_grid
        self.fixed = of_task | fixed
        self.factors = {key: v for key, v in shared.items() if key not in self.own} | own_grid
        self.tuned = {key: values for key, values in tuned.items() if key not in self.own}
        self.lists = {key: v for key, v in self.tuned.items() if not isinstance(v, Range)}
        self.has_range = len(self.lists) < len(self.tuned)
        self.tries = tries if self.has_range else math.prod(map(len, self.lists.values()))
        if task and ("workload", "env") in self.factors:
            raise ValueError("a study with tasks cannot have env in its grid: make each a task")

    def known(self, owners: Sequence[str] = OWNERS) -> list[str]:
        return [name for owner in owners for name in self.names[owner]]

    def find(self, key: str, among: Sequence[str] = OWNERS) -> Key | None:
        prefix, _, name = key.rpartition(".")
        owners = [o for o in among if name in self.names[o] and prefix in ("", o)]
        if len(owners) > 1:
            choices = " or ".join(f"{owner}.{name}" for owner in owners)
            raise ValueError(f"{key!r} has more than one meaning here: write {choices}")
        return (owners[0], name) if owners else None

    def _of_arm(self, key: str) -> Key:
        if found := self.find(key):
            return found
        known = suggestion(key.lower(), ["name", "scheme", "grid", *self.known()])
        raise ValueError(f"arm {self.arm.name!r} has no setting {key!r}: {known}")

    def _of_task(self, task: Task, key: str) -> Key:
        if found := self.find(key, OWNERS[1:]):
            return found
        known = suggestion(key.lower(), [*TASK_KEYS, *self.known(OWNERS[1:])])
        raise ValueError(
            f"task {task.name!r} has no setting {key!r}, since the workload and buffer have none: "
            f"{known}"
        )

    def _tried(self) -> list[dict[Key, Any]]:
        if not self.has_range:
            return list(combinations(self.lists))
        defaults = {("scheme", f.name): f.default for f in dataclasses.fields(self.arm.kind)}
        defaults |= {("workload", name): v for name, v in self.workload.settings().items()}
        return spread(self.tuned, self.tries, defaults)

    def points(self, buffer: BufferSettings) -> Iterator[Point]:
        tried = self._tried()
        for grid_values in combinations(self.factors):
            with located(self.where):
                candidates = [self._point(grid_values, values, buffer) for values in tried]
            if len({candidate.tuned for candidate in candidates}) < len(candidates):
                raise ValueError(
                    f"[tune]'s ranges do not give {self.tries} different points of whole numbers: "
                    "lower points, list the values, or write the ends as decimals, such as 1.0"
                    if self.has_range
                    else "[tune] lists a value twice"
                )
            yield dataclasses.replace(
                candidates[0], candidates=tuple(candidates) * bool(self.tuned)
            )

    def _point(
        self, grid_values: dict[Key, Any], tried: dict[Key, Any], buffer: BufferSettings
    ) -> Point:
        settings: dict[str, dict[str, Any]] = {owner: {} for owner in OWNERS}
        for (owner, name), value in (self.fixed | grid_values | tried).items():
            settings[owner][name] = value
        scheme = _build_scheme(self.arm.kind, {**self.arm.keywords, **settings["scheme"]})
        workload = self.workload.changed(settings["workload"])
        buffer = dataclasses.replace(buffer, **settings["buffer"])
        if buffer.capacity is None:
            buffer = dataclasses.replace(buffer, capacity=workload.default_capacity())
        workload.check(scheme, buffer)
        resolved = {
            "scheme": keywords(scheme),
            "buffer": vars(buffer),
            "workload": workload.settings(),
        }
        varied, tuned = (
            {(owner, name): _short(resolved[owner].get(name)) for owner, name in keys}
            for keys in (grid_values, tried)
        )
        label = " ".join([self.arm.name, *(f"{key[1]}={value}" for key, value in varied.items())])
        task = self.task.name if self.task else None
        point = Point(
            label, self.arm.name, scheme, buffer, workload, varied, task, (*tuned.items(),)
        )
        point.check_memory(LARGEST_MEMORY)
        return point


def _build_scheme(kind: type, given: dict[str, Any]) -> Scheme:
    # TOML has no None, so a keyword whose default is None takes "none".
    optional = {f.name for f in dataclasses.fields(kind) if f.default is None} | {"clip"}
    settings = {name: from_spec(value, may_import=True) for name, value in given.items()}
    return kind(**{k: None if k in optional and v == "none" else v for k, v in settings.items()})


def _short(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.12g}"
    if dataclasses.is_dataclass(value):
        shown = [_short(part) for part in keywords(value).values() if part is not None]
        return f"{type(value).__name__}({', '.join(shown)})"
    return "none" if value is None else str(value)
