"""One finished run as bytes: a zip of `run.json` and an Arrow stream for each table."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

RUN_VERSION = 1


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


def unpack(source: Path | bytes, *, tables: bool = True) -> Outcome | None:
    """None if the run is missing or damaged, as after a power cut; it is then run again."""
    try:
        with zipfile.ZipFile(
            io.BytesIO(source) if isinstance(source, bytes) else source
        ) as archive:
            head = json.loads(archive.read("run.json"))
            if head.pop("version") != RUN_VERSION:
                return None
            names = head.pop("tables")
            streams = {name: archive.read(f"{name}.arrow") for name in names if tables}
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError):
        return None
    read = {name: pa.ipc.open_stream(stream).read_all() for name, stream in streams.items()}
    return Outcome(**head, tables=read)
