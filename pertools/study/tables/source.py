"""A frame or a file of someone's runs, read a column at a time."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pertools.support import text
from pertools.support.checks import suggestion

Table: TypeAlias = pd.DataFrame | str | os.PathLike[str]
# What people, spreadsheets and trackers write for no value.
_NO_VALUE = r"|-|–|nan|n/?a|none|null|undefined|<na>|#n/a|#num!|#div/0!"


def plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


class Source:
    """`wanted` has the names that mark a file's header, which may stand below a title."""

    def __init__(self, what: str, given: Table, wanted: Iterable[str]) -> None:
        self.is_text = False
        if isinstance(given, pd.DataFrame):
            self.path = Path(what)
            self.table = _with_named_index(given)
        elif isinstance(given, str | os.PathLike):
            self.path = Path(given).expanduser()
            self.table = self._read({plain(name) for name in wanted})
        else:
            raise TypeError(f"{what} must be a DataFrame or the path of a file, not {given!r:.60}")
        self.names = list(map(str, self.table.columns))
        if self.table.empty:
            raise ValueError(f"{self.path} has no rows")

    def _read(self, wanted: set[str]) -> pd.DataFrame:
        with self.path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return _with_named_index(pd.read_parquet(self.path))
        if magic[:2] in (b"PK", b"\x1f\x8b", b"\xd0\xcf"):
            raise ValueError(f"{self.path} is an archive or a workbook: save it as CSV or Parquet")
        self.is_text = True
        table = text.read_table(self.path, lambda row: any(plain(cell) in wanted for cell in row))
        if len(table.columns) and not isinstance(table.columns[0], str):
            raise ValueError(f"{self.path} has no header: start it with a line like arm,seed,score")
        return table

    def find(self, name: str) -> int | None:
        """The column's position. Letter case, blanks and punctuation count only to break a tie."""
        found = [at for at, own in enumerate(self.names) if own == name]
        found = found or [at for at, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns called {name!r}: rename one")
        return found[0] if found else None

    def column(self, role: str, name: str) -> int:
        at = self.find(name)
        if at is None:
            raise ValueError(
                f"{self.path} has no column {name!r}. Name the one that holds the {role} with "
                f"--{role} COLUMN, or {role}= in Python: {suggestion(name, self.names)}"
            )
        return at

    def texts(self, at: int) -> pd.Series:
        cells = self.table.iloc[:, at]
        texts = cells.astype(object).where(cells.notna(), "")
        # A no-break space must not make one arm two.
        return texts.map(lambda cell: " ".join(str(cell).split()))

    def labels(self, at: int) -> pd.Series:
        labels = self.texts(at)
        self.require(at, labels != "", "is empty; fill it in or remove the row")
        return labels

    def numbers(self, at: int) -> pd.Series:
        """With NaN where a cell has no value."""
        cells = self.table.iloc[:, at]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.astype(float)
        texts = self.texts(at).str.lower()
        if self.is_text:
            values = text.numbers(self.path, cells.to_frame(), 0)
        else:
            values = pd.to_numeric(texts, errors="coerce").astype(float)
        values = values.mask(texts == "true", 1.0).mask(texts == "false", 0.0)
        self.require(at, values.notna() | texts.str.fullmatch(_NO_VALUE), "is not a plain number")
        return values

    def require(self, at: int, good: Any, complaint: str) -> None:
        if not good.all():
            row = int(np.argmin(good))
            cell = self.texts(at).iloc[row][:40]
            where = self.rows([self.table.index[row]])
            raise ValueError(f"{where}: {cell!r} under {self.names[at]!r} {complaint}")

    def rows(self, index: list[Any]) -> str:
        noun = ("line" if self.is_text else "row") + "s" * (len(index) > 1)
        return f"{self.path}, {noun} {' and '.join(map(str, index))}"


def _with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """A `groupby` leaves the arm and seed in the index."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)
