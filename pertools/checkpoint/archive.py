"""A tree of plain values, arrays and streams as one zip file."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pertools import __version__
from pertools.checkpoint import members
from pertools.checkpoint.members import CheckpointError, reading
from pertools.storage.named_tuples import tuple_class, tuple_name
from pertools.storage.streams import ArrayStream, ValueStream
from pertools.support.files import replace_file

FORMAT, VERSION, MANIFEST = "pertools checkpoint", 1, "checkpoint.json"


class _Draft(zipfile.ZipFile):
    def __del__(self) -> None:
        """After a failure the file is thrown away, and closing could only add a second error."""


def write(path: str | os.PathLike[str], tree: Any) -> None:
    def fill(file: BinaryIO) -> None:
        archive = _Draft(file, "w")
        manifest = {"format": FORMAT, "version": VERSION, "written_by": __version__}
        manifest["buffer"] = _encoded(tree, archive)
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest, indent=1))
        archive.close()

    replace_file(path, fill)


@contextmanager
def read(path: Path, *, allow_pickle: bool) -> Iterator[Any]:
    """The tree, whose streams can be read until the block ends."""
    with path.open("rb") as file:
        if file.read(2) not in (b"PK", b"P", b""):
            raise CheckpointError(f"{path} is not a pertools checkpoint, or its start is damaged")
        with reading(path):
            archive = zipfile.ZipFile(file)
            if MANIFEST not in archive.namelist():
                raise CheckpointError(
                    f"{path} is not a pertools checkpoint, or is damaged: it has no {MANIFEST}"
                )
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] != FORMAT:
                raise CheckpointError(f"{path} is not a pertools checkpoint")
            if manifest["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']}, which is newer than the "
                    f"{VERSION} that this release reads: upgrade pertools"
                )
            tree = _decoded(manifest["buffer"], archive, allow_pickle)
        yield tree


def require_pickle(allowed: bool, path: object) -> None:
    if not allowed:
        raise CheckpointError(
            f"{path} holds pickled Python objects, and unpickling can run any code; if you trust "
            "it, load it with allow_pickle=True"
        )


def _encoded(value: Any, archive: zipfile.ZipFile) -> Any:
    """JSON. Whatever JSON lacks is an object whose key `$` says what it stands for."""

    def each(values: Any) -> list[Any]:
        return [_encoded(part, archive) for part in values]

    kind, name = type(value), f"{len(archive.filelist):04}"
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return each(value)
    if kind is dict:
        if all(type(key) is str and key != "$" for key in value):
            return dict(zip(value, each(value.values()), strict=True))
        return {"$": "dict", "keys": each(value), "values": each(value.values())}
    if kind is tuple:
        return {"$": "tuple", "values": each(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        named = {"type": tuple_name(kind), "keys": list(value._fields)}
        return {"$": "named_tuple", **named, "values": each(value)}
    if kind is np.ndarray and value.dtype == object:
        return {"$": "object_array", "shape": list(value.shape), "values": each(value.flat)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        array = np.asarray(value)
        members.write_array(archive, f"{name}.npy", ArrayStream(array.dtype, array.shape, [array]))
        return {"$": "array" if kind is np.ndarray else "scalar", "file": f"{name}.npy"}
    if kind is ArrayStream:
        members.write_array(archive, f"{name}.npy", value)
        return {"$": "rows", "file": f"{name}.npy"}
    stream = value if kind is ValueStream else ValueStream("object", [[value]])
    members.write_values(archive, f"{name}.bin", stream)
    tag = "pickle" if stream is not value else "texts" if stream.kind == "text" else "pickles"
    return {"$": tag, "file": f"{name}.bin"}


def _decoded(node: Any, archive: zipfile.ZipFile, allow_pickle: bool) -> Any:
    def each(nodes: Any) -> list[Any]:
        return [_decoded(part, archive, allow_pickle) for part in nodes]

    if not isinstance(node, dict):
        return each(node) if isinstance(node, list) else node
    match node.get("$"):
        case None:
            return dict(zip(node, each(node.values()), strict=True))
        case "dict":
            return dict(zip(each(node["keys"]), each(node["values"]), strict=True))
        case "tuple":
            return tuple(each(node["values"]))
        case "named_tuple":
            kind: Any = tuple_class(node["type"], tuple(node["keys"]))
            return tuple.__new__(kind, each(node["values"]))
        case "object_array":
            return np.fromiter(each(node["values"]), object).reshape(node["shape"])
        case "array":
            return members.read_array(archive, node["file"])
        case "scalar":
            return members.read_array(archive, node["file"])[()]
        case "rows":
            return members.stream_array(archive, node["file"])
        case "texts":
            return members.stream_values(archive, node["file"], "text")
        case "pickles" | "pickle" as tag:
            require_pickle(allow_pickle, archive.filename)
            stream = members.stream_values(archive, node["file"], "object")
            return stream if tag == "pickles" else next(iter(stream.pieces))[0]
    raise ValueError(f"unknown entry {node['$']!r}")
