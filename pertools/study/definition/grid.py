"""Arms, and their expansion over a grid into points: fully resolved settings."""

import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pertools.schemes import Scheme, presets
from pertools.schemes.spec import find_type, from_spec, keywords
from pertools.study.settings import BufferSettings, check_keys, field_names, table, text
from pertools.study.workloads import Workload
from pertools.support.checks import fits_in_memory, suggestion
from pertools.support.imports import import_object

MAX_ARMS = 10_000
# A study may be defined on a laptop and run on a cluster, so at first only more is refused.
LARGEST_MEMORY = 2**44
OWNERS = ("scheme", "buffer", "workload")
# Whose setting, and its name.
Key = tuple[str, str]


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


def read_grid(grid: Mapping[str, Any] | None) -> dict[str, Sequence[Any]]:
    factors = flatten(table("grid", {} if grid is None else grid))
    for key, values in factors.items():
        if isinstance(values, np.ndarray):
            factors[key] = values = values.tolist()
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise TypeError(f"the grid's {key} must be a list of values, not {values!r}")
        if not values:
            raise ValueError(f"the grid's {key} has no values")
    return factors


@dataclass(frozen=True)
class Point:
    """One arm at one place in the grid: all that a run needs but its seed."""

    label: str
    name: str
    scheme: Scheme
    buffer: BufferSettings
    workload: Workload
    varied: dict[Key, str]

    def check_memory(self, limit: int) -> None:
        for what, size in self.workload.sizes(self.buffer).items():
            fits_in_memory(what, size, "make it smaller", limit=limit)


def expand(
    arms: Sequence[Arm],
    grid: Mapping[str, Sequence[Any]],
    workload: Workload,
    buffer: BufferSettings,
    *,
    most: int = MAX_ARMS,
) -> list[Point]:
    """Every arm at every combination of the factors that it has, counted before any is built."""
    plans = [_Plan(arm, grid, workload) for arm in arms]
    for key in grid:
        if not any(key in plan.shared for plan in plans):
            if any(plan.find(key) for plan in plans):
                raise ValueError(f"the grid's {key} changes nothing: every arm sets its own")
            known = dict.fromkeys(name for plan in plans for name in plan.known())
            raise ValueError(f"the grid has no setting {key!r}: {suggestion(key.lower(), known)}")
    count = sum(math.prod(map(len, plan.factors.values())) for plan in plans)
    if count > most:
        raise ValueError(
            f"the grid makes {count:,} arms, and with these seeds the limit is {most:,}: "
            "vary fewer settings at once, or use fewer seeds"
        )
    points = [point for plan in plans for point in plan.points(buffer)]
    labels: set[str] = set()
    for point in points:
        if point.label in labels:
            raise ValueError(
                f"two arms are both {point.label!r}: give each arm its own name, "
                "and list each value of a grid once"
            )
        labels.add(point.label)
    return points


class _Plan:
    """Which of an arm's settings are fixed, and which vary."""

    def __init__(self, arm: Arm, grid: Mapping[str, Sequence[Any]], workload: Workload) -> None:
        self.arm, self.workload = arm, workload
        self.names = {
            "scheme": field_names(arm.kind),
            "buffer": field_names(BufferSettings),
            "workload": workload.settings_known(),
        }
        self.fixed = {self.require(key): value for key, value in arm.settings.items()}
        own = {self.require(key): values for key, values in arm.grid.items()}
        if both := [name for owner, name in own if (owner, name) in self.fixed]:
            raise ValueError(f"arm {arm.name!r} sets {both[0]} and also has it in its grid")
        self.shared = {
            key: found
            for key in grid
            if (found := self.find(key)) and found not in self.fixed and found not in own
        }
        self.factors = {**{found: grid[key] for key, found in self.shared.items()}, **own}

    def known(self) -> list[str]:
        return [name for names in self.names.values() for name in names]

    def find(self, key: str) -> Key | None:
        prefix, _, name = key.rpartition(".")
        owners = [o for o in OWNERS if name in self.names[o] and prefix in ("", o)]
        if len(owners) > 1:
            choices = " or ".join(f"{owner}.{name}" for owner in owners)
            raise ValueError(f"{key!r} has more than one meaning here: write {choices}")
        return (owners[0], name) if owners else None

    def require(self, key: str) -> Key:
        if found := self.find(key):
            return found
        known = suggestion(key.lower(), ["name", "scheme", "grid", *self.known()])
        raise ValueError(f"arm {self.arm.name!r} has no setting {key!r}: {known}")

    def points(self, buffer: BufferSettings) -> Iterator[Point]:
        for values in itertools.product(*self.factors.values()):
            chosen = dict(zip(self.factors, values, strict=True))
            try:
                yield self._point(chosen, buffer)
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, ValueError) else TypeError
                raise kind(f"arm {self.arm.name!r}: {error}") from error

    def _point(self, chosen: dict[Key, Any], buffer: BufferSettings) -> Point:
        settings: dict[str, dict[str, Any]] = {owner: {} for owner in OWNERS}
        for (owner, name), value in {**self.fixed, **chosen}.items():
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
        varied = {(owner, name): _short(resolved[owner][name]) for owner, name in chosen}
        label = " ".join([self.arm.name, *(f"{key[1]}={value}" for key, value in varied.items())])
        point = Point(label, self.arm.name, scheme, buffer, workload, varied)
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
