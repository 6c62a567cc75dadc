"""A study's report: its statistics as tables and figures, and one page that holds them all."""

import json
from pathlib import Path

from pertools.study.folder import Meta, read_table
from pertools.study.report.draft import Draft
from pertools.study.report.factors import add_ablation
from pertools.study.report.over_time import add_over_time
from pertools.study.report.scores import add_comparison, add_improvement

__all__ = ["write_report"]


def write_report(folder: Path, meta: Meta) -> Path:
    """Write `report.html`, `figures/` (PNG and PDF) and `tables/` (CSV and LaTeX)."""
    draft = Draft(folder, meta)
    (folder / "tables").mkdir(exist_ok=True)
    draft.page.section("Comparison")
    add_comparison(draft)
    add_improvement(draft)
    add_ablation(draft)
    add_over_time(draft)
    draft.page.section("Method")
    draft.page.text(
        "A score is the interquartile mean (IQM) over seeds, with a 95% percentile bootstrap "
        "interval; so is each point of a curve. Arms share seeds. An unconverged run counts "
        "at its cap, and a failed one as its arm's worst."
    )
    if "timings" in draft.tables:
        timings = read_table(folder, "timings", ["arm", "wall_seconds", "buffer_share"])
        medians = timings.groupby("arm", sort=False, observed=True).median().reset_index()
        medians.columns = ["arm", "seconds a run", "the buffer's share"]
        draft.page.table(medians, "Wall time", "Medians over seeds.")
    draft.page.code("The study and package versions", json.dumps(draft.meta, indent=1)[:100_000])
    return draft.page.write(draft.folder / "report.html")
