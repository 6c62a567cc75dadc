"""Running a study into a folder, from wherever an earlier run of it stopped."""

import os
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from joblib import cpu_count
from tqdm import tqdm

from pertools.study.assemble import assemble
from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.definition.grid import Point
from pertools.study.folder import (
    Meta,
    check_ours,
    claim,
    clear_derived,
    read_meta,
    table_names,
    unpack,
    write_meta,
    write_whole,
)
from pertools.study.results import Results
from pertools.study.running import backends
from pertools.study.running.manifest import UNWATCHED, Manifest
from pertools.study.settings import located, text
from pertools.support.bootstrap import iqm
from pertools.support.checks import memory_limit, whole_number

MAX_JOBS = 1024
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class PlannedRun:
    """One line of a dry run. `state` is "new", "stored" or "failed"; a failed run is repeated."""

    arm: str
    seed: int
    state: str
    task: str | None = None
    tuning: str = ""


def dry_run(
    study: Study | PathLike | None, out: PathLike | None = None, *, ray: str | None = None
) -> list[PlannedRun]:
    """The study's runs in order, each with its `arm`, `seed`, `state` and `task`. Writes nothing.

    Tuning runs come first, and have the values that they try as `tuning`.

    Args:
        study: A `Study`, the path of a study file, or None for the built-in study.
        out: A results folder, whose runs are "stored" or "failed". All others are "new".
        ray: As for `run`. It is not contacted, but sizes are not held against this machine.
    """
    study = study if isinstance(study, Study) else read(study)
    _check_memory(study, ray)
    manifest = Manifest(study)
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        check_ours(folder)

    def line(point: Point, seed: int, *, tuning: bool, known: bool = True) -> PlannedRun:
        state = _state(manifest.path(folder, point, seed)) if folder and known else "new"
        tried = " ".join(f"{name}={value}" for (_, name), value in point.tuned if tuning)
        return PlannedRun(point.label, seed, state, point.task, tried)

    lines = [line(c, seed, tuning=True) for seed in study.tuning_seeds for c in manifest.candidates]
    untuned = {(run.arm, run.task) for run in lines if run.state == "new"}
    scored = _chosen(manifest, folder) if folder else study.points
    return lines + [
        line(point, seed, tuning=False, known=(point.label, point.task) not in untuned)
        for seed in study.seeds
        for point in scored
    ]


def _check_memory(study: Study, ray: str | None) -> None:
    """On Ray only what a run reserves is known here; its worker checks the rest."""
    limit = memory_limit() if ray is None else study.resources.memory
    if limit is None:
        return
    for point in study.points:
        with located(f"arm {point.label!r}"):
            for candidate in point.candidates or [point]:
                candidate.check_memory(limit)


def _state(path: Path) -> str:
    outcome = unpack(path)
    return "new" if outcome is None else "failed" if outcome.failed else "stored"


def run(
    study: Study | PathLike | None,
    out: PathLike,
    *,
    jobs: int | None = None,
    ray: str | None = None,
    report: bool = True,
    progress: bool | None = None,
) -> Results:
    """Run what a folder lacks of a study, and write its tables and report there.

    >>> from pertools import study
    >>> small = study.Study(study.Cliffwalk(states=3), ["Uniform"], seeds=2)
    >>> study.run(small, "results", report=False).table("runs")["status"].tolist()
    ['ok', 'ok']

    Args:
        study: A `Study`, the path of a study file, or None for the built-in study.
        out: A new or empty folder, or that of an earlier run, which is then resumed.
        jobs: The number of processes, or -1 for one a core. By default runs stay in this process.
            On Ray, the most runs under way.
        ray: A Ray cluster: `"ray://HOST:10001"`, or on one of its nodes `"auto"` or `"HOST:6379"`.
        report: Whether to draw the figures and write `report.html`. Default True.
        progress: Whether to show a progress bar. By default only on a terminal.
    """
    study = study if isinstance(study, Study) else read(study)
    if jobs is not None:
        jobs = cpu_count() if jobs == -1 else whole_number("jobs", jobs, 1, MAX_JOBS)
    if ray is not None:
        text("ray", ray)
        if find_spec("ray") is None:
            raise ImportError("running on Ray needs it: pip install 'pertools[ray]'")
    _check_memory(study, ray)
    if not os.fspath(out):
        raise ValueError("the results folder has no name")
    # Absolute, since a training function may change the working directory.
    folder = Path(out).expanduser().absolute()
    manifest = Manifest(study)

    def complete(points: list[Point], *, tuning: bool) -> None:
        seeds = study.tuning_seeds if tuning else study.seeds
        missing = {  # Arms that differ only in name share their runs.
            path: (point, seed, UNWATCHED if tuning else study.recorder)
            for seed in seeds
            for point in points
            if _state(path := manifest.path(folder, point, seed)) != "stored"
        }
        if missing:
            _begin(folder, manifest.meta([] if tuning else points))
            total = len(points) * len(seeds)
            bar = tqdm(
                desc="tuning" if tuning else study.name, total=total, initial=total - len(missing),
                unit="run", disable=None if progress is None else not progress,
            )  # fmt: skip
            paths = list(missing)
            with bar, closing(_start(list(missing.values()), manifest, jobs, ray)) as finished:
                for index, packed in finished:
                    write_whole(paths[index], packed)
                    bar.update()

    with claim(folder):
        complete(manifest.candidates, tuning=True)
        scored = _chosen(manifest, folder)
        complete(scored, tuning=False)
        meta = manifest.meta(scored)
        stored = read_meta(folder)
        if not (stored and _is_complete(folder, stored, meta)):
            _begin(folder, meta)
            stored = assemble(folder, meta)
    results = Results(folder, stored)
    if report:
        results.report()
    return results


def _chosen(manifest: Manifest, folder: Path) -> list[Point]:
    """The study's points, each tuned one replaced by its best candidate (the first of equals)."""
    study = manifest.study

    def merit(candidate: Point) -> tuple[bool, float]:
        paths = (manifest.path(folder, candidate, seed) for seed in study.tuning_seeds)
        rows = [outcome.row for outcome in map(unpack, paths) if outcome]
        sign = 1 if study.labels.higher_is_better else -1
        scores = [sign * row["score"] for row in rows if row["status"] != "failed"]
        scores += [min(scores, default=-np.inf)] * (len(study.tuning_seeds) - len(scores))
        return all(row["status"] == "ok" for row in rows), float(iqm(np.array(scores)))

    return [max(point.candidates, key=merit, default=point) for point in study.points]


def _is_complete(folder: Path, stored: Meta, meta: Meta) -> bool:
    same = all(stored.get(key) == value for key, value in meta.items())
    whole = stored["finished"] == meta["planned"]
    return same and whole and table_names(folder, stored) == stored["tables"]


def _begin(folder: Path, meta: Meta) -> None:
    """From here until `assemble` ends, `study.json` says that there are no tables to trust."""
    if earlier := read_meta(folder):
        write_meta(folder, {**earlier, "finished": None})
        clear_derived(folder, earlier)
    write_meta(folder, {**meta, "tables": [], "report_files": [], "finished": None})


def _start(
    runs: list[backends.Run], manifest: Manifest, jobs: int | None, ray: str | None
) -> backends.Finished:
    sources = manifest.sources
    if ray is not None:
        return backends.on_ray(runs, sources, ray, jobs, manifest.study.resources)
    if jobs is not None and jobs > 1:
        # joblib would keep a pool of one in this process, where a crash takes the study with it.
        return backends.on_cores(runs, sources, max(min(jobs, len(runs)), 2))
    return backends.in_this_process(runs)
