"""Text files as people save them: any usual encoding, and columns of numbers in delimited text."""

import csv
import itertools
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

Row = list[str]

BLOCK_CHARACTERS = 2**22
HEAD_LINES = 200
_THREADS = 2
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_NUMBER = r"(?i)^[+-]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)$"
_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$"
# Neither a column called # nor a spreadsheet's #N/A starts a comment.
_COMMENT = re.compile(r"\s*#(?![,;|\t]|[A-Z/0]+[!?/])(.*)")
_LOOKALIKES = str.maketrans({"\N{MINUS SIGN}": "-", "\u200b": "", "\ufeff": "", "\x1a": ""})


def open_text(path: Path) -> TextIO:
    """The file for reading, in the encoding that its start suggests and with `\\n` line ends."""
    with path.open("rb") as file:
        start = file.read(2**16)
        while not start[-4:].isascii() and (more := file.read(4)):  # whole characters only
            start += more
    matches = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS, threshold=10)
    texts = [match for match in matches if "\0" not in str(match)]
    if not texts or (b"\0" in start and b"\n" not in start and b"\r" not in start):
        raise ValueError(f"{path} is not a text file: save it as UTF-8 text")
    # Valid UTF-8 is never an accident, though a short one may score better as something else.
    encoding = min(texts, key=lambda match: match.encoding != "utf_8").encoding
    return path.open(encoding="utf-8-sig" if encoding == "utf_8" else encoding, errors="replace")


def is_number(cell: str) -> bool:
    return re.match(_NUMBER, cell) is not None


@dataclass(frozen=True)
class Cells:
    """Part of a column: each cell's line, its text, and its value (NaN if it is no number)."""

    path: Path
    lines: NDArray[np.int64]
    text: pa.Array
    values: NDArray[np.float64]
    has_commas: bool

    def require(self, good: NDArray[np.bool_], complaint: str) -> None:
        """Refuse the first cell that is not `good`. Its text replaces `{}` in `complaint`."""
        if not good.all():
            first = int(good.argmin())
            message = complaint.replace("{}", repr(self.text[first].as_py()[:40]), 1)
            raise ValueError(f"{self.path}, line {self.lines[first]}: {message}")


class DelimitedFile:
    """A table in text, perhaps below a title, with comments, blank rows and decimal commas.

    Args:
        path: The file.
        is_header: Whether a row of words names the columns that the caller wants. Failing such
            a row, the last one above the numbers is the header.
        separator: By default the one of tab, `;`, `|`, `,` and blanks that most rows have.

    Attributes:
        header: The columns' names, or None.
        first_rows: The first rows of data.
        width: The number of columns. A longer row is refused.
    """

    def __init__(
        self, path: Path, is_header: Callable[[Row], bool], separator: str | None = None
    ) -> None:
        self.path = path
        with open_text(path) as file:
            head = _tidy("".join(itertools.islice(file, HEAD_LINES))).split("\n")
        self.separator = separator or _separator(head)
        rows = list(self._rows(head, 1))
        start = _first_data_row([cells for _, cells in rows], is_header)
        self._first_line = rows[start][0] if start < len(rows) else len(head)
        self.first_rows = [cells for _, cells in rows[start:]]
        self.width = max(map(len, self.first_rows), default=0)
        self.header = rows[start - 1][1] if start else None
        if not (self.header and is_header(self.header)):
            # numpy.savetxt writes its header as a comment.
            for comment in filter(None, map(_COMMENT.match, head[: self._first_line - 1])):
                gap = self.separator if self.separator in comment[1].strip() else None
                names = [name.strip(' "') for name in comment[1].strip().split(gap)]
                if (len(names) <= self.width or not self.width) and is_header(names):
                    self.header = names
        if self.header and (is_header(self.header) or len(self.header) > self.width):
            self.width = len(self.header)

    def blocks(self, *columns: int) -> Iterator[list[Cells]]:
        """These columns, a few megabytes of the file at a time.

        A comma is a decimal mark. `1,234` is refused unless another value of its column shows
        that, and so is a column with both marks.
        """
        # Row numbers in the first column give away a last row such as "Total".
        numbered = 0 not in columns and any(is_number(row[0]) for row in self.first_rows[:1])
        wanted = [*columns, 0] if numbered else list(columns)
        marks = [_DecimalMarks(self.path) for _ in columns]
        for block in self._parsed(wanted):
            if numbered:
                first = block.pop()
                first.require(~np.isnan(first.values), "{} starts no row of data; remove it")
            for seen, cells in zip(marks, block, strict=True):
                seen.add(cells)
            yield block
        for seen in marks:
            seen.check()

    def _parsed(self, columns: list[int]) -> Iterator[list[Cells]]:
        """Each block in turn. Arrow parses without the GIL, so the next are read meanwhile."""

        def parse(text: str, data: bytes, line: int, count: int) -> list[Cells]:
            has_comments = "#" in text and re.search(r"(?m)^\s*#", text)
            block = None if has_comments else self._regular(data, line, count, columns)
            return block or self._untidy(text, line, columns)

        with open_text(self.path) as file, ThreadPoolExecutor(_THREADS) as pool:
            line = 1 + sum(1 for _ in itertools.islice(file, self._first_line - 1))
            pending = deque[Future[list[Cells]]]()
            while text := _whole_rows(file):
                data = text.encode()
                ends = np.frombuffer(data, np.uint8) == ord("\n")
                count = int(np.count_nonzero(ends)) + (text[-1] != "\n")
                pending.append(pool.submit(parse, text, data, line, count))
                line += count
                if len(pending) > _THREADS:
                    yield pending.popleft().result()
            yield from (parsed.result() for parsed in pending)

    def _regular(
        self, data: bytes, line: int, count: int, columns: list[int]
    ) -> list[Cells] | None:
        """At Arrow's speed, if each of the `count` lines is a full row with numbers as wanted."""
        names = [str(place) for place in range(self.width)]
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            if len(table) == count:
                lines = np.arange(line, line + count)
                texts = [table[place] for place in columns]
                if b" " in data or b"\t" in data:
                    texts = list(map(pc.ascii_trim_whitespace, texts))
                return [Cells(self.path, lines, cells, *_floats(cells)) for cells in texts]
        return None

    def _untidy(self, text: str, line: int, columns: list[int]) -> list[Cells]:
        lines, texts = [], [list[str]() for _ in columns]
        for number, row in self._rows(_tidy(text).split("\n"), line):
            if len(row) > self.width:
                raise ValueError(f"{self.path}, line {number}: {len(row)} values, not {self.width}")
            if row != self.header:
                if "\n" in row[-1] and text.count('"') % 2:
                    raise ValueError(f"{self.path}, line {number}: a quotation mark is not closed")
                lines.append(number)
                for cells, place in zip(texts, columns, strict=True):
                    cells.append(row[place] if place < len(row) else "")
        block = []
        for column in (pa.array(cells, pa.string()) for cells in texts):
            numbers = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, "nan")
            block.append(Cells(self.path, np.array(lines, np.int64), column, *_floats(numbers)))
        return block

    def _rows(self, lines: list[str], first: int) -> Iterator[tuple[int, Row]]:
        """Each row's line and cells, without comments, empty rows and empty last cells."""

        def bare(line: str) -> str:
            if "#" in line and _COMMENT.match(line):
                return "\n"
            if self.separator == " " or (self.separator == "\t" and "\t" not in line):
                line = self.separator.join(line.split())
            return line + "\n"

        reader = csv.reader(map(bare, lines), delimiter=self.separator, skipinitialspace=True)
        number = first
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield number, cells
                number = first + reader.line_num
        except csv.Error as error:
            raise ValueError(f"{self.path}, line {number}: {error}") from error


