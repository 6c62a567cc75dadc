"""A tree of plain values, arrays and streams as one zip file."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pertools import __version__
from pertools.storage.streams import CHUNK_BYTES, ArrayStream, ValueStream, from_bytes, to_bytes
from pertools.storage.structure import tuple_class, tuple_name
from pertools.support.checks import true_or_false
from pertools.support.files import atomic_write
from pertools.support.imports import find_imported, import_path

FORMAT, VERSION, MANIFEST = "pertools checkpoint", 2, "checkpoint.json"


class CheckpointError(ValueError):
    """A file that is no checkpoint, or a damaged one, or one that cannot be loaded as asked."""


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Damaged bytes make zipfile, json and NumPy raise errors of a dozen kinds."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"the checkpoint {path} is truncated or damaged ({type(error).__name__}: {error}); "
            "load an earlier one"
        ) from error


class _Draft(zipfile.ZipFile):
    def __del__(self) -> None:
        """After a failure the file is thrown away, and closing could only add a second error."""


def write(path: str | os.PathLike[str], tree: Any) -> None:
    with atomic_write(path) as file:
        archive = _Draft(file, "w")
        manifest = {"format": FORMAT, "version": VERSION, "written_by": __version__}
        manifest["buffer"] = _encoded(tree, archive)
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest, indent=1))
        archive.close()


@contextmanager
def read(path: Path, *, allow_pickle: bool) -> Iterator[Any]:
    """The tree, whose streams can be read until the block ends."""
    true_or_false("allow_pickle", allow_pickle)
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


def with_class(value: Any) -> dict[str, Any]:
    """An object that has a `state()`, as that state and the name of its class."""
    return {"class": import_path(type(value)), "state": value.state()}


def saved_class(saved: dict[str, Any], base: str) -> Any:
    """The subclass of `base` that `with_class` named. Importing runs code, so only ours is."""
    name = saved["class"]
    ours = name.startswith(("pertools.record.", "pertools.writers.", "pertools.integrations."))
    try:
        found = resolve_name(name) if ours else find_imported(name)
    except AttributeError:
        found = None
    if not isinstance(found, type) or not issubclass(found, resolve_name(base)):
        raise CheckpointError(
            f"the checkpoint needs the class {name}: define it at the top level of its module, "
            "and import that first"
        )
    return found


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
        _write_array(archive, f"{name}.npy", ArrayStream(array.dtype, array.shape, [array]))
        return {"$": "array" if kind is np.ndarray else "scalar", "file": f"{name}.npy"}
    if kind is ArrayStream:
        _write_array(archive, f"{name}.npy", value)
        return {"$": "rows", "file": f"{name}.npy"}
    stream = value if kind is ValueStream else ValueStream("object", [[value]])
    _write_values(archive, f"{name}.bin", stream)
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
        case "array" | "scalar" as form:
            with archive.open(node["file"]) as file:
                array = _next_array(file, *_header(archive, node["file"], file)).copy()
            return array if form == "array" else array[()]
        case "rows":
            return _stream_array(archive, node["file"])
        case "texts":
            return _stream_values(archive, node["file"], "text")
        case "pickles" | "pickle" as tag:
            require_pickle(allow_pickle, archive.filename)
            stream = _stream_values(archive, node["file"], "object")
            return stream if tag == "pickles" else next(iter(stream.pieces))[0]
    raise ValueError(f"unknown entry {node['$']!r}")


def _created(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)


def _write_array(archive: zipfile.ZipFile, name: str, array: ArrayStream) -> None:
    with _created(archive, name) as file:
        descr = npy.dtype_to_descr(array.dtype)
        npy.write_array_header_1_0(
            file, {"descr": descr, "fortran_order": False, "shape": array.shape}
        )
        for piece in array.pieces:
            if piece.nbytes:
                file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


def _write_values(archive: zipfile.ZipFile, name: str, values: ValueStream) -> None:
    with _created(archive, name) as file:
        for piece in values.pieces:
            encoded = (to_bytes(value, values.kind) for value in piece)
            file.write(b"".join(len(data).to_bytes(8, "little") + data for data in encoded))


def _stream_array(archive: zipfile.ZipFile, name: str) -> ArrayStream:
    with archive.open(name) as file:
        dtype, shape = _header(archive, name, file)

    def pieces() -> Iterator[NDArray[Any]]:
        step = max(1, CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
        with reading(archive.filename), archive.open(name) as file:
            _header(archive, name, file)
            for start in range(0, shape[0], step):
                yield _next_array(file, dtype, (min(step, shape[0] - start), *shape[1:]))

    return ArrayStream(dtype.newbyteorder("="), shape, pieces())


def _header(archive: zipfile.ZipFile, name: str, file: IO[bytes]) -> tuple[np.dtype[Any], Any]:
    npy.read_magic(file)
    shape, _, dtype = npy.read_array_header_1_0(file)
    size = archive.getinfo(name).file_size - file.tell()
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"{name} is not the array that it claims to be")
    return dtype, shape


def _next_array(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """zipfile holds a member against its checksum when the last byte is read."""
    array = np.ndarray(shape, dtype, file.read(math.prod(shape) * dtype.itemsize))
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _stream_values(archive: zipfile.ZipFile, name: str, kind: str) -> ValueStream:
    def pieces() -> Iterator[list[Any]]:
        with reading(archive.filename), archive.open(name) as file:
            while file.read(CHUNK_BYTES):  # Damaged bytes must not reach pickle.
                pass
        with archive.open(name) as file:
            lengths = (int.from_bytes(head, "little") for head in iter(lambda: file.read(8), b""))
            while piece := [_value(file.read(size), kind) for size in islice(lengths, 256)]:
                yield piece

    return ValueStream(kind, pieces())


def _value(data: bytes, kind: str) -> Any:
    try:
        return from_bytes(data, kind)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"an object in the checkpoint cannot be unpickled ({error}); define or install its "
            "class first"
        ) from error
