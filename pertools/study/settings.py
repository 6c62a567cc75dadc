"""The plain sections of a study, and how their keys are checked."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pertools.support.checks import (
    TooLargeError,
    real_number,
    suggestion,
    true_or_false,
    whole_number,
)
from pertools.support.frozen import Checked, setting, store

T = TypeVar("T")


def count(name: str, value: object) -> int:
    return whole_number(name, value, 1, 2**62)


def several(name: str, values: Any, check: Callable[[str, Any], T]) -> tuple[T, ...]:
    """A checked list, for which a single value may stand."""
    return tuple(check(name, value) for value in (values if np.ndim(values) else [values]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TypeError(f"{name} must be text that is not empty, not {value!r}")
    return value


def table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a table of settings, not {value!r}")
    return dict(value or {})


def by_name(kind: str, tables: Any) -> Any:
    """`[arms.a]` or `[tasks.a]` as the list that `[[arms]]` or `[[tasks]]` gives."""
    if not isinstance(tables, Mapping):
        return tables
    if not all(isinstance(settings, Mapping) for settings in tables.values()):
        raise ValueError(f"start each {kind} with [[{kind}s]], in double brackets")
    return [{"name": name, **settings} for name, settings in tables.items()]


@contextmanager
def located(where: object) -> Iterator[None]:
    """Start the message of a mistake with where it is."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = next(k for k in (TooLargeError, ValueError, TypeError) if isinstance(error, k))
        raise kind(f"{where}: {error}") from error


def check_keys(where: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for key in given:
        if key not in names:
            near = str(key).strip().lower()
            raise ValueError(f"{where} has no setting {key!r}: {suggestion(near, names)}")


def field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def build(kind: type[T], where: str, settings: object) -> T:
    """A dataclass from a table of its keywords; one that is already built passes through."""
    if isinstance(settings, kind):
        return settings
    given = table(where, settings)
    check_keys(where, given, field_names(kind))
    return kind(**given)


@dataclass(frozen=True, kw_only=True)
class BufferSettings(Checked):
    """`[buffer]`. With `refresh_every` = k, every priority is made fresh before each k-th batch."""

    capacity: int | None = setting(None, count)
    min_size: int = setting(1, count)
    refresh_every: int = setting(0, whole_number, 0, 2**62)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("min_size", self.min_size, high=self.capacity)


@dataclass(frozen=True, kw_only=True)
class RecorderSettings(Checked):
    """`[recorder]`: how closely each run is watched. None of it changes a draw."""

    enabled: bool = setting(True, true_or_false)
    microscope: bool = setting(True, true_or_false)
    every: int | None = setting(None, count)
    max_batches: int = setting(256, whole_number, 2, 10**6)
    max_looks: int = setting(64, whole_number, 2, 10**6)
    max_histograms: int = setting(8, whole_number, 2, 10**6)
    by: tuple[str, ...] = setting((), several, text)
    seeds: int | None = setting(None, count)

    def records(self, seed: int) -> bool:
        return self.enabled and (self.seeds is None or seed < self.seeds)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """`[resources]`: what each run reserves on Ray or Slurm. `memory` is in bytes."""

    cpus: float = 1
    gpus: float = 0
    memory: int | None = None
    # Slurm's time limit. Without one, the partition's holds.
    minutes: int | None = None

    def __post_init__(self) -> None:
        for name in ("cpus", "gpus"):
            if (share := real_number(name, getattr(self, name), above=name == "cpus")) > 1:
                whole_number(f"{name} above 1", share)
        if self.minutes is not None:
            store(self, minutes=count("minutes", self.minutes))
        if self.memory is not None:
            store(self, memory=whole_number("memory, in bytes such as 8e9,", self.memory, 2**20))


@dataclass(frozen=True, kw_only=True)
class Labels(Checked):
    """`[report]`: what the score and the curve are, and which way is better."""

    score_label: str = setting("score", text)
    curve_label: str = setting("value", text)
    step_label: str = setting("step", text)
    higher_is_better: bool = setting(True, true_or_false)
    log_scale: bool = setting(False, true_or_false)
    # Whether the curve is in the score's units, so that a task's range applies to it.
    curve_is_score: bool = setting(True, true_or_false)
