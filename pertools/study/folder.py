"""A results folder on disk: `study.json`, a file for each run, the tables, and who may write."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pertools.support.checks import suggestion
from pertools.support.files import atomic_write, check_free_folder

FORMAT = "pertools-study"
FORMAT_VERSION = 1
RUN_VERSION = 1
META = "study.json"
FAILURES = "failures.txt"
LOCK = ".pertools.lock"
Meta = dict[str, Any]


def read_meta(folder: Path) -> Meta | None:
    """The folder's `study.json`, or None if it has none of ours."""
    try:
        meta = json.loads((folder / META).read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(meta, dict) or meta.get("format") != FORMAT:
        return None
    if meta["version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a later version of pertools: upgrade it")
    # Version 0.1 had none of these.
    tuning: Meta = {"factors": [], "seeds": [], "points": []}
    defaults = {"tasks": {}, "tuning": tuning, "curve_is_score": True}
    # Nor had 0.2 these.
    seeds = len(meta["seeds"])
    defaults |= {"more_baselines": [], "seeds_a_round": seeds, "max_seeds": seeds}
    return defaults | {"first_verdicts": None} | meta


def first_verdicts(earlier: Meta | None, meta: Meta) -> int | None:
    """On how many seeds the folder gave verdicts, before its seeds were changed by hand."""
    if earlier is None or not set(earlier["arms"]) & set(meta["arms"]):
        return None
    same_plan = all(earlier[key] == meta[key] for key in ("seeds_a_round", "max_seeds"))
    seeds = len(earlier["seeds"])
    had_verdicts = earlier["finished"] and len(earlier["arms"]) > 1 and seeds > 1
    return earlier["first_verdicts"] or (seeds if had_verdicts and not same_plan else None)


def write_meta(folder: Path, meta: Meta) -> None:
    write_whole(folder / META, (json.dumps(meta, indent=1, ensure_ascii=False) + "\n").encode())


def write_whole(path: Path, content: bytes) -> None:
    with atomic_write(path, durable=False) as file:
        file.write(content)


def table_names(folder: Path, meta: Meta) -> list[str]:
    return [name for name in meta["tables"] if (folder / f"{name}.parquet").is_file()]


def check_columns(table: str, columns: Sequence[str], known: Sequence[str]) -> None:
    for column in columns:
        if column not in known:
            raise ValueError(f"{table} has no column {column!r}: {suggestion(column, known)}")


def read_table(
    folder: Path, name: str, columns: Sequence[str] | None = None, filters: Any = None
) -> pd.DataFrame:
    """`filters` are Arrow's, and keep the rows that are not wanted out of memory."""
    # Arrow's own file: its threads abort an exiting interpreter if they still hold Python's.
    with pa.OSFile(bytes(folder / f"{name}.parquet")) as file:
        check_columns(name, columns or (), pq.read_schema(file).names)
        wanted = None if columns is None else list(dict.fromkeys(columns))
        return pq.read_table(file, columns=wanted, filters=filters).to_pandas()


def run_path(folder: Path, key: str, seed: int) -> Path:
    return folder / "runs" / f"{key}-{seed}.zip"


def check_ours(folder: Path) -> None:
    """Refuse a folder that holds anything but a study's results."""
    if read_meta(folder) is None:
        check_free_folder(folder, "results", ours=rf"{re.escape(LOCK)}|\.?{META}\..*partial")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system drops the claim of a process that is killed."""
    check_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(
            f"another pertools process is writing to {folder}: let it end, or choose another folder"
        ) from None
    with held:
        yield


def begin(folder: Path, meta: Meta) -> None:
    """From here until the tables are written, `study.json` says that none is to be trusted."""
    if earlier := read_meta(folder):
        write_meta(folder, {**earlier, "finished": None})
        _clear_derived(folder, earlier)
    write_meta(folder, {**meta, "tables": [], "report_files": [], "finished": None})


def _clear_derived(folder: Path, meta: Meta) -> None:
    """Remove what `meta` says was made from the runs. They stay, so it can be made again."""
    made = {FAILURES, *meta["report_files"], *(f"{name}.parquet" for name in meta["tables"])}
    for name in made.intersection(written_times(folder)):
        (folder / name).unlink()


def written_times(folder: Path) -> dict[str, int]:
    """When each file was written, in the folders that hold tables and reports."""
    files = (file for pattern in ("*", "figures/*", "tables/*") for file in folder.glob(pattern))
    return {f.relative_to(folder).as_posix(): f.stat().st_mtime_ns for f in files if f.is_file()}


@dataclass(frozen=True)
class Outcome:
    """A run's row of the runs table, its row of the timings, and what it ran on."""

    row: dict[str, Any]
    timings: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    traceback: str = ""
    tables: dict[str, pa.Table] = field(default_factory=dict)

    @classmethod
    def failure(cls, error: str, traceback: str = "") -> "Outcome":
        return cls({"score": None, "status": "failed", "error": error}, traceback=traceback)

    @property
    def failed(self) -> bool:
        return self.row["status"] == "failed"


def pack(outcome: Outcome) -> bytes:
    """A run's file: a zip of `run.json` and an Arrow stream for each table."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        head = {"version": RUN_VERSION, **asdict(replace(outcome, tables={}))}
        archive.writestr("run.json", json.dumps({**head, "tables": list(outcome.tables)}))
        for name, table in outcome.tables.items():
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, table.schema) as writer:
                writer.write_table(table)
            archive.writestr(f"{name}.arrow", stream.getvalue().to_pybytes())
    return packed.getvalue()


def unpack(path: Path) -> Outcome | None:
    """None if the run is missing or damaged, as after a power cut; it is then run again."""
    try:
        with zipfile.ZipFile(path) as archive:
            head = json.loads(archive.read("run.json"))
            if head.pop("version") != RUN_VERSION:
                return None
            names = head.pop("tables")
            streams = {name: archive.read(f"{name}.arrow") for name in names}
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError):
        return None
    read = {name: pa.ipc.open_stream(stream).read_all() for name, stream in streams.items()}
    return Outcome(**head, tables=read)
