"""What `pertools run` and `pertools report` do and print."""

import sys
from collections import Counter

from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.folder import FAILURES
from pertools.study.results import Results, load
from pertools.study.running import dry_run, run

SHOWN_ARMS = 30
SHOWN_ERRORS = 5


def run_study(
    study: str | None,
    *,
    out: str | None,
    jobs: int | None,
    ray: str | None,
    seeds: int | None,
    dry_run: bool,
    no_report: bool,
) -> int:
    """Returns 1 if a run failed, else 0."""
    if out is None and not dry_run:
        raise ValueError("name a folder for the results: --out DIR")
    defined = read(study, seeds=seeds)
    if dry_run or out is None:
        _list_runs(defined, out, ray)
        return 0
    try:
        results = run(defined, out, jobs=jobs, ray=ray, report=False)
    except KeyboardInterrupt:
        print("Finished runs are stored; the same command resumes.", file=sys.stderr)
        raise
    _print_scores(results)
    failed = _print_failures(results)
    print(f"Tables: {results.folder}" if no_report else f"Report: {results.report()}", flush=True)
    return int(failed)


def redraw(folder: str) -> int:
    print(f"Report: {load(folder).report()}")
    return 0


def _list_runs(study: Study, out: str | None, ray: str | None) -> None:
    planned = dry_run(study, out, ray=ray)
    for line in planned:
        print(f"{line.state:<6}  seed {line.seed:<4}  {line.arm}")
    stored = sum(line.state == "stored" for line in planned)
    print(
        f"{len(planned):,} runs ({len(study.points):,} arms × {len(study.seeds):,} seeds): "
        f"{stored:,} stored, {len(planned) - stored:,} to run"
    )


def _print_scores(results: Results) -> None:
    meta, runs = results.meta, results.table("runs", ["arm", "score", "status"])
    better = "higher" if meta["higher_is_better"] else "lower"
    print(f"{meta['name']}: {len(runs):,} runs")
    print(f"{meta['score_label']}, median [quartiles]; {better} is better")
    shown = meta["arms"][:SHOWN_ARMS]
    width = max(map(len, shown))
    for arm in shown:
        own = runs[runs["arm"] == arm]
        low, median, high = (_number(value) for value in own["score"].quantile([0.25, 0.5, 0.75]))
        counts = Counter(status for status in own["status"] if status != "ok")
        notes = "".join(f"  {count} {status}" for status, count in counts.items())
        scores = f"{median:>9} [{low}, {high}]" if own["score"].notna().any() else ""
        print(f"  {arm:<{width}} {scores}{notes}")
    if len(meta["arms"]) > len(shown):
        print(f"  and {len(meta['arms']) - len(shown):,} more arms")


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e10 else f"{value:.4g}"


def _print_failures(results: Results) -> bool:
    runs = results.table("runs", ["arm", "seed", "status", "error"])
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
