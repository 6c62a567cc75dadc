"""Running a study into a folder, from wherever an earlier run of it stopped."""

import json
import os
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from joblib import cpu_count
from tqdm import tqdm

from pertools.study.assemble import assemble
from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.folder import (
    check_ours,
    claim,
    clear_derived,
    read_meta,
    run_path,
    unpack,
    write_meta,
    write_whole,
)
from pertools.study.results import Results
from pertools.study.running import backends
from pertools.study.running.manifest import CodeIndex, describe
from pertools.study.settings import text
from pertools.support.checks import TooLargeError, memory_limit, whole_number

MAX_JOBS = 1024
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class PlannedRun:
    """One line of a dry run. `state` is "new", "stored" or "failed"; a failed run is repeated."""

    arm: str
    seed: int
    state: str


def dry_run(
    study: Study | PathLike | None, out: PathLike | None = None, *, ray: str | None = None
) -> list[PlannedRun]:
    """The study's runs in order, each with its `arm`, `seed` and `state`. Writes nothing.

    Args:
        study: A `Study`, the path of a study file, or None for the built-in study.
        out: A results folder, whose runs are "stored" or "failed". All others are "new".
        ray: As for `run`. It is not contacted, but sizes are not held against this machine.
    """
    study = study if isinstance(study, Study) else read(study)
    _check_memory(study, ray)
    meta = describe(study, CodeIndex())
    if out is not None:
        check_ours(Path(out))
    return [
        PlannedRun(arm, seed, "new" if out is None else _state(run_path(Path(out), p["key"], seed)))
        for seed in study.seeds
        for arm, p in zip(meta["arms"], meta["points"], strict=True)
    ]


def _check_memory(study: Study, ray: str | None) -> None:
    """On Ray only what a run reserves is known here; its worker checks the rest."""
    limit = memory_limit() if ray is None else study.resources.memory
    for point in study.points if limit else ():
        try:
            point.check_memory(limit)
        except TooLargeError as error:
            raise TooLargeError(f"arm {point.label!r}: {error}") from None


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
    code = CodeIndex()
    # As it will be read back, so that the two compare equal.
    meta = json.loads(json.dumps(describe(study, code)))

    with claim(folder):
        paths, runs = _missing(study, meta, folder)
        earlier = read_meta(folder)
        if earlier and not runs and _is_complete(Results(folder, earlier), meta):
            results = Results(folder, earlier)
        else:
            _begin(folder, meta, earlier)
            if runs:
                _store(_start(runs, study, code, jobs, ray), paths, study, progress)
            results = Results(folder, assemble(folder, meta))
    if report:
        results.report()
    return results


def _is_complete(stored: Results, meta: dict[str, Any]) -> bool:
    same = all(stored.meta.get(key) == value for key, value in meta.items())
    whole = stored.meta["finished"] == meta["planned"]
    return same and whole and stored.names == stored.meta["tables"]


def _begin(folder: Path, meta: dict[str, Any], earlier: dict[str, Any] | None) -> None:
    """From here until `assemble` ends, `study.json` says that there are no tables to trust."""
    if earlier:
        write_meta(folder, {**earlier, "finished": None})
        clear_derived(folder, earlier)
    write_meta(folder, {**meta, "tables": [], "report_files": [], "finished": None})


def _missing(
    study: Study, meta: dict[str, Any], folder: Path
) -> tuple[list[Path], list[backends.Run]]:
    """Arms that differ only in name share their runs."""
    missing = {}
    for seed in study.seeds:
        for point, described in zip(study.points, meta["points"], strict=True):
            path = run_path(folder, described["key"], seed)
            if path not in missing and _state(path) != "stored":
                missing[path] = (point, seed, study.recorder)
    return list(missing), list(missing.values())


def _start(
    runs: list[backends.Run], study: Study, code: CodeIndex, jobs: int | None, ray: str | None
) -> backends.Finished:
    if ray is not None:
        return backends.on_ray(runs, code.all_sources(), ray, jobs, study.resources)
    if jobs is not None and jobs > 1:
        # joblib would keep a pool of one in this process, where a crash takes the study with it.
        return backends.on_cores(runs, code.all_sources(), max(min(jobs, len(runs)), 2))
    return backends.in_this_process(runs)


def _store(
    finished: backends.Finished, paths: list[Path], study: Study, progress: bool | None
) -> None:
    total = len(study.points) * len(study.seeds)
    hidden = None if progress is None else not progress
    bar = tqdm(desc=study.name, total=total, initial=total - len(paths), unit="run", disable=hidden)
    with closing(finished), bar:
        for index, packed in finished:
            write_whole(paths[index], packed)
            bar.update()
