"""A study as plain data: what `study.json` holds, and the key that names each stored run."""

import dataclasses
import datetime
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import pertools
from pertools.schemes.spec import columns, keywords, to_spec
from pertools.study.definition import Study
from pertools.study.definition.grid import Key, Point
from pertools.study.folder import FORMAT, FORMAT_VERSION
from pertools.study.running.usercode import Sources, find_sources, fingerprint, is_ours
from pertools.study.workloads import Custom

# Columns of the runs and timings tables, which no setting may take.
RESERVED = (
    "arm", "seed", "name", "scheme", "score", "status", "error", "ess_fraction", "weight_mean",
    "wall_seconds", "buffer_share",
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


class CodeIndex:
    """The user's code behind a study's points, each piece read once."""

    def __init__(self) -> None:
        self._sources: dict[str, Sources | None] = {}
        self._fingerprints: dict[Any, str] = {}

    def all_sources(self) -> tuple[Sources, ...]:
        return tuple(sources for sources in self._sources.values() if sources)

    def digests(self, point: Point) -> list[str]:
        found = []
        for thing in _user_objects(point):
            module = thing if isinstance(thing, str) else thing.__module__
            if is_ours(module):
                continue
            if module not in self._sources:
                self._sources[module] = find_sources(module)
            if thing not in self._fingerprints:
                sources = self._sources[module]
                # What is loaded counts too: a file may have been edited since its import.
                loaded = "" if thing is module else fingerprint(thing, with_globals=not sources)
                self._fingerprints[thing] = (sources.digest() if sources else "") + loaded
            found.append(self._fingerprints[thing])
        return found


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


def _key(point: Point, study: Study, code: CodeIndex) -> str:
    identity = {
        "pertools": pertools.__version__,
        "scheme": to_spec(point.scheme),
        "buffer": vars(point.buffer),
        "workload": plain(point.workload.identity()),
        "recorder": vars(study.recorder),
        "code": code.digests(point),
    }
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]


def _settings(point: Point) -> dict[Key, Any]:
    scheme = {name: value for name, value in columns(point.scheme).items() if name != "scheme"}
    owners = {"scheme": scheme, "buffer": vars(point.buffer), "workload": point.workload.settings()}
    return {(owner, k): plain(v) for owner, part in owners.items() for k, v in part.items()}


def _column_names(keys: list[Key]) -> dict[Key, str]:
    """A setting's own name, unless a result or an earlier setting has it."""
    names: dict[Key, str] = {}
    for owner, name in sorted(keys, key=lambda key: key[0] == "workload"):
        taken = name in RESERVED or name in names.values()
        names[owner, name] = f"{owner}_{name}" if taken else name
    return names


def describe(study: Study, code: CodeIndex) -> dict[str, Any]:
    """All of `study.json` that is known before the runs."""
    settings = [_settings(point) for point in study.points]
    names = _column_names(list(dict.fromkeys(key for row in settings for key in row)))
    factors = dict.fromkeys(names[key] for point in study.points for key in point.varied)
    points = [
        {
            "key": _key(point, study, code),
            "scheme": to_spec(point.scheme),
            "columns": {
                "arm": point.label,
                "name": point.name,
                "scheme": type(point.scheme).__name__,
                **{names[key]: value for key, value in row.items()},
            },
        }
        for point, row in zip(study.points, settings, strict=True)
    ]
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "name": study.name,
        "workload": study.workload.name,
        **vars(study.labels),
        "baseline": next(iter(study.baselines.values()), None),
        "baselines": study.baselines,
        "arms": [point.label for point in study.points],
        "factors": list(factors),
        "seeds": list(study.seeds),
        "planned": len(points) * len(study.seeds),
        "recorder": vars(study.recorder),
        "points": points,
    }
