"""Text files as people save them, and tables in delimited text."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

Row = tuple[str, ...]

HEAD_LINES = 200  # The separator and the header are looked for in this many.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_TEXT = pd.ArrowDtype(pa.string())
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
# Neither a column called # nor a spreadsheet's #N/A starts a comment.
_COMMENT = re.compile(r"^[ \t]*#(?![,;|\t]|[A-Z/0]+[!?/])(.*)", re.MULTILINE)


def read_text(path: Path) -> str:
    """The file's text, with `\\n` line ends."""
    matches = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=10)
    texts = [match for match in matches if "\0" not in str(match)]
    if not texts:
        raise ValueError(f"{path} is not a text file: save it as UTF-8 text")
    # Valid UTF-8 is never an accident, though a short file may score better as something else.
    text = str(min(texts, key=lambda match: match.encoding != "utf_8"))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path, is_header: Callable[[Row], bool]) -> pd.DataFrame:
    """The cells as text, indexed by line number, without title, blank rows and `#` comments.

    Args:
        path: A file whose cells are separated by tabs, `;`, `|`, commas or blanks.
        is_header: Whether a row names the columns that the caller wants. Failing such a row, the
            last one above the numbers is the header. Without a header, columns are numbered.
    """
    text = read_text(path).replace("\N{MINUS SIGN}", "-")
    lines = [found[0] for found in itertools.islice(re.finditer(r".*\n?", text), HEAD_LINES)]
    separator = _separator(lines)
    head = {
        at: _cells(line, separator) for at, line in enumerate(lines) if not _COMMENT.match(line)
    }
    head = {at: row for at, row in head.items() if row}
    header = [(), *map(head.pop, _above_data(head, is_header))][-1]
    start = min(head, default=len(lines))
    width = statistics.mode(map(len, head.values())) if head else 0
    if not is_header(header):  # numpy.savetxt writes its header as a comment.
        for comment in _COMMENT.findall("".join(lines[:start])):
            names = tuple(re.findall(r"[^\s,;|]+", comment))
            if is_header(names) and width in (0, len(names)):
                header = names
    if len(header) < width and not is_header(header):
        header = ()  # It was a title.
    if len(header) == 1 and separator == ",":
        separator = ";"  # The commas of a single column are decimal ones.

    text = text[sum(map(len, lines[:start])) :]
    text = _COMMENT.sub("", text) if "#" in text else text
    if separator == " ":
        text = re.sub(r" ?\n ?", "\n", re.sub(r"[ \t]+", " ", text))
    ending = "\n" if text.endswith("\n") else "\n\n"
    data = (text.replace(f'{separator} "', f'{separator}"') + ending).encode()
    del text
    try:
        table = _parse(path, data, separator, len(header) or width or 1, first_line=start + 1)
    except (pa.ArrowInvalid, csv.Error) as error:
        raise ValueError(f"{path} has a huge cell, or a quotation mark is not closed") from error
    unwanted = table.eq("").to_numpy(bool).all(axis=1)
    if header:  # Files that were joined repeat it.
        unwanted |= np.all([table[at].eq(name).to_numpy(bool) for at, name in enumerate(header)], 0)
        table.columns = list(header)
    return table[~unwanted] if unwanted.any() else table


def numbers(path: Path, table: pd.DataFrame, column: int) -> pd.Series:
    """The column at this position as floats, with NaN for a cell that is no number.

    A comma is a decimal mark. `1,234` is refused unless another value of the column shows that,
    and so is a column with both marks.
    """
    first = table.iloc[:, 0]
    if column and len(first) and _is_number(first.iloc[0]):  # Catches a last row such as "Total".
        require(path, first, _are_numbers(first), "{} starts no row of data; remove it")
    cells = table.iloc[:, column]
    if not (are_numbers := _are_numbers(cells)).all():
        cells = cells.where(are_numbers, "nan")
    if (has_comma := cells.str.contains(",", regex=False)).any():
        commas = cells[has_comma]
        line, cell = next(commas.items())
        if len(points := cells[cells.str.contains(".", regex=False)]):
            raise ValueError(
                f"{path}: line {line} has a decimal comma and line {points.index[0]} a decimal "
                "point; use one, and no thousands separator"
            )
        if commas.str.fullmatch(_THOUSANDS).all():
            raise ValueError(
                f"{path}, line {line}: {cell!r} could be {cell.replace(',', '')} or "
                f"{cell.replace(',', '.')}: write one of those"
            )
        cells = cells.str.replace(",", ".")
    return cells.astype(pd.ArrowDtype(pa.float64())).astype(float)


