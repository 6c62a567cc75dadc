"""Control arms: each changes one thing about a prioritized arm, to show why it gains or loses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pertools.schemes import Scheme, Uniform
from pertools.study.definition.grid import Point
from pertools.study.settings import check_keys
from pertools.support.checks import true_or_false, whole_number

MEAN_WEIGHT = "mean weight 1"
SAME_OBJECTIVE = "same objective"
FRESH = "fresh priorities"
CONTROLS = (MEAN_WEIGHT, SAME_OBJECTIVE, FRESH)


def control_points(points: Sequence[Point], controls: Any) -> list[Point]:
    """The controls of the prioritized `points`. `controls` is as `Study` takes it."""
    every = None
    if isinstance(controls, Mapping):
        check_keys("[controls]", controls, ["refresh_every"])
        if "refresh_every" in controls:
            every = whole_number("[controls]'s refresh_every", controls["refresh_every"])
    elif not true_or_false("controls", controls):
        return []
    added = [
        c for point in points if _is_prioritized(point.scheme) for c in _controls(point, every)
    ]
    if taken := {point.label for point in points} & {control.label for control in added}:
        raise ValueError(f"{min(taken)!r} is the name of a control: give that arm another")
    return added


def _is_prioritized(scheme: Scheme) -> bool:
    """Whether some stored items may be drawn more often than others."""
    return type(scheme) is not Uniform or scheme.fade is not None or scheme.revisit > 0


def _controls(point: Point, every: int | None) -> Iterator[Point]:
    changes = {MEAN_WEIGHT: {"normalize": "mean"}, SAME_OBJECTIVE: {"draw": "reweighted"}}
    for control, keywords in changes.items():
        # A scheme may refuse a setting. The findings then say that its control is missing.
        with suppress(ValueError):
            yield _control(point, control, keywords)
    if every := point.workload.fresh_every if every is None else every:
        # An arm that is refreshed more often already must not get staler priorities.
        yield _control(point, FRESH, {}, min(every, point.buffer.refresh_every or every))


def _control(point: Point, control: str, keywords: dict[str, str], every: int = 0) -> Point:
    scheme = replace(point.scheme, **keywords)  # type: ignore[arg-type]
    buffer = replace(point.buffer, refresh_every=every or point.buffer.refresh_every)
    return replace(
        point,
        label=f"{point.label} ({control})",
        name=f"{point.name} ({control})",
        scheme=scheme,
        buffer=buffer,
        candidates=tuple(_control(c, control, keywords, every) for c in point.candidates),
        control_of=(point.label, control),
    )
