"""Reading a column of TD errors from a CSV, NPY or Parquet file."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pertools.study.text import read_text
from pertools.support.checks import suggestion

Column = str | int | None
ERROR_NAMES = ("tderror", "tderrors", "td", "error", "errors", "delta", "δ", "abstderror")
COUNTER_NAMES = ("", "index", "id", "step", "unnamed0", "indexlevel0")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I)
_SNIFFED_LINES = 200


def read_errors(path: Path, column: Column = None) -> NDArray[np.float64]:
    """The file's errors in order. `column` is a name, or a position from 0."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no trace file at {path}")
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
    return errors.astype(np.float64)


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


def _tidy(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _wanted(column: Column) -> tuple[str, ...]:
    return (_plain(column),) if isinstance(column, str) else ERROR_NAMES


def _without_comments(text: str, column: Column) -> str:
    """NumPy writes its header as a comment, so one that names the errors is kept as the header."""

    def header_or_nothing(comment: re.Match[str]) -> str:
        words = re.split(r"[\s,;|]+", comment[1])
        above = text[: min(comment.start(), 10_000)].split("\n")
        at_top = all(line[:1] in ("", "#") for line in above)
        return comment[1] if at_top and any(_plain(w) in _wanted(column) for w in words) else ""

    # Neither a column called # nor a spreadsheet's #N/A is a comment.
    return re.sub(r"^#(?![,;|\t]|[A-Z/0]+[!?/])(.*)$", header_or_nothing, text, flags=re.M)


def _separator(text: str) -> str:
    """The separator that most lines have; a blank stands for any run of them."""
    lines = [line for line in text[:100_000].split("\n") if line.strip()][:_SNIFFED_LINES]
    lines = [re.sub(r'"[^"]*"', "0", line).strip() for line in lines]
    for separator in "\t;|, ":
        if 2 * sum(separator in line for line in lines) > len(lines):
            return separator
    return ","


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells, without blank lines."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [_tidy(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _from_text(path: Path, column: Column) -> NDArray[np.float64]:
    text = _without_comments(read_text(path), column)
    separator = _separator(text)
    try:
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV file: {error}") from error
    header, body = _split_header(rows, column)
    if not body:
        raise ValueError(f"{path} holds no numbers")
    width = max(len(cells) for _, cells in body[:_SNIFFED_LINES])
    if separator == "," and width == 2 and _has_bare_decimal_commas(header, body):
        body, width = [(line, [",".join(cells)]) for line, cells in body], 1
    named = header is not None and any(_plain(name) in _wanted(column) for name in header)
    if header is None or (len(header) < width and not named):
        header = _positions(width)
        if width > 1 and _counts(body):
            header[0] = "index"
    return _numbers(path, header, body, _choose(path, header, column))


def _split_header(
    rows: list[tuple[int, list[str]]], column: Column
) -> tuple[list[str] | None, list[tuple[int, list[str]]]]:
    """The header, if any, and the rows below it. Lines above it are a title."""
    wanted = _wanted(column)
    top = [cells for _, cells in rows[:_SNIFFED_LINES]]
    named = [
        at
        for at, cells in enumerate(top)
        if any(_plain(cell) in wanted for cell in cells) and not any(map(_is_number, cells))
    ]
    # A damaged first value must not pass for a header.
    numeric = [
        at
        for at, cells in enumerate(top)
        if 2 * sum(map(_is_number, cells)) >= len(cells) or re.match(r"[+-]?\d*\.\d", cells[-1])
    ]
    if named:
        first = next((at for at in numeric if at > named[0]), len(top))
        start = max(at for at in named if at < first) + 1
    else:
        start = numeric[0] if numeric else min(1, len(top))
    if start == 0 and top and top[0] == ["", "0"]:
        # What pandas writes above a series that has no name.
        return ["", "error"], rows[1:]
    return (top[start - 1] if start else None), rows[start:]


def _counts(body: list[tuple[int, list[str]]]) -> bool:
    """Whether the first column numbers the rows."""
    cells = [row[0] for _, row in body[:_SNIFFED_LINES]]
    return len(cells) > 1 and any(
        cells == [str(first + at) for at in range(len(cells))] for first in (0, 1)
    )


def _has_bare_decimal_commas(header: list[str] | None, body: list[tuple[int, list[str]]]) -> bool:
    """Whether one named column was split in two at its decimal commas."""
    if header is None or len(header) > 1 or _plain(header[0]) not in ERROR_NAMES:
        return False
    return not _counts(body) and all(_is_number(",".join(row)) for _, row in body[:_SNIFFED_LINES])


def _numbers(
    path: Path, header: list[str], body: list[tuple[int, list[str]]], at: int
) -> NDArray[np.float64]:
    numbered = at > 0 and _is_number(body[0][1][0])
    marks: dict[str, int] = {}
    errors = []
    for line, cells in body:
        if cells == header:
            continue
        cell = cells[at] if at < len(cells) else ""
        if len(cells) > len(header):
            raise ValueError(f"{path}, line {line}: {len(cells)} values, not {len(header)}")
        if numbered and not _is_number(cells[0]):
            raise ValueError(f"{path}, line {line}: {cells[0]!r} starts no row of data; remove it")
        if not _is_number(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
            raise ValueError(
                f"{path}, line {line}: {cell!r} under {header[at]!r} is not a finite number"
            )
        marks.setdefault("," if "," in cell else "." if "." in cell else "", line)
        errors.append(value)
    if "," in marks and "." in marks:
        raise ValueError(
            f"{path}: line {marks[',']} has a decimal comma and line {marks['.']} a decimal "
            "point; use one, and no thousands separator"
        )
    return np.array(errors, dtype=np.float64)
