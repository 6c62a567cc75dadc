"""Running a study into a folder, from wherever an earlier run of it stopped."""

import os
import warnings
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from joblib import cpu_count
from tqdm import tqdm

from pertools.study.assemble import assemble
from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.definition.grid import Point
from pertools.study.folder import (
    Meta,
    begin,
    check_ours,
    claim,
    first_verdicts,
    read_meta,
    table_names,
    unpack,
    write_whole,
)
from pertools.study.results import Results
from pertools.study.running import backends, choices
from pertools.study.running.manifest import UNWATCHED, Manifest
from pertools.study.running.slurm import LOGS, executor, on_slurm
from pertools.study.settings import counted, located, text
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
    study: Study | PathLike | None,
    out: PathLike | None = None,
    *,
    ray: str | None = None,
    slurm: str | None = None,
) -> list[PlannedRun]:
    """The study's runs in order, each with its `arm`, `seed`, `state` and `task`. Writes nothing.

    Tuning runs come first, and have the values that they try as `tuning`. Under `max_seeds`, a
    round is listed once the one before it is stored.

    Args:
        study: A `Study`, the path of a study file, or None for the built-in study.
        out: A results folder, whose runs are "stored" or "failed". All others are "new".
        ray: As for `run`. It is not contacted, but sizes are not held against this machine.
        slurm: As for `run`, and likewise.
    """
    study = study if isinstance(study, Study) else read(study)
    _check_memory(study, remote=ray is not None or slurm is not None)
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
    scored = choices.chosen(manifest, folder) if folder else study.points
    *_, last = choices.rounds(manifest, None if untuned else folder, scored)
    return lines + [
        line(point, seed, tuning=False, known=(point.label, point.task) not in untuned)
        for point, seed in _planned(scored, last)
    ]


def _planned(points: list[Point], meta: Meta) -> list[tuple[Point, int]]:
    """Seed by seed, so that a stop leaves no bias."""
    counts = meta["seed_counts"]
    seeds = enumerate(meta["seeds"])
    return [(point, seed) for at, seed in seeds for point in points if at < counts[point.label]]


def _check_memory(study: Study, *, remote: bool) -> None:
    """On a cluster only what a run reserves is known here; its worker checks the rest."""
    limit = study.resources.memory if remote else memory_limit()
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
    slurm: str | None = None,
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
            On Ray or Slurm, the most runs under way.
        ray: A Ray cluster: `"ray://HOST:10001"`, or on one of its nodes `"auto"` or `"HOST:6379"`.
        slurm: A Slurm partition, to which the runs go as job arrays. The run of a job that is
            killed or out of time is left to do, with a warning.
        report: Whether to draw the figures and write `report.html`. Default True.
        progress: Whether to show a progress bar. By default only on a terminal.
    """
    study = study if isinstance(study, Study) else read(study)
    if jobs is not None:
        jobs = cpu_count() if jobs == -1 else whole_number("jobs", jobs, 1, MAX_JOBS)
    if slurm is not None and ray is not None:
        raise ValueError("run on Ray or on Slurm, not both")
    if ray is not None:
        text("ray", ray)
        if find_spec("ray") is None:
            raise ImportError("running on Ray needs it: pip install 'pertools[ray]'")
    _check_memory(study, remote=ray is not None or slurm is not None)
    if not os.fspath(out):
        raise ValueError("the results folder has no name")
    # Absolute, since a training function may change the working directory.
    folder = Path(out).expanduser().absolute()
    manifest = Manifest(study)
    cluster = None
    if slurm is not None:
        cluster = executor(folder, text("slurm", slurm), jobs, study.resources)

    def complete(planned: list[tuple[Point, int]], meta: Meta, *, tuning: bool) -> int:
        """Returns how many runs are still to do."""
        missing = {  # Arms that differ only in name share their runs.
            path: (point, seed, UNWATCHED if tuning else study.recorder)
            for point, seed in planned
            if _state(path := manifest.path(folder, point, seed)) != "stored"
        }
        if not missing:
            return 0
        begin(folder, meta)
        bar = tqdm(
            desc="tuning" if tuning else study.name, total=len(planned), unit="run",
            initial=len(planned) - len(missing), disable=None if progress is None else not progress,
        )  # fmt: skip
        paths = list(missing)
        runs = list(missing.values())
        if cluster is None:
            started = _start(runs, manifest, jobs, ray)
        else:
            started = on_slurm(runs, paths, manifest.sources, cluster)
        with bar, closing(started) as finished:
            for index, packed in finished:
                write_whole(paths[index], packed)
                bar.update()
        return sum(not path.exists() for path in paths)

    with claim(folder):
        meta = manifest.meta([])
        meta["first_verdicts"] = first = first_verdicts(read_meta(folder), meta)
        tried = [(point, seed) for seed in study.tuning_seeds for point in manifest.candidates]
        left = complete(tried, meta, tuning=True)
        if not left:
            scored = choices.chosen(manifest, folder)
            # A failed run is tried once, not in every round.
            done: set[tuple[int, int]] = set()
            for plan in choices.rounds(manifest, folder, scored):
                meta = plan | {"first_verdicts": first}
                new = [(p, seed) for p, seed in _planned(scored, meta) if (id(p), seed) not in done]
                left = complete(new, meta, tuning=False)
                done |= {(id(point), seed) for point, seed in new}
        stored = read_meta(folder)
        if not (stored and _is_complete(folder, stored, meta)):
            begin(folder, meta)
            stored = assemble(folder, meta)
    if left:
        warnings.warn(
            f"{counted(left, 'job')} ended without a result: killed, or out of time or memory. "
            f"{folder / LOGS} has the logs. Run the study again to go on, perhaps with more "
            "[resources]",
            stacklevel=2,
        )
    results = Results(folder, stored)
    if report and stored["finished"]:
        results.report()
    return results


def _is_complete(folder: Path, stored: Meta, meta: Meta) -> bool:
    same = all(stored.get(key) == value for key, value in meta.items())
    whole = stored["finished"] == meta["planned"]
    return same and whole and table_names(folder, stored) == stored["tables"]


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