def require(path: Path, cells: pd.Series, good: pd.Series, complaint: str) -> None:
    """Refuse the first cell that is not `good`. Its text replaces `{}` in `complaint`."""
    if not good.all():
        line, cell = next(cells[~good].items())
        raise ValueError(f"{path}, line {line}: {complaint.replace('{}', repr(cell[:40]), 1)}")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _are_numbers(cells: pd.Series) -> pd.Series:
    return cells.str.fullmatch(f"(?:{_NUMBER.pattern})", case=False)


def _separator(head: list[str]) -> str:
    """The separator that most lines with digits have. A blank stands for any run of them."""
    lines = [line for line in head if re.search(r"\d", line) and not _COMMENT.match(line)]
    lines = [re.sub(r'"[^"]*"', "0", line).strip() for line in lines or filter(str.strip, head)]
    # In "3 0,5" the comma is a decimal one.
    lines = [re.sub(r"^(\d+ +[+-]?\d+),(?=\d[^,]*$)", r"\1.", line) for line in lines]
    return next((s for s in "\t;|, " if 2 * sum(s in line for line in lines) > len(lines)), "\t")


def _cells(line: str, separator: str) -> Row:
    """One row's cells, up to the last that is not empty."""
    line = " ".join(line.split()) if separator == " " else line.rstrip()
    cells = [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _parse(path: Path, data: bytes, separator: str, width: int, first_line: int) -> pd.DataFrame:
    """The rows of `data`, which ends in a blank line. Short rows are padded, long ones refused."""
    ragged: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    parsed = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**22),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    table = parsed.to_pandas(types_mapper=pd.ArrowDtype).rename(columns=int)
    rows = {at: _cells(text, separator) for at, text in ragged.items()}
    if rows:
        table.index = np.delete(np.arange(len(table) + len(rows)), list(rows))
        others = pd.DataFrame(list(rows.values()), list(rows), dtype=_TEXT)
        table = pd.concat([table, others]).sort_index().astype(_TEXT).fillna("")
    table.index += first_line
    if b'"' in data:  # A quoted cell may hold line ends.
        ends = np.sum([table[at].str.count("\n").to_numpy(int) for at in table], axis=0)
        table.index += ends.cumsum() - ends
    if any(table.iloc[-1]):
        raise ValueError(f"{path}, line {table.index[-1]}: a quotation mark is not closed")
    if long := [(at, row) for at, row in rows.items() if len(row) > width]:
        at, row = long[0]
        raise ValueError(f"{path}, line {table.index[at]}: {len(row)} values, not {width}")
    has_blanks = b" " in data or b"\t" in data or not data.isascii()
    return table[:-1].apply(lambda cells: cells.str.strip()) if has_blanks else table[:-1]


def _above_data(head: dict[int, Row], is_header: Callable[[Row], bool]) -> list[int]:
    """The lines of the title and the header."""
    lines = list(head)
    rows = list(head.values())
    named = [at for at, row in enumerate(rows) if is_header(row) and not any(map(_is_number, row))]
    # A damaged first value, such as "0.5x", must not pass for a header.
    numeric = [
        at
        for at, row in enumerate(rows)
        if 2 * sum(map(_is_number, row)) >= len(row) or re.match(r"[+-]?\d*\.\d", row[-1])
    ]
    if named:
        first = next((at for at in numeric if at > named[0]), len(rows))
        header = rows[max(at for at in named if at < first)]
        return lines[: rows.index(header) + 1]  # Files that were joined repeat it.
    start = numeric[0] if numeric else 1
    # ",0" is what pandas writes above a series that has no name.
    return lines[: start + (rows[start : start + 1] == [("", "0")])]
