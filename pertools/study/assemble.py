"""From stored runs to one Parquet table of each kind, without holding them all in memory."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pertools.study.folder import FAILURES, Meta, Outcome, run_path, unpack, write_meta, write_whole
from pertools.support.files import atomic_write

ROWS_A_WRITE = 100_000
RUNS_A_WRITE = 250
RUN_COLUMNS = ("score", "status", "error", "ess_fraction", "weight_mean")
TIMING_COLUMNS = ("wall_seconds", "buffer_share")
# Tables that are the same for every seed.
ONCE_AN_ARM = ("alphas",)


def assemble(folder: Path, meta: Meta) -> Meta:
    """Write the tables of the runs that `meta` plans and the folder has, then `study.json`."""
    settings = _table([point["columns"] for point in meta["points"]])
    places, rows, timings = [], [], []
    versions: dict[str, set[str]] = defaultdict(set)
    schemas: dict[str, pa.Schema] = {}
    failures: dict[str, str] = {}
    for place, outcome in _stored(folder, meta):
        places.append(place)
        if outcome.traceback:
            failures.setdefault(outcome.traceback, f"{meta['arms'][place[0]]}, seed {place[1]}")
        rows.append(_apart(outcome.row, settings.column_names))
        timings.append(outcome.timings)
        for package, version in outcome.versions.items():
            versions[package].add(version)
        for name, table in outcome.tables.items():
            if (known := schemas.get(name, table.schema)) != table.schema or name not in schemas:
                both = [known, table.schema]
                schemas[name] = pa.unify_schemas(both, promote_options="permissive")

    if failures:
        blocks = [f"First in {run}:\n{traceback}" for traceback, run in failures.items()]
        write_whole(folder / FAILURES, "\n".join(blocks).encode(errors="replace"))

    whole = {"runs": _table(rows, RUN_COLUMNS), "timings": _table(timings, TIMING_COLUMNS)}
    schemas = {**{name: table.schema for name, table in whole.items()}, **schemas}
    # Named before they exist, so that a kill in between leaves no table that nobody would clear.
    meta = {"report_files": [], **meta, "tables": list(schemas), "finished": None}
    write_meta(folder, meta)
    with ExitStack() as stack:
        writers = {
            name: _TableWriter(stack, folder / f"{name}.parquet", schema, settings)
            for name, schema in schemas.items()
        }
        for name, table in whole.items():
            writers[name].add(table, np.array(places, dtype=np.int64).reshape(-1, 2))
        described = set()
        for place, outcome in _stored(folder, meta):
            for name, table in outcome.tables.items():
                if name in ONCE_AN_ARM and (name, place[0]) in described:
                    continue
                described.add((name, place[0]))
                writers[name].add(table, np.broadcast_to(place, (len(table), 2)))

    listed = {package: ", ".join(sorted(found)) for package, found in versions.items()}
    meta = {**meta, "finished": len(rows), "versions": listed}
    write_meta(folder, meta)
    return meta


def _stored(folder: Path, meta: Meta) -> Iterator[tuple[tuple[int, int], Outcome]]:
    for index, point in enumerate(meta["points"]):
        for seed in meta["seeds"]:
            if outcome := unpack(run_path(folder, point["key"], seed)):
                yield (index, seed), outcome


def _apart(row: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    """In the runs table a setting keeps its name, and a returned value gives way."""
    taken = {"seed", *settings}
    return {f"{name}_returned" if name in taken else name: value for name, value in row.items()}


def _table(rows: Sequence[dict[str, Any]], always: Sequence[str] = ()) -> pa.Table:
    names = dict.fromkeys([*always, *(name for row in rows for name in row)])
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})


def _column(name: str, values: list[Any]) -> pa.Array:
    """Numbers stay numbers; a column of mixed kinds becomes text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    if kinds == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pa.array(values, pa.int64())
    if kinds <= {int, float} and name not in ("status", "error"):
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())


class _TableWriter:
    """Appends runs' rows, each with its seed and settings, to a file that ends with `stack`."""

    def __init__(self, stack: ExitStack, path: Path, schema: pa.Schema, settings: pa.Table) -> None:
        names = [f"{n}_setting" if n in schema.names else n for n in settings.column_names]
        self.schema, self.settings = schema, settings.rename_columns(names)
        self.tables: list[pa.Table] = []
        self.places: list[Any] = []
        self.rows = 0
        empty = self._labelled(schema.empty_table(), np.empty((0, 2), dtype=np.int64))
        file = stack.enter_context(atomic_write(path, durable=False))
        self.file = stack.enter_context(pq.ParquetWriter(file, empty.schema, compression="zstd"))
        stack.callback(self._flush)

    def add(self, table: pa.Table, places: Any) -> None:
        """`places` has each row's arm (by position) and seed."""
        self.tables.append(table)
        self.places.append(places)
        self.rows += len(table)
        if self.rows >= ROWS_A_WRITE or len(self.tables) >= RUNS_A_WRITE:
            self._flush()

    def _flush(self) -> None:
        if self.rows:
            parts = [self.schema.empty_table(), *self.tables]
            joined = pa.concat_tables(parts, promote_options="permissive")
            self.file.write_table(self._labelled(joined, np.concatenate(self.places)))
        self.tables, self.places, self.rows = [], [], 0

    def _labelled(self, table: pa.Table, places: Any) -> pa.Table:
        settings = self.settings.take(places[:, 0])
        own = {name: table[name] for name in self.schema.names}
        rest = {name: settings[name] for name in settings.column_names[1:]}
        return pa.table({"arm": settings["arm"], "seed": places[:, 1], **own, **rest})
