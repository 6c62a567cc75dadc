"""A study as plain data: what `study.json` holds, and the key that names each stored run."""

import dataclasses
import datetime
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pertools.schemes.spec import columns, keywords, to_spec
from pertools.study.definition import Study
from pertools.study.definition.grid import Key, Point
from pertools.study.folder import FORMAT, FORMAT_VERSION, Meta, run_path
from pertools.study.running.usercode import own_version, read_code
from pertools.study.settings import RecorderSettings
from pertools.study.workloads import Custom

# Watching changes no score, and a tuning run is wanted for its score alone.
UNWATCHED = RecorderSettings(enabled=False)
# Columns of the runs and timings tables, which no setting may take.
RESERVED = (
    "arm", "seed", "name", "scheme", "score", "status", "error", "ess_fraction", "weight_mean",
    "wall_seconds", "buffer_share", "task", "normalized",
)  # fmt: skip


def plain(value: Any) -> Any:
    """`value` as JSON data."""
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        return str(value)
    raise TypeError(
        f"the setting {value!r} cannot be stored with the results: settings are numbers, text, "
        "None, or lists and dicts of those"
    )


def _user_objects(point: Point) -> Iterator[Any]:
    """Classes, functions and module names that the point's results may depend on."""
    values = [point.scheme]
    for value in values:
        if isinstance(value, tuple):
            values += value
        elif dataclasses.is_dataclass(value):
            yield type(value)
            values += keywords(value).values()
    if isinstance(point.workload, Custom):
        yield point.workload.function
    elif ":" in (env := getattr(point.workload, "env", "")):
        yield env.partition(":")[0]  # the module that registers the environment


class Manifest:
    """A study's keys and columns. The user's code is read now, before any run can change it."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.candidates = [candidate for point in study.points for candidate in point.candidates]
        every = [*study.points, *self.candidates]
        self.sources, self._digests = read_code(t for point in every for t in _user_objects(point))
        settings = [_settings(point) for point in every]
        self._names = _column_names(dict.fromkeys(key for row in settings for key in row))
        self._scored = {}
        self._tuning = {}
        for point, row in zip(every, settings, strict=True):
            self._scored[id(point)] = self._describe(point, row, study.recorder)
            if point.tuned:
                self._tuning[id(point)] = self._describe(point, row, UNWATCHED)

    def path(self, folder: Path, point: Point, seed: int) -> Path:
        """A run's file, named by a digest of all that decides it: not its arm's or task's name."""
        described = self._tuning if seed in self.study.tuning_seeds else self._scored
        return run_path(folder, described[id(point)]["key"], seed)

    def _describe(
        self, point: Point, settings: dict[Key, Any], recorder: RecorderSettings
    ) -> dict[str, Any]:
        identity = {
            "pertools": own_version(),
            "scheme": to_spec(point.scheme),
            "buffer": vars(point.buffer),
            "workload": plain(point.workload.identity()),
            "recorder": vars(recorder),
            "code": [self._digests[t] for t in _user_objects(point) if t in self._digests],
        }
        return {
            "key": hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24],
            "scheme": to_spec(point.scheme),
            "workload": point.workload.name,
            "columns": {
                "arm": point.label,
                **({} if point.task is None else {"task": point.task}),
                "name": point.name,
                "scheme": type(point.scheme).__name__,
                **{self._names[key]: value for key, value in settings.items()},
            },
        }

    def meta(self, scored: list[Point], counts: dict[str, int] | None = None) -> Meta:
        """What `study.json` says before these points are run. While tuning there are none.

        `counts` has each arm's number of seeds so far.
        """
        study = self.study
        names = self._names
        counts = counts or {point.label: len(study.seeds) for point in study.points}
        meta = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "name": study.name,
            "workload": ", ".join(dict.fromkeys(point.workload.name for point in study.points)),
            **vars(study.labels),
            "baseline": next(iter(study.baselines.values()), None),
            "baselines": study.baselines,
            "arms": list(dict.fromkeys(point.label for point in study.points)),
            "factors": list({names[key]: 0 for point in study.points for key in point.varied}),
            "tasks": {task.name: task.range for task in study.tasks},
            "more_baselines": study.more_baselines,
            "seeds": study.all_seeds[: max(counts.values())],
            "seed_counts": counts,
            "seeds_a_round": len(study.seeds),
            "max_seeds": len(study.all_seeds),
            "planned": sum(counts[point.label] for point in study.points),
            "recorder": vars(study.recorder),
            "points": [self._scored[id(point)] for point in scored],
            "tuning": {
                "factors": list({names[key]: 0 for c in self.candidates for key, _ in c.tuned}),
                "seeds": list(study.tuning_seeds),
                "spread": study.has_ranges,
                "points": [self._tuning[id(candidate)] for candidate in self.candidates],
            },
        }
        if controls := {p.label: p.control_of for p in study.points if p.control_of}:
            meta["controls"] = controls
        if study.opposite_tasks:
            meta["opposite_tasks"] = study.opposite_tasks
        if questions := {p.task: p.workload.question for p in study.points if p.workload.question}:
            meta["questions"] = questions
        return json.loads(json.dumps(meta))  # as it is read back, so that the two compare equal


def _settings(point: Point) -> dict[Key, Any]:
    scheme = {name: value for name, value in columns(point.scheme).items() if name != "scheme"}
    owners = {"scheme": scheme, "buffer": vars(point.buffer), "workload": point.workload.settings()}
    return {(owner, k): plain(v) for owner, part in owners.items() for k, v in part.items()}


def _column_names(keys: Iterable[Key]) -> dict[Key, str]:
    """A setting's own name, unless a result or an earlier setting has it. The workload is last."""
    names: dict[Key, str] = {}
    for owner, name in sorted(keys, key=lambda key: key[0] == "workload"):
        taken = name in RESERVED or name in names.values()
        names[owner, name] = f"{owner}_{name}" if taken else name
    return names
