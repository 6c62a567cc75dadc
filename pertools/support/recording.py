"""Reads a recording's folder: a marker file, and a folder of Parquet parts for each table."""

import io
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pertools.support.files import file_path

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MARKER = "recording.json"
TABLES = (
    "batches", "items", "distribution", "histograms", "groups", "lorenz", "staleness", "errors",
    "bias",
)  # fmt: skip


def is_recording(folder: str | os.PathLike[str]) -> bool:
    return (file_path(folder) / MARKER).is_file()


def read_marker(folder: Path) -> dict[str, object]:
    try:
        marker = json.loads((folder / MARKER).read_text(encoding="utf-8-sig"))
        version = marker["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a recording: it has no {MARKER}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MARKER} is damaged: {error!r}") from error
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version!r}, not {FORMAT}: upgrade pertools")
    return marker


def read_part(path: Path) -> "pd.DataFrame":
    """In one go, since Windows replaces no open file."""
    import pandas as pd

    return pd.read_parquet(io.BytesIO(path.read_bytes()))


def read_tables(
    folder: str | os.PathLike[str], names: Iterable[str] = TABLES
) -> "dict[str, pd.DataFrame]":
    """Those of these tables that have rows so far."""
    import pandas as pd

    root = file_path(folder)
    scheme = str(read_marker(root).get("scheme", ""))
    loaded = {}
    for table in names:
        parts = []
        for path in sorted((root / table).glob("*.parquet")):
            with suppress(FileNotFoundError):  # A running recorder drops its tail.
                parts.append(read_part(path))
        if len(parts) > 1 and table != "batches":
            # A flush straight after a snapshot describes the same step again, and wins.
            parts[-2] = parts[-2][parts[-2]["step"] < parts[-1]["step"].iloc[0]]
        if parts:
            loaded[table] = pd.concat(parts, ignore_index=True)
            loaded[table].attrs["scheme"] = scheme
    if (rows := loaded.get("distribution")) is not None:  # Earlier releases declined nothing.
        rows["declined"] = rows["declined"].fillna(0).astype("int64") if "declined" in rows else 0
    if "groups" in loaded:
        loaded["groups"]["group"] = typed_labels(map(json.loads, loaded["groups"]["group"]))
    return loaded


def typed_labels(labels: Iterable[Any]) -> "pd.Series":
    """A column of the labels' own type if they share one, and of objects otherwise."""
    import pandas as pd

    column = pd.Series(list(labels), dtype=object)
    return column.infer_objects() if len(set(map(type, column))) == 1 else column
