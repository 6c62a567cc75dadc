"""Priorities as a text table of two columns, read back however it was saved in between."""

import os
from decimal import Decimal
from pathlib import Path

import numpy as np

from pertools.sampling import Sampler
from pertools.support.checks import one_of
from pertools.support.files import atomic_write, file_path

_KEYS = ("id", "position")
_KEY_NAMES = (*_KEYS, "index", "idx", "key")


def write(sampler: Sampler, path: str | os.PathLike[str], by: str) -> None:
    one_of("by", by, _KEYS)
    with sampler.lock:
        ids = sampler.ids()
        priorities = sampler.priorities(ids).tolist()
    keys = ids.tolist() if by == "id" else range(len(ids))
    # Both forms suit their usual reader: pandas.read_csv, and numpy.loadtxt.
    mark, gap = ("", ",") if file_path(path).suffix.lower() == ".csv" else ("# ", "\t")
    rows = "".join(f"{key}{gap}{value!r}\n" for key, value in zip(keys, priorities, strict=True))
    with atomic_write(path) as file:
        file.write(f"{mark}{by}{gap}priority\n{rows}".encode())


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
    from pertools.support import text  # pandas takes long to import.

    table = text.read_table(path, lambda row: _columns(row) is not None)
    found = _columns(tuple(map(str, table.columns)))
    if found is None and (table.empty or table.shape[1] != 2):
        raise ValueError(
            f"{path} has no rows of two numbers, and no header that names an id and a priority"
        )
    key_name, key_at, priority_at = found or ("", 0, 1)
    keys = text.numbers(path, table, key_at)
    whole = (keys >= 0) & (keys < 2**63) & (keys == keys.round())
    complaint = "{} is no id or position: those are whole numbers from 0 up"
    text.require(path, table.iloc[:, key_at], whole, complaint)
    priorities = text.numbers(path, table, priority_at)
    complaint = "the priority {} is not a finite number from 0 up"
    text.require(path, table.iloc[:, priority_at], priorities.between(0, np.inf, "left"), complaint)
    line_of: dict[int, int] = {}
    for line, cell in table.iloc[:, key_at].items():
        key = int(Decimal(cell.replace(",", ".")))  # A float would round a large id.
        if line_of.setdefault(key, line) != line:
            raise ValueError(f"{path}, line {line}: {key} was already on line {line_of[key]}")
    return key_name, list(line_of.values()), list(line_of), priorities.tolist()


def _columns(row: tuple[str, ...]) -> tuple[str, int, int] | None:
    """If the row is a header: the key's name, its column and the priority's."""
    names = [name.lower().replace("priorities", "priority").removesuffix("s") for name in row]
    key_name = next((name for name in _KEY_NAMES if name in names), "")
    if "priority" not in names or not (key_name or len(names) == 2):
        return None
    at = names.index("priority")
    return key_name, names.index(key_name) if key_name else 1 - at, at
