"""Reading a column of TD errors from a CSV, NPY or Parquet file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pertools.support import text
from pertools.support.checks import suggestion

Column = str | int | None
ERROR_NAMES = ("tderror", "tderrors", "td", "error", "errors", "delta", "δ", "abstderror")
COUNTER_NAMES = ("", "index", "id", "step", "unnamed0", "indexlevel0")


def read_errors(path: Path, column: Column = None) -> NDArray[np.float64]:
    """The file's errors in order. `column` is a name, or a position from 0."""
    with path.open("rb") as file:
        magic = file.read(6)
    if magic == b"\x93NUMPY" or path.suffix.lower() == ".npy":
        errors = _from_npy(path, column)
    elif magic[:4] == b"PAR1" or path.suffix.lower() in (".parquet", ".pq"):
        errors = _from_parquet(path, column)
    elif magic[:2] in (b"PK", b"\x1f\x8b"):
        raise ValueError(f"{path} is an archive or a workbook: save it as CSV, NPY or Parquet")
    else:
        errors = _from_text(path, column)
    if errors.dtype.kind not in "fiu":
        raise ValueError(f"{path}: the errors must be real numbers, not {errors.dtype}")
    if not len(errors):
        raise ValueError(f"{path} holds no errors")
    bad = np.flatnonzero(~np.isfinite(errors))
    if len(bad):
        raise ValueError(f"{path}: error {bad[0]:,} (from 0) is {errors[bad[0]]}; remove it")
    return np.ascontiguousarray(errors, np.float64)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _choose(path: Path, names: Sequence[str], column: Column) -> int:
    """Which of the named columns holds the errors."""
    plain = [_plain(name) for name in names]
    if isinstance(column, int):
        if column >= len(names):
            raise ValueError(f"{path} has {len(names)} columns, so none at position {column}")
        return column
    if column is not None:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(plain) if name == _plain(column)]
        if not found:
            raise ValueError(f"{path} has no column {column!r}: {suggestion(column, names)}")
    else:
        found = [i for i, name in enumerate(plain) if name in ERROR_NAMES]
        found = found or [i for i, name in enumerate(plain) if name not in COUNTER_NAMES]
    if len(found) != 1:
        raise ValueError(
            f"{path}: which of the columns {list(names)} holds the errors? "
            "Set column to its name or its position from 0"
        )
    return found[0]


def _positions(width: int) -> list[str]:
    return [f"column {position}" for position in range(width)]


def _from_npy(path: Path, column: Column) -> NDArray[np.generic]:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not an NPY file of numbers: {error}") from error
    if array.dtype.names:
        array = array[array.dtype.names[_choose(path, array.dtype.names, column)]]
    elif array.ndim == 2 and (len(array) > 1 or column is not None):
        array = array[:, _choose(path, _positions(array.shape[1]), column)]
    if sum(length > 1 for length in array.shape) > 1:
        raise ValueError(f"{path} has shape {array.shape}: save one error an item, in one axis")
    return array.reshape(-1)


def _from_parquet(path: Path, column: Column) -> NDArray[np.generic]:
    try:
        with pq.ParquetFile(path) as file:
            names = file.schema_arrow.names
            return file.read([names[_choose(path, names, column)]]).column(0).to_numpy()
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error


def _from_text(path: Path, column: Column) -> NDArray[np.float64]:
    wanted = (_plain(column),) if isinstance(column, str) else ERROR_NAMES
    table = text.read_table(path, lambda row: any(_plain(name) in wanted for name in row))
    if table.empty:
        raise ValueError(f"{path} holds no numbers")
    names = list(table.columns)
    if not isinstance(names[0], str):
        names = _positions(len(names))
        if min(table.shape) > 1 and _are_row_numbers(list(table[0])):
            names[0] = "index"
    at = _choose(path, names, column)
    errors = text.numbers(path, table, at)
    complaint = f"{{}} under {names[at]!r} is not a finite number"
    text.require(path, table.iloc[:, at], np.isfinite(errors), complaint)
    return errors.to_numpy()


def _are_row_numbers(cells: list[str]) -> bool:
    return any(cells == [str(first + at) for at in range(len(cells))] for first in (0, 1))
