"""A recording on disk: a folder of Parquet parts for each table, each part written atomically."""

import json
import os
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pertools.record import tables
from pertools.record.tables import LAYOUTS, MICROSCOPE_TABLES, MOMENT_TABLES, Columns, Rows
from pertools.support.files import atomic_write, check_free_folder, file_path
from pertools.support.recording import FORMAT, MARKER, read_marker, read_part, read_tables

if TYPE_CHECKING:
    import pandas as pd

# The newest part is rewritten as it grows, until it has this many rows.
PART_ROWS = 16_384


class Stream:
    """Writes one recording. Nothing is created until the first rows arrive."""

    def __init__(self, folder: str | os.PathLike[str], identity: str | None, step: int) -> None:
        """Start in an empty folder, or go on from `step` in the recording called `identity`."""
        self.folder = file_path(folder).absolute()
        self.identity = identity or uuid.uuid4().hex
        self._open: dict[str, Columns] = {}  # the rows of each table's newest part
        self._tails: dict[str, Path] = {}
        self._marked = False
        self._process = os.getpid()
        if self._is_ours():
            self._drop_after(step)

    def _is_ours(self) -> bool:
        """Whether the folder holds this recording. One that holds anything else is refused."""
        if (self.folder / MARKER).is_file():
            if read_marker(self.folder).get("identity") == self.identity:
                return True
            raise ValueError(f"{self.folder} holds another recording: delete it or name another")
        check_free_folder(self.folder, "recording", ours=rf"\.{MARKER}\.partial")
        return False

    def _drop_after(self, step: int) -> None:
        """Forget what the run wrote after the checkpoint that it now resumes from."""
        for table in set(LAYOUTS) - set(MOMENT_TABLES):
            (self.folder / table / "tail.parquet").unlink(missing_ok=True)
            last = step - 1 if table == "batches" else step
            for path in sorted((self.folder / table).glob("*.parquet"), reverse=True):
                frame = read_part(path)
                if frame["step"].iloc[0] <= last:
                    _replace(path, frame[frame["step"] <= last])
                    break
                path.unlink()

    def write(self, new: Mapping[str, Rows | Columns], scheme: str, *, final: bool) -> None:
        """Add rows. Those that are not `final` stand only until the next write."""
        if os.getpid() != self._process:
            message = (
                f"a forked process writes nothing to its parent's recording in {self.folder}: "
                "give it its own with recorder.connect(folder=...)"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        if not self._marked:
            if not self._is_ours():
                marker = {"format": FORMAT, "identity": self.identity, "scheme": scheme}
                with atomic_write(self.folder / MARKER, durable=False) as file:
                    file.write(json.dumps(marker).encode())
            self._marked = True
        while self._tails:
            self._tails.popitem()[1].unlink(missing_ok=True)
        for table, given in new.items():
            rows = dict(given) if isinstance(given, Mapping) else tables.to_columns(given)
            if not len(next(iter(rows.values()))):
                continue
            if table == "groups":  # A Parquet column has one type, and labels have any.
                rows["group"] = np.array([json.dumps(label) for label in rows["group"]], object)
            if table in MOMENT_TABLES:
                path = self.folder / table / "latest.parquet"
            elif not final:
                path = self._tails[table] = self.folder / table / "tail.parquet"
            else:
                # If `global_step` has just come, a new part begins.
                if (earlier := self._open.pop(table, {})).keys() == rows.keys():
                    rows = {name: np.append(earlier[name], rows[name]) for name in rows}
                path = self.folder / table / f"{rows['step'][0]:015d}.parquet"
                if len(rows["step"]) < PART_ROWS:
                    self._open[table] = rows
            _replace(path, tables.to_frame(rows, None))


def _replace(path: Path, frame: "pd.DataFrame") -> None:
    with atomic_write(path, durable=False) as file:
        frame.to_parquet(file, index=False)


def load(folder: str | os.PathLike[str]) -> "dict[str, pd.DataFrame]":
    """The unthinned tables by name that a recorder has written to `folder`, also while it runs."""
    scheme = str(read_marker(file_path(folder)).get("scheme", ""))
    always = [name for name in LAYOUTS if name not in (*MICROSCOPE_TABLES, "groups")]
    empty = {name: tables.to_frame(tables.empty(name), scheme) for name in always}
    return empty | read_tables(folder)
