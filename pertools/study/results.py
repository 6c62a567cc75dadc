"""A study's stored results."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pertools.study.assemble import assemble
from pertools.study.folder import (
    Meta,
    claim,
    read_meta,
    read_table,
    table_names,
    write_meta,
    written_times,
)
from pertools.support.checks import suggestion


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
        return table_names(self.folder, self.meta)

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """One table as a DataFrame. Each row has its `arm`, its `seed` and the arm's settings.

        Args:
            name: One of `names`, such as `"runs"`, `"curves"` or a recorder's table.
            columns: The columns to read. By default all.
        """
        if name not in self.names:
            raise ValueError(f"{self.folder} has no table {name!r}: {suggestion(name, self.names)}")
        return read_table(self.folder, name, [columns] if isinstance(columns, str) else columns)

    def findings(self) -> list[str]:
        """The sentences that open the report: which arms differ, and what else may explain it."""
        from pertools.study.report import findings, standings  # Workers need no Matplotlib.

        self._check_finished()
        return findings.findings(standings.Standings(self.folder, self.meta))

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