class _DecimalMarks:
    """The first cell of a column with a point, with a comma, and with a comma that is decimal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.first: dict[str, tuple[int, str]] = {}

    def add(self, cells: Cells) -> None:
        def note(kind: str, test: Callable[[], Any]) -> None:
            if kind not in self.first:
                found = np.flatnonzero(np.asarray(test(), bool) & ~np.isnan(cells.values))
                if len(found):
                    self.first[kind] = cells.lines[found[0]], cells.text[int(found[0])].as_py()

        text = cells.text
        note("point", lambda: pc.match_substring(text, "."))
        if cells.has_commas:
            commas = pc.match_substring(text, ",")
            note("comma", lambda: commas)
            note("decimal", lambda: pc.and_not(commas, pc.match_substring_regex(text, _THOUSANDS)))

    def check(self) -> None:
        if "comma" not in self.first:
            return
        line, cell = self.first["comma"]
        if "point" in self.first:
            raise ValueError(
                f"{self.path}: line {line} has a decimal comma and line {self.first['point'][0]} "
                "a decimal point; use one, and no thousands separator"
            )
        if "decimal" not in self.first:
            raise ValueError(
                f"{self.path}, line {line}: {cell!r} could be {cell.replace(',', '')} or "
                f"{cell.replace(',', '.')}: write one of those"
            )


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)


def _floats(cells: pa.Array) -> tuple[NDArray[np.float64], bool]:
    """The values, and whether any has a comma."""
    try:
        return pc.cast(cells, pa.float64()).to_numpy(), False
    except pa.ArrowInvalid:
        return pc.cast(pc.replace_substring(cells, ",", "."), pa.float64()).to_numpy(), True


def _whole_rows(file: TextIO) -> str:
    """The next block, which ends with a line and, within reason, outside quotation marks."""
    text = file.read(BLOCK_CHARACTERS) + file.readline()
    for _ in range(HEAD_LINES):
        if '"' not in text or text.count('"') % 2 == 0:
            break
        text += file.readline()
    return text


def _separator(head: list[str]) -> str:
    """The separator that most rows of numbers have; a blank stands for any run of them."""
    lines = [re.sub(r'"[^"]*"', "0", line).strip() for line in head if not _COMMENT.match(line)]
    lines = [line for line in lines if re.match(r"\W*\d", line)] or [*filter(None, lines)]
    # In "3 0,5" the comma is a decimal one.
    lines = [re.sub(r"^(\d+ +[+-]?\d+),(?=\d[^,]*$)", r"\1.", line) for line in lines]
    for separator in "\t;|, ":
        if 2 * sum(separator in line for line in lines) > len(lines):
            return separator
    return "\t" if any("\t" in line for line in lines) else ","


def _first_data_row(rows: list[Row], is_header: Callable[[Row], bool]) -> int:
    named = [at for at, row in enumerate(rows) if is_header(row) and not any(map(is_number, row))]
    # A damaged first value must not pass for a header.
    numeric = [
        at
        for at, row in enumerate(rows)
        if 2 * sum(map(is_number, row)) >= len(row) or re.match(r"[+-]?\d*\.\d", row[-1])
    ]
    if named:
        first = next((at for at in numeric if at > named[0]), len(rows))
        return max(at for at in named if at < first) + 1
    start = numeric[0] if numeric else min(1, len(rows))
    # ",0" is what pandas writes above a series that has no name.
    return start + (rows[start : start + 1] == [["", "0"]])
