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
    tuning = meta["tuning"]
    scored = _Survey(folder, meta)
    tuned = _Survey(folder, tuning) if tuning["points"] else None
    if failures := {**(tuned.failures if tuned else {}), **scored.failures}:
        blocks = [f"First in {run}:\n{traceback}" for traceback, run in failures.items()]
        write_whole(folder / FAILURES, "\n".join(blocks).encode(errors="replace"))

    runs = _table(scored.rows, RUN_COLUMNS)
    if meta["tasks"]:
        runs = runs.add_column(1, "normalized", _normalized(runs, scored, meta))
    whole = {"runs": (scored, runs), "timings": (scored, _table(scored.timings, TIMING_COLUMNS))}
    if tuned:
        chosen = {repr(point["columns"]) for point in meta["points"]}
        is_chosen = [repr(point["columns"]) in chosen for point in tuning["points"]]
        marks = pa.array([is_chosen[index] for index, _ in tuned.run_ids], pa.bool_())
        tried = _table(tuned.rows, RUN_COLUMNS).drop_columns(["ess_fraction", "weight_mean"])
        whole["tuning"] = tuned, tried.add_column(3, "chosen", marks)
    # Named before they exist, so that a kill in between leaves no table that nobody would clear.
    meta = {"report_files": [], **meta, "tables": [*whole, *scored.schemas], "finished": None}
    write_meta(folder, meta)
    with ExitStack() as stack:
        for name, (survey, table) in whole.items():
            writer = _TableWriter(stack, folder / f"{name}.parquet", table.schema, survey.settings)
            writer.add(table, np.array(survey.run_ids, dtype=np.int64).reshape(-1, 2))
        writers = {
            name: _TableWriter(stack, folder / f"{name}.parquet", schema, scored.settings)
            for name, schema in scored.schemas.items()
        }
        described = set()
        for run_id, outcome in _stored(folder, meta):
            for name, table in outcome.tables.items():
                if name in ONCE_AN_ARM and (name, run_id[0]) in described:
                    continue
                described.add((name, run_id[0]))
                writers[name].add(table, np.broadcast_to(run_id, (len(table), 2)))

    listed = {package: ", ".join(sorted(found)) for package, found in scored.versions.items()}
    meta = {**meta, "finished": len(runs), "versions": listed}
    write_meta(folder, meta)
    return meta


class _Survey:
    """All but the long tables of the stored runs of a plan, which has `points` and `seeds`."""

    def __init__(self, folder: Path, plan: Meta) -> None:
        columns = [point["columns"] for point in plan["points"]]
        self.settings = _table(columns, ["arm"])
        self.run_ids = []
        self.rows = []
        self.timings = []
        self.versions: dict[str, set[str]] = defaultdict(set)
        self.schemas: dict[str, pa.Schema] = {}
        self.failures: dict[str, str] = {}
        taken = {*self.settings.column_names, "seed", "task", "normalized", "chosen"}
        for (index, seed), outcome in _stored(folder, plan):
            self.run_ids.append((index, seed))
            self.rows.append(_apart(outcome.row, taken))
            self.timings.append(outcome.timings)
            if outcome.traceback:
                self.failures.setdefault(outcome.traceback, f"{columns[index]['arm']}, seed {seed}")
            for package, version in outcome.versions.items():
                self.versions[package].add(version)
            for name, table in outcome.tables.items():
                if (known := self.schemas.setdefault(name, table.schema)) != table.schema:
                    both = [known, table.schema]
                    self.schemas[name] = pa.unify_schemas(both, promote_options="permissive")


def _normalized(runs: pa.Table, survey: _Survey, meta: Meta) -> pa.Array:
    from pertools.study.statistics import normalize  # Workers need no Matplotlib.

    tasks = [meta["points"][index]["columns"]["task"] for index, _ in survey.run_ids]
    scores = runs.select(["score", "status"]).to_pandas().assign(seed=0, task=tasks)
    scaled = normalize(scores, meta["tasks"], higher_is_better=meta["higher_is_better"])
    return pa.array(scaled.to_numpy(), from_pandas=True)


def _stored(folder: Path, plan: Meta) -> Iterator[tuple[tuple[int, int], Outcome]]:
    for index, point in enumerate(plan["points"]):
        for seed in plan["seeds"]:
            if outcome := unpack(run_path(folder, point["key"], seed)):
                yield (index, seed), outcome


def _apart(row: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    """In the runs table a setting keeps its name, and a returned value gives way."""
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
    if kinds <= {int, float} and name not in ("arm", "status", "error"):
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())


class _TableWriter:
    """Appends runs' rows, each with its seed and settings, to a file that ends with `stack`."""

    def __init__(self, stack: ExitStack, path: Path, schema: pa.Schema, settings: pa.Table) -> None:
        names = [f"{n}_setting" if n in schema.names else n for n in settings.column_names]
        self.schema = schema
        self.settings = settings.rename_columns(names)
        self.tables: list[pa.Table] = []
        self.run_ids: list[Any] = []
        self.rows = 0
        empty = self._labelled(schema.empty_table(), np.empty((0, 2), dtype=np.int64))
        file = stack.enter_context(atomic_write(path, durable=False))
        self.file = stack.enter_context(pq.ParquetWriter(file, empty.schema, compression="zstd"))
        stack.callback(self._flush)

    def add(self, table: pa.Table, run_ids: Any) -> None:
        """`run_ids` has each row's arm (by position) and seed."""
        self.tables.append(table)
        self.run_ids.append(run_ids)
        self.rows += len(table)
        if self.rows >= ROWS_A_WRITE or len(self.tables) >= RUNS_A_WRITE:
            self._flush()

    def _flush(self) -> None:
        if self.rows:
            parts = [self.schema.empty_table(), *self.tables]
            joined = pa.concat_tables(parts, promote_options="permissive")
            self.file.write_table(self._labelled(joined, np.concatenate(self.run_ids)))
        self.tables = []
        self.run_ids = []
        self.rows = 0

    def _labelled(self, table: pa.Table, run_ids: Any) -> pa.Table:
        settings = self.settings.take(run_ids[:, 0])
        own = {name: table[name] for name in self.schema.names}
        rest = {name: settings[name] for name in settings.column_names[1:]}
        return pa.table({"arm": settings["arm"], "seed": run_ids[:, 1], **own, **rest})
