"""A study's stored results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from pertools.study.assemble import assemble
from pertools.study.directions import each_way, which_is_better
from pertools.study.folder import (
    Meta,
    check_columns,
    claim,
    read_meta,
    read_table,
    table_names,
    write_meta,
    written_times,
)
from pertools.support.checks import suggestion
from pertools.support.notebook import html_table

if TYPE_CHECKING:
    from pertools.study.report.standings import Standings


class Results:
    """A study's stored results, as `run` and `load` return them.

    Args:
        folder: The results folder.
        meta: Its `study.json`: every arm's resolved settings, the seeds and package versions.
    """

    def __init__(self, folder: Path, meta: Meta) -> None:
        self.folder = folder
        self.meta = meta

    @property
    def names(self) -> list[str]:
        """The tables that are there."""
        stored = table_names(self.folder, self.meta)
        return stored + ["controls"] * ("runs" in stored and "controls" in self.meta)

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """One table as a DataFrame. Each row has its `arm`, its `seed` and the arm's settings.

        A tuned setting has its chosen value, and one that is a schedule in some arm is text. Where
        two columns would share a name, a setting gives way to a table's own column
        (`beta_setting`), a workload's setting to the scheme's (`workload_fade`), and a returned
        value to any other (`normalized_returned`). In `timings`, `buffer_share` is the time in
        `add`, `extend`, `sample` and `update` over the run's; snapshots and refreshes count on
        neither side.

        Args:
            name: One of `names`, such as `"runs"`, `"curves"` or a recorder's table.
            columns: The columns to read. By default all.
        """
        if name not in self.names:
            raise ValueError(f"{self.folder} has no table {name!r}: {suggestion(name, self.names)}")
        columns = [columns] if isinstance(columns, str) else columns
        if name == "controls":
            return self._controls(columns)
        return read_table(self.folder, name, columns)

    def _controls(self, columns: Sequence[str] | None) -> pd.DataFrame:
        from pertools.study.report import controls

        table = controls.compared(self._standings())
        check_columns("controls", columns or (), list(table))
        return table if columns is None else table[list(columns)]

    def summary(self) -> pd.DataFrame:
        """A row per arm: the `iqm` of its scores, with an interval. Tasks pool, normalised."""
        standings = self._standings()
        table = standings.summary
        table.attrs |= {"label": standings.scale["label"], "higher_is_better": standings.higher}
        return table

    def scorecard(self) -> pd.DataFrame:
        """A row per task and arm: its `verdict`, and its `difference` from the baseline."""
        from pertools.study.report import scorecard

        return scorecard.rows(self._standings())

    def findings(self) -> list[str]:
        """The report's sentences: which arms differ, and what else may explain it."""
        from pertools.study.report import controls, findings

        standings = self._standings()
        sentences = findings.findings(standings)
        if "controls" in self.meta:
            sentences += controls.explanations(standings, controls.compared(standings))
        return sentences

    def _standings(self) -> "Standings":
        from pertools.study.report.standings import Standings  # Workers need no Matplotlib.

        self._check_finished()
        return Standings(self.folder, self.meta)

    def _check_finished(self) -> None:
        if not self.meta["finished"]:
            raise ValueError(f"{self.folder} has no finished run to report: run the study again")

    def report(self) -> Path:
        """Draw the figures, export the tables and write `report.html`, whose path is returned."""
        from pertools.study.report import write_report

        self._check_finished()
        with claim(self.folder):
            stored = read_meta(self.folder) or {}
            if {**stored, "report_files": self.meta["report_files"]} != self.meta:
                raise ValueError(f"{self.folder} has changed since it was loaded: load it again")
            before = written_times(self.folder)
            try:
                return write_report(self.folder, self.meta)
            finally:
                # Listed, so that a changed study removes these and none of the user's files.
                written = dict(written_times(self.folder).items() - before.items())
                self.meta["report_files"] = sorted({*stored["report_files"], *written})
                write_meta(self.folder, self.meta)

    def _repr_html_(self) -> str:
        from pertools.study.statistics import summary

        if "runs" not in self.names:
            return html_table(f"{self.meta['name']}: no run has finished", [])
        by = ["task", "arm"] if self.meta["tasks"] else ["arm"]
        scores = each_way(self.meta, summary, self.table("runs"), by=by)
        rows = scores[[*by, "iqm", "low", "high", "failed", "unconverged"]]
        title = f"{self.meta['name']}: {self.meta['score_label']}; {which_is_better(self.meta)}"
        header = [*by, "IQM", "95% from", "to", "failed", "unconverged"]
        return html_table(title, rows.itertuples(index=False), header)

    def __repr__(self) -> str:
        return f"<Results of {self.meta['name']!r} in {self.folder}: {', '.join(self.names)}>"


def load(folder: str | os.PathLike[str]) -> Results:
    """The `Results` in an earlier run's `folder`. Of a killed study, the runs that had finished."""
    path = Path(folder)
    meta = read_meta(path)
    if meta is None:
        raise FileNotFoundError(
            f"{path} is not a pertools results folder: give the --out folder of a run"
        )
    if meta["finished"] is None:
        with claim(path):
            meta = assemble(path, read_meta(path) or meta)
    return Results(path, meta)
