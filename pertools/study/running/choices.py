"""What a study decides from its stored runs: each arm's tuned point, and who gets more seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.study.assemble import stored_runs
from pertools.study.definition.grid import Point
from pertools.study.folder import Meta, unpack
from pertools.study.running.manifest import Manifest
from pertools.support.bootstrap import iqm


def chosen(manifest: Manifest, folder: Path) -> list[Point]:
    """The study's points, each tuned one replaced by its best candidate (the first of equals)."""
    study = manifest.study

    def of(candidate: Point) -> tuple[bool, float]:
        paths = (manifest.path(folder, candidate, seed) for seed in study.tuning_seeds)
        rows = [outcome.row for outcome in map(unpack, paths) if outcome]
        higher = study.labels.higher_is_better != (candidate.task in study.opposite_tasks)
        return merit(rows, len(study.tuning_seeds), higher)

    return [max(point.candidates, key=of, default=point) for point in study.points]


def merit(rows: Sequence[dict[str, Any]], seeds: int, higher_is_better: bool) -> tuple[bool, float]:
    """A point with a failed or unconverged run loses to any without one. Then the IQM decides."""
    sign = 1 if higher_is_better else -1
    scores = [sign * row["score"] for row in rows if row["status"] != "failed"]
    scores += [min(scores, default=-np.inf)] * (seeds - len(scores))
    return all(row["status"] == "ok" for row in rows), float(iqm(np.array(scores)))


def rounds(manifest: Manifest, folder: Path | None, scored: list[Point]) -> Iterator[Meta]:
    """The plan of each round, which holds the earlier ones. They end if a round lacks a run.

    Each follows from the stored runs alone, so a resumed study takes the same course.
    """
    study = manifest.study
    counts = {point.label: len(study.seeds) for point in scored}
    while True:
        meta = manifest.meta(scored, counts)
        yield meta
        if folder is None or len(meta["seeds"]) == len(study.all_seeds):
            return
        runs = stored_runs(folder, meta)
        growing = open_arms(folder, meta, runs) if len(runs) == meta["planned"] else ()
        if not growing:
            return
        seeds = min(len(meta["seeds"]) + len(study.seeds), len(study.all_seeds))
        counts = counts | dict.fromkeys(growing, seeds)


def open_arms(folder: Path, meta: Meta, runs: pd.DataFrame) -> set[str]:
    """The labels of the arms that lack a verdict somewhere, their baselines and their controls."""
    from pertools.study.report.standings import Standings  # Workers need no Matplotlib.

    standings = Standings(folder, meta, runs, resamples=0)
    arms = set()
    for table in (standings.differences, standings.differences_by_task):
        unclear = table[table["verdict"] == "unclear"]
        arms |= {*unclear["arm"], *unclear["baseline"]}
    labels = {label for label, arm in standings.arm_of.items() if arm in arms}
    return labels | {label for label, (arm, _) in meta.get("controls", {}).items() if arm in labels}
