"""From stored runs to one Parquet table of each kind, without holding them all in memory."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from pertools.study.directions import is_higher_better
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
    tuned = _Survey(folder, tuning)
    if failures := tuned.failures | scored.failures:
        blocks = [f"First in {run}:\n{traceback}" for traceback, run in failures.items()]
        write_whole(folder / FAILURES, "\n".join(blocks).encode(errors="replace"))

    runs = _table(scored.rows, RUN_COLUMNS)
    if meta["tasks"]:
        runs = runs.add_column(1, "normalized", _normalized(runs, scored, meta))
    whole = {"runs": runs, "timings": _table(scored.timings, TIMING_COLUMNS)}
    whole = {name: scored.labelled(table, scored.run_ids) for name, table in whole.items()}
    if tuning["points"]:
        chosen = {repr(point["columns"]) for point in meta["points"]}
        is_chosen = [repr(point["columns"]) in chosen for point in tuning["points"]]
        marks = pa.array([is_chosen[index] for index, _ in tuned.run_ids], pa.bool_())
        tried = _table(tuned.rows, RUN_COLUMNS).drop_columns(["ess_fraction", "weight_mean"])
        whole["tuning"] = tuned.labelled(tried.add_column(3, "chosen", marks), tuned.run_ids)
    # Named before they exist, so that a kill in between leaves no table that nobody would clear.
    meta = {"report_files": [], **meta, "tables": [*whole, *scored.schemas], "finished": None}
    write_meta(folder, meta)
    with ExitStack() as stack:
        writers = {}
        for name, table in chain(whole.items(), scored.long_tables()):
            if name not in writers:
                file = stack.enter_context(atomic_write(folder / f"{name}.parquet", durable=False))
                writer = pq.ParquetWriter(file, table.schema, compression="zstd")
                writers[name] = stack.enter_context(writer)
            writers[name].write_table(table)

    listed = {package: ", ".join(sorted(found)) for package, found in scored.versions.items()}
    meta = {**meta, "finished": len(runs), "versions": listed}
    write_meta(folder, meta)
    return meta


def stored_runs(folder: Path, meta: Meta) -> pd.DataFrame:
    """The table of runs, without writing it."""
    scored = _Survey(folder, meta)
    return scored.labelled(_table(scored.rows, RUN_COLUMNS), scored.run_ids).to_pandas()


class _Survey:
    """All but the long tables of the stored runs of a plan, which has `points` and `seeds`."""

    def __init__(self, folder: Path, plan: Meta) -> None:
        self.stored = partial(_stored, folder, plan)
        columns = [point["columns"] for point in plan["points"]]
        self.settings = _table(columns, ["arm"])
        self.run_ids = []
        self.rows = []
        self.timings = []
        self.versions: dict[str, set[str]] = defaultdict(set)
        self.schemas: dict[str, pa.Schema] = {}
        self.failures: dict[str, str] = {}
        taken = {*self.settings.column_names, "seed", "task", "normalized", "chosen"}
        for (index, seed), outcome in self.stored():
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

    def labelled(self, table: pa.Table, run_ids: ArrayLike) -> pa.Table:
        """With the seed and settings of each row, which `run_ids` gives as (point, seed)."""
        points, seeds = np.array(run_ids, np.int64).reshape(-1, 2).T
        settings = self.settings.take(points)
        for name in settings.column_names[1:]:
            free = f"{name}_setting" if name in table.column_names else name
            table = table.append_column(free, settings[name])
        return table.add_column(0, "arm", settings["arm"]).add_column(1, "seed", pa.array(seeds))

    def long_tables(self) -> Iterator[tuple[str, pa.Table]]:
        """The runs' own tables by name, labelled, and joined a few runs at a time."""
        waiting: dict[str, dict[tuple[int, int], pa.Table]] = defaultdict(dict)

        def joined(name: str) -> tuple[str, pa.Table]:
            parts = waiting.pop(name)
            tables = [self.schemas[name].empty_table(), *parts.values()]
            run_ids = np.repeat(list(parts), list(map(len, parts.values())), axis=0)
            table = pa.concat_tables(tables, promote_options="permissive")
            return name, self.labelled(table, run_ids)

        first_seeds: dict[tuple[str, int], int] = {}
        for (index, seed), outcome in self.stored():
            for name, table in outcome.tables.items():
                if name not in ONCE_AN_ARM or first_seeds.setdefault((name, index), seed) == seed:
                    parts = waiting[name]
                    parts[index, seed] = table
                    if len(parts) >= RUNS_A_WRITE or sum(map(len, parts.values())) >= ROWS_A_WRITE:
                        yield joined(name)
        yield from map(joined, list(waiting))


def _normalized(runs: pa.Table, survey: _Survey, meta: Meta) -> pa.Array:
    from pertools.study.statistics import normalize  # Workers need no Matplotlib.

    tasks = [meta["points"][index]["columns"]["task"] for index, _ in survey.run_ids]
    scores = runs.select(["score", "status"]).to_pandas().assign(seed=0, task=tasks)
    scaled = np.full(len(scores), np.nan)
    for task, own in scores.groupby("task"):
        higher = is_higher_better(meta, task)
        scaled[own.index] = normalize(own, {task: meta["tasks"][task]}, higher_is_better=higher)
    return pa.array(scaled, from_pandas=True)


def _stored(folder: Path, plan: Meta) -> Iterator[tuple[tuple[int, int], Outcome]]:
    for index, point in enumerate(plan["points"]):
        count = plan.get("seed_counts", {}).get(point["columns"]["arm"])
        for seed in plan["seeds"][:count]:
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
