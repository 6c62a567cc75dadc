"""A study's report: its statistics as tables and figures, and one page that holds them all."""

import json
from pathlib import Path

from pertools.plots.report import add_recorded
from pertools.study.folder import Meta, read_table
from pertools.study.report import controls, scorecard
from pertools.study.report.draft import Draft
from pertools.study.report.factors import add_ablation, add_tuning
from pertools.study.report.over_time import add_learning, add_recorded_histograms, read_recordings
from pertools.study.report.paper import add_method
from pertools.study.report.scores import (
    add_comparison,
    add_differences,
    add_findings,
    add_improvement,
    add_tasks,
)


def write_report(folder: Path, meta: Meta) -> Path:
    """Write `report.html`, `figures/` (PNG and PDF) and `tables/` (CSV and LaTeX)."""
    draft = Draft(folder, meta)
    (folder / "tables").mkdir(exist_ok=True)
    _add_scorecard(draft)
    add_findings(draft)
    control_rows = controls.compared(draft) if "controls" in meta else None
    if control_rows is not None:
        draft.page.section("What the controls show")
        for sentence in controls.explanations(draft, control_rows):
            draft.page.text(sentence)
    recordings = read_recordings(draft)
    add_recorded_histograms(draft, recordings)

    draft.page.fold()
    add_differences(draft)
    if control_rows is not None:
        draft.page.section("Controls")
        draft.page.table(draft.export("controls", control_rows).rename(columns=_spaced))
    for add in (add_comparison, add_improvement, add_tasks, add_tuning, add_ablation, add_learning):
        add(draft)
    add_recorded(draft.page, recordings)
    add_method(draft)
    if "timings" in draft.tables:
        timings = read_table(folder, "timings", ["arm", "wall_seconds", "buffer_share"])
        medians = timings.groupby("arm", sort=False, observed=True).median().reset_index()
        medians.columns = ["arm", "seconds a run", "the buffer's share"]
        draft.page.table(medians, "Wall time", "Medians over seeds.")
    draft.page.code("The study and package versions", json.dumps(draft.meta, indent=1)[:100_000])
    return draft.page.write(draft.folder / "report.html")


def _add_scorecard(draft: Draft) -> None:
    if len(cells := scorecard.cells(draft)):
        draft.export("scorecard", scorecard.rows(draft))
        draft.page.section("Scorecard")
        draft.page.text(scorecard.caption(draft))
        draft.page.verdicts(cells, draft.meta.get("questions", {}))


def _spaced(column: str) -> str:
    return column.replace("_", " ")
