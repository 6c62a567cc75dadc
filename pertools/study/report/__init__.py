"""A study's report: its statistics as tables and figures, and one page that holds them all."""

import json
from pathlib import Path

from pertools.study.folder import Meta, read_table
from pertools.study.report.draft import Draft
from pertools.study.report.factors import add_ablation, add_tuning
from pertools.study.report.over_time import add_learning, add_recordings
from pertools.study.report.scores import add_comparison, add_findings, add_improvement, add_tasks


def write_report(folder: Path, meta: Meta) -> Path:
    """Write `report.html`, `figures/` (PNG and PDF) and `tables/` (CSV and LaTeX)."""
    draft = Draft(folder, meta)
    (folder / "tables").mkdir(exist_ok=True)
    for add in (
        add_findings, add_comparison, add_improvement, add_tasks, add_tuning, add_ablation,
        add_learning, add_recordings,
    ):  # fmt: skip
        add(draft)
    draft.page.section("Method")
    draft.page.text(
        "A finding is the median difference, or ratio, between a run of an arm and a run of its "
        "baseline on the same task. Its interval inverts the rank-sum test, with Bonferroni's "
        "allowance for the number of comparisons."
    )
    draft.page.text(
        "A score is the interquartile mean (IQM) over seeds, with a 95% percentile bootstrap "
        "interval that resamples within each task; so is each point of a curve. Arms share seeds. "
        "An unconverged run counts at its cap, and a failed one as its arm's worst."
    )
    if "timings" in draft.tables:
        timings = read_table(folder, "timings", ["arm", "wall_seconds", "buffer_share"])
        medians = timings.groupby("arm", sort=False, observed=True).median().reset_index()
        medians.columns = ["arm", "seconds a run", "the buffer's share"]
        draft.page.table(medians, "Wall time", "Medians over seeds.")
    draft.page.code("The study and package versions", json.dumps(draft.meta, indent=1)[:100_000])
    return draft.page.write(draft.folder / "report.html")
