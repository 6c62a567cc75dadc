"""What `pertools run` and `pertools report` do and print."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

from pertools.plots import run_report
from pertools.plots.text import number
from pertools.study import statistics
from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.directions import each_way, which_is_better
from pertools.study.folder import FAILURES
from pertools.study.report import scorecard
from pertools.study.report.standings import Standings
from pertools.study.results import Results, load
from pertools.study.running import dry_run, run
from pertools.study.tables import from_tables
from pertools.support.recording import is_recording

SHOWN_ROWS = 30
SHOWN_ERRORS = 5


def run_study(
    study: str | None,
    *,
    out: str | None,
    jobs: int | None,
    ray: str | None,
    slurm: str | None,
    seeds: int | None,
    arms: list[str] | None,
    controls: bool | None,
    dry_run: bool,
    no_report: bool,
) -> int:
    """Returns 1 if a run failed or is still to do, else 0."""
    if out is None and not dry_run:
        raise ValueError("name a folder for the results: --out DIR")
    defined = read(study, seeds=seeds, arms=arms, controls=controls)
    if dry_run or out is None:
        _list_runs(defined, out, ray, slurm)
        return 0
    try:
        results = run(defined, out, jobs=jobs, ray=ray, slurm=slurm, report=False)
    except KeyboardInterrupt:
        print("Finished runs are stored; the same command resumes.", file=sys.stderr)
        raise
    if not results.meta["finished"]:
        return 1
    if not _print_scorecard(results):
        _print_scores(results)
    _print_findings(results)
    failed = _print_failures(results)
    if not no_report and sys.stderr.isatty():
        print("Drawing the report…", file=sys.stderr)
    print(f"Tables: {results.folder}" if no_report else f"Report: {results.report()}", flush=True)
    return int(failed or results.meta["finished"] < results.meta["planned"])


def redraw(source: str, **options: Any) -> int:
    """`options` are the keywords of `from_tables`, for a `source` that is a file."""
    given = {name: value for name, value in options.items() if value is not None}
    if not Path(source).exists():
        raise FileNotFoundError(f"{source} is not a pertools results folder, nor a file of scores")
    if not Path(source).is_dir():
        if "out" not in given:
            raise ValueError("name a folder for the report: --out DIR")
        results = from_tables(source, report=False, **given)
    elif given:
        raise ValueError(f"{source} is a folder, and the options of report are for a file")
    elif is_recording(source):
        print(f"Report: {run_report(source, Path(source, 'report.html'), subtitle=source)}")
        return 0
    else:
        results = load(source)
    if results.meta["finished"] and not _print_scorecard(results):
        _print_scores(results)
    _print_findings(results)
    print(f"Report: {results.report()}")
    return 0


def _list_runs(study: Study, out: str | None, ray: str | None, slurm: str | None) -> None:
    planned = dry_run(study, out, ray=ray, slurm=slurm)
    for line in planned:
        task = "" if line.task is None else f" on {line.task}"
        tuning = line.tuning and f", tuning {line.tuning}"
        print(f"{line.state:<6}  seed {line.seed:<4}  {line.arm}{task}{tuning}")
    stored = sum(line.state == "stored" for line in planned)
    tuning_runs = sum(bool(line.tuning) for line in planned)
    size = study.size + f", and {tuning_runs:,} to tune them" * bool(tuning_runs)
    print(f"{len(planned):,} runs ({size}): {stored:,} stored, {len(planned) - stored:,} to run")


def _labelled(results: Results) -> pd.DataFrame:
    """The runs, with each one's task in its arm's label."""
    runs = results.table("runs")
    return runs.assign(arm=runs["arm"] + " on " + runs["task"]) if results.meta["tasks"] else runs


def _print_scorecard(results: Results) -> bool:
    """Returns whether the study has one."""
    standings = Standings(results.folder, results.meta)
    cells = scorecard.cells(standings)
    if len(cells):
        print(f"{results.meta['name']}: {results.meta['finished']:,} runs")
        print(scorecard.caption(standings))
        print(cells.to_string())
    return bool(len(cells))


def _print_scores(results: Results) -> None:
    meta = results.meta
    runs = _labelled(results)
    print(f"{meta['name']}: {len(runs):,} runs")
    print(f"{meta['score_label']}, as the IQM with its 95% interval; {which_is_better(meta)}")
    arms = runs["arm"].unique()
    shown = runs[runs["arm"].isin(arms[:SHOWN_ROWS])]
    table = each_way(meta, statistics.summary, shown)
    columns = ["iqm", "low", "high", "failed", "unconverged"]
    print(table.set_index("arm").rename_axis(None)[columns].to_string(float_format=number))
    if len(arms) > SHOWN_ROWS:
        print(f"and {len(arms) - SHOWN_ROWS:,} more")


def _print_findings(results: Results) -> None:
    print("Findings")
    for sentence in results.findings():
        print(f"- {sentence}")


def _print_failures(results: Results) -> bool:
    runs = _labelled(results)
    failed = runs[runs["status"] == "failed"]
    if failed.empty:
        return False
    lines = [f"{len(failed):,} of {len(runs):,} runs failed; the same command tries them again."]
    for _, first in failed.drop_duplicates("error").head(SHOWN_ERRORS).iterrows():
        lines.append(f"  {first['arm']}, seed {first['seed']}: {first['error']}")
    if (results.folder / FAILURES).is_file():
        lines.append(f"Where each error was raised: {results.folder / FAILURES}")
    print("\n".join(lines), file=sys.stderr)
    return True
