"""A results folder: whose it is, who may write to it, and writes that are all or nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from pertools.study.manifest import FORMAT, FORMAT_VERSION

META = "study.json"
FAILURES = "failures.txt"
LOCK = ".pertools.lock"
PARTIAL = ".pertools-partial"
# What a file manager leaves in a folder that its user calls empty.
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")


def read_meta(folder: Path) -> dict[str, Any] | None:
    """The folder's `study.json`, or None if it has none of ours."""
    try:
        meta = json.loads((folder / META).read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(meta, dict) or meta.get("format") != FORMAT:
        return None
    if meta["version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a later version of pertools: upgrade it")
    return meta


def write_meta(folder: Path, meta: dict[str, Any]) -> None:
    write_whole(folder / META, (json.dumps(meta, indent=1, ensure_ascii=False) + "\n").encode())


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def write_whole(path: Path, content: bytes) -> None:
    partial_path(path).write_bytes(content)
    os.replace(partial_path(path), path)


def run_path(folder: Path, key: str, seed: int) -> Path:
    return folder / "runs" / f"{key}-{seed}.zip"


def check_ours(folder: Path) -> None:
    """Refuse a place that holds anything but a study's results."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the results need a folder")
    harmless = (LOCK, META + PARTIAL, *LITTER)
    others = sorted(entry.name for entry in folder.iterdir() if entry.name not in harmless)
    if others and read_meta(folder) is None:
        raise FileExistsError(
            f"{folder} holds {others[0]!r} and is not a pertools results folder, so it is left "
            "alone: choose a new or empty folder"
        )


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system drops the claim of a process that is killed."""
    check_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(
            f"another pertools process is writing to {folder}: let it end, or choose another folder"
        ) from None
    try:
        yield
    finally:
        lock.release()


def clear_derived(folder: Path, meta: dict[str, Any]) -> None:
    """Remove what `meta` says was made from the runs. They stay, so it can be made again."""
    made = {FAILURES, *meta["report_files"], *(f"{name}.parquet" for name in meta["tables"])}
    for name in made.intersection(written_times(folder)):
        (folder / name).unlink()


def written_times(folder: Path) -> dict[str, int]:
    """When each file was written, in the places that tables and reports go."""
    files = (file for pattern in ("*", "figures/*", "tables/*") for file in folder.glob(pattern))
    return {f.relative_to(folder).as_posix(): f.stat().st_mtime_ns for f in files if f.is_file()}
