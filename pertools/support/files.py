"""Writes that are all or nothing, and folders that belong to someone else."""

import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# What a file system, a file manager or git leaves in a folder that its user calls empty.
_LITTER = ("lost+found", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")


class ForeignFolderError(FileExistsError, NotADirectoryError, ValueError):
    """A path that holds something else, and is therefore left alone."""


def file_path(path: object, instead: str = "use a local copy") -> Path:
    """A local file or folder, with `~` expanded. `instead` says what to do about a URL."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file or folder, not {path!r:.80}")
    if not (text := os.fspath(path)):
        raise ValueError("expected the path of a file or folder, not an empty string")
    if re.match(r"[a-zA-Z][\w+.-]+:[/\\]", text):  # `Path` would make a local folder `gs:` of it.
        raise ValueError(f"{text!r} is a URL, and a local path is needed: {instead}")
    return Path(path).expanduser()


def check_free_folder(folder: Path, kind: str, *, ours: str = "") -> None:
    """Refuse `folder` unless it is absent, empty, or holds only names that match `ours`.

    `kind` names the use in the message, as in "a pertools results folder".
    """
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ForeignFolderError(f"{folder} is a file, and a pertools {kind} folder is needed")
    names = (name for name in os.listdir(folder) if name not in _LITTER)
    if foreign := sorted(name for name in names if not re.fullmatch(ours, name)):
        raise ForeignFolderError(
            f"{folder} is not an empty folder and not a pertools {kind} folder: it holds other "
            f"files, such as {foreign[0]!r}. Name a new or empty one"
        )


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file beside `path` that is closed and takes its place if the block ends well.

    With `durable=False` it does not wait for the disk, and the caller must be the only writer of
    `path`: the new file is `.NAME.partial`, and overwrites one that a killed process left.
    """
    target = file_path(path).resolve()
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "no ordinary file"
        raise ValueError(f"{target} is {what}: name a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _private_name(target) if durable else target.with_name(f".{target.name}.partial")
    try:
        with partial.open("xb" if durable else "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, partial)
        _rename(partial, target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        with suppress(OSError):  # Windows cannot sync a folder.
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _rename(partial: Path, target: Path) -> None:
    # Windows refuses while another process, such as a reader or a virus scanner, has either open.
    for pause in (0.01, 0.05, 0.25, 1):
        try:
            return os.replace(partial, target)
        except PermissionError:
            time.sleep(pause)
    os.replace(partial, target)


def _private_name(target: Path) -> Path:
    """A name that no other writer takes. Deletes those of this machine's killed processes."""
    import psutil

    prefix = f"{target.name[:48]}.{zlib.crc32(socket.gethostname().encode()):08x}-"
    pattern = re.compile(re.escape(prefix) + r"(\d{1,9})-[0-9a-f]{8}\.partial")
    for name in os.listdir(target.parent):
        if (found := pattern.fullmatch(name)) and not psutil.pid_exists(int(found[1])):
            with suppress(OSError):
                target.with_name(name).unlink()
    return target.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
