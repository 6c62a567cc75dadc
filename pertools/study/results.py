"""A study's stored results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from pertools.study.assemble import assemble
from pertools.study.folder import claim, read_meta, write_meta, written_times
from pertools.support.checks import suggestion


class Results:
    """The tables in a results `folder`. `meta` is its `study.json`."""

    def __init__(self, folder: Path, meta: dict[str, Any]) -> None:
        self.folder = folder
        self.meta = meta

    @property
    def names(self) -> list[str]:
        """The tables that are there."""
        return [name for name in self.meta["tables"] if self._path(name).is_file()]

    def table(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """One table, or some of its columns."""
        if name not in self.names:
            raise ValueError(f"{self.folder} has no table {name!r}: {suggestion(name, self.names)}")
        with pq.ParquetFile(self._path(name)) as file:
            known = file.schema_arrow.names
            wanted = (
                [columns] if isinstance(columns, str) else known if columns is None else columns
            )
            for column in wanted:
                if column not in known:
                    raise ValueError(
                        f"{name} has no column {column!r}: {suggestion(column, known)}"
                    )
            return file.read(list(dict.fromkeys(wanted))).to_pandas()

    def report(self) -> Path:
        """Draw the figures, export the tables and write `report.html`, whose path is returned."""
        from pertools.study.report import write_report

        if not self.meta["finished"]:
            raise ValueError(f"{self.folder} has no finished run to report: run the study again")
        with claim(self.folder):
            stored = read_meta(self.folder) or {}
            if {**stored, "report_files": self.meta["report_files"]} != self.meta:
                raise ValueError(f"{self.folder} has changed since it was loaded: load it again")
            before = written_times(self.folder)
            try:
                return write_report(self)
            finally:
                # Listed, so that a changed study removes these and none of the user's files.
                written = dict(written_times(self.folder).items() - before.items())
                self.meta["report_files"] = sorted({*stored["report_files"], *written})
                write_meta(self.folder, self.meta)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.parquet"

    def __repr__(self) -> str:
        return f"<Results of {self.meta['name']!r} in {self.folder}: {', '.join(self.names)}>"


def load(folder: str | os.PathLike[str]) -> Results:
    """The results in `folder`. Of a study that was killed, the runs that had finished."""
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
