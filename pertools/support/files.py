"""Replaces a file in one step, so that no reader and no crash ever sees half of it."""

import os
import re
import secrets
import shutil
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO


def file_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, not {path!r:.80}")
    return Path(path).expanduser()


def replace_file(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """Have `write` fill a file beside `path`, and rename it once it is safely on the disk."""
    target = file_path(path).resolve()
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "no ordinary file"
        raise ValueError(f"{target} is {what}: name a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{target.name[:48]}.{zlib.crc32(socket.gethostname().encode()):08x}-"
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    with suppress(OSError):  # Windows cannot sync a folder.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed processes on this machine left half written."""
    import psutil

    pattern = re.compile(re.escape(prefix) + r"(\d{1,9})-[0-9a-f]{8}\.partial")
    for name in os.listdir(folder):
        if (found := pattern.fullmatch(name)) and not psutil.pid_exists(int(found[1])):
            with suppress(OSError):
                (folder / name).unlink()
