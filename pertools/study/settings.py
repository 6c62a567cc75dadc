"""The plain sections of a study, and how their keys are checked."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pertools.support.checks import (
    TooLargeError,
    real_number,
    suggestion,
    true_or_false,
    whole_number,
)

T = TypeVar("T")


def store(frozen: object, **checked: object) -> None:
    """Keep checked values on a frozen dataclass, so that 1e3 and 1000 are the same setting."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)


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
class BufferSettings:
    """`[buffer]`. With `refresh_every` = k, every priority is made fresh before each k-th batch."""

    capacity: int | None = None
    min_size: int = 1
    refresh_every: int = 0

    def __post_init__(self) -> None:
        if self.capacity is not None:
            store(self, capacity=whole_number("capacity", self.capacity, 1, 2**62))
        store(
            self,
            min_size=whole_number("min_size", self.min_size, 1, self.capacity or 2**62),
            refresh_every=whole_number("refresh_every", self.refresh_every, 0, 2**62),
        )


@dataclass(frozen=True, kw_only=True)
class RecorderSettings:
    """`[recorder]`: how closely each run is watched. None of it changes a draw."""

    enabled: bool = True
    microscope: bool = True
    every: int | None = None
    max_batches: int = 256
    max_looks: int = 64
    max_histograms: int = 8
    by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        fields = self.by if isinstance(self.by, list | tuple) else [self.by]
        store(self, by=tuple(text("a field of the recorder's by", name) for name in fields))
        for name in ("enabled", "microscope"):
            store(self, **{name: true_or_false(name, getattr(self, name))})
        for name in ("max_batches", "max_looks", "max_histograms"):
            store(self, **{name: whole_number(name, getattr(self, name), 2, 10**6)})
        if self.every is not None:
            store(self, every=whole_number("every", self.every, 1, 2**62))


@dataclass(frozen=True, kw_only=True)
class Resources:
    """`[resources]`: what each run reserves on a Ray cluster. `memory` is in bytes."""

    cpus: float = 1
    gpus: float = 0
    memory: int | None = None

    def __post_init__(self) -> None:
        for name in ("cpus", "gpus"):
            if (share := real_number(name, getattr(self, name), above=name == "cpus")) > 1:
                whole_number(f"{name} above 1", share)
        if self.memory is not None:
            store(self, memory=whole_number("memory, in bytes such as 8e9,", self.memory, 2**20))


@dataclass(frozen=True, kw_only=True)
class Labels:
    """`[report]`: what the score and the curve are, and which way is better."""

    score_label: str = "score"
    curve_label: str = "value"
    step_label: str = "step"
    higher_is_better: bool = True
    log_scale: bool = False
    # Whether the curve is in the score's units, so that a task's range applies to it.
    curve_is_score: bool = True

    def __post_init__(self) -> None:
        for name in ("score_label", "curve_label", "step_label"):
            text(name, getattr(self, name))
        for name in ("higher_is_better", "log_scale", "curve_is_score"):
            store(self, **{name: true_or_false(name, getattr(self, name))})
