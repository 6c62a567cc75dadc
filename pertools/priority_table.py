"""Priorities as a text table of two columns, read back however it was saved in between."""

import codecs
import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from pertools.sampling import Sampler
from pertools.support.checks import one_of
from pertools.support.files import file_path, replace_file

_KEYS = ("id", "position")
_KEY_NAMES = (*_KEYS, "index", "idx", "key")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")


def write(sampler: Sampler, path: str | os.PathLike[str], by: str) -> None:
    one_of("by", by, _KEYS)
    with sampler.lock:
        ids = sampler.ids()
        priorities = sampler.priorities(ids).tolist()
    keys = ids.tolist() if by == "id" else range(len(ids))
    # Both forms suit their usual reader: pandas.read_csv, and numpy.loadtxt.
    mark, gap = ("", ",") if file_path(path).suffix.lower() == ".csv" else ("# ", "\t")
    rows = "".join(f"{key}{gap}{value!r}\n" for key, value in zip(keys, priorities, strict=True))
    replace_file(path, lambda file: file.write(f"{mark}{by}{gap}priority\n{rows}".encode()))


def read(sampler: Sampler, path: str | os.PathLike[str], by: str | None) -> None:
    source = file_path(path)
    key_name, lines, keys, priorities = _parse(source)
    if by is None:
        by = key_name if key_name in _KEYS else "id"
    elif one_of("by", by, _KEYS) != key_name and key_name in _KEYS:
        raise ValueError(f"{source} lists items by {key_name}, not by {by}")
    with sampler.lock:
        stored = sampler.contains(keys) if by == "id" else [key < len(sampler) for key in keys]
        for line, key, found in zip(lines, keys, stored, strict=True):
            if not found:
                fix = '; if the table counts from the oldest item, pass by="position"'
                raise ValueError(
                    f"{source}, line {line}: none of the {len(sampler):,} stored items has the "
                    f"{by} {key}{'' if key_name in _KEYS or by != 'id' else fix}"
                )
        sampler.set_priorities(keys if by == "id" else sampler.ids(keys), priorities)


def _parse(path: Path) -> tuple[str, list[int], list[int], list[float]]:
    """The key column's name, and each row's line, key and priority."""
    rows = list(_rows(path))
    key_name, columns, width, header_at = "", (0, 1), 2, -1
    for place, (_, cells) in enumerate(rows):
        names = [cell.lower().removesuffix("s") for cell in cells]
        names = ["priority" if name == "prioritie" else name for name in names]
        key_name = next((name for name in _KEY_NAMES if name in names), "")
        if key_name and "priority" in names:
            columns, width = (names.index(key_name), names.index("priority")), len(cells)
            header_at = place
            break
    else:
        key_name = ""
    header = rows[header_at][1] if header_at >= 0 else None
    line_of: dict[int, int] = {}
    priorities = []
    for line, cells in rows[header_at + 1 :]:
        if cells == header or cells[0].startswith("#"):
            continue
        if header is None and not line_of and _is_title(cells):
            continue
        try:
            if len(cells) > width or len(cells) <= max(columns):
                raise ValueError(f"expected {width} columns, but found {len(cells)}")
            key, priority = _key(cells[columns[0]]), _priority(cells[columns[1]])
            if line_of.setdefault(key, line) != line:
                raise ValueError(f"{key} was already on line {line_of[key]}")
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        priorities.append(priority)
    if header is None and not priorities:
        raise ValueError(f"{path} has no rows of two numbers, an id and a priority")
    return key_name, list(line_of.values()), list(line_of), priorities


def _is_title(cells: list[str]) -> bool:
    """Above the first row: words, and not a row of two cells with one mistake in it."""
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    return not numeric[0] and not (len(cells) == 2 and numeric[1])


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(_text(path).splitlines(), 1):
        bare = line.lstrip("# ") if re.fullmatch(r"(?i)#\W*\w+\W+priority\W*", line) else line
        bare = bare.strip(" \x1a\ufeff")
        unquoted = re.sub(r'"[^"]*"', "", bare)
        separator = next((mark for mark in ";|\t" if mark in unquoted), None)
        if separator is None:  # In "3 0,5" the comma is a decimal one.
            spaced = re.fullmatch(r"\d+ +\d+,\S+", bare) or "," not in unquoted
            separator = " " if spaced else ","
        try:
            cells = next(csv.reader([bare], delimiter=separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    text = data.decode(encoding, "replace")  # Only titles have letters beyond ASCII.
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save the table as CSV")
    return unicodedata.normalize("NFKC", text).replace("\u200b", "")


def _key(cell: str) -> int:
    if _NUMBER.fullmatch(cell):
        key = Decimal(cell)  # numpy.savetxt writes 3 as 3.000e+00
        if 0 <= key < 2**63 and key == key.to_integral_value():
            return int(key)
    raise ValueError(f"{cell[:40]!r} is no id or position: those are whole numbers from 0 up")


def _priority(cell: str) -> float:
    if _GROUPED.fullmatch(cell):
        raise ValueError(
            f"{cell!r} could be {cell.replace(',', '')} or {cell.replace(',', '.')}: write one of "
            "those"
        )
    text = cell.replace(",", ".")
    if not _NUMBER.fullmatch(text) or not 0 <= float(text) < float("inf"):
        raise ValueError(f"the priority {cell[:40]!r} is not a finite number from 0 up")
    return float(text)
