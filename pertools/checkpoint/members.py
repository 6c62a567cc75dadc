"""The two kinds of file inside a checkpoint: an array, and a run of texts or pickles."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pertools.storage.heaps import from_bytes, to_bytes
from pertools.storage.streams import ArrayStream, ValueStream

_CHUNK_BYTES = 2**22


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


def _created(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)


def write_array(archive: zipfile.ZipFile, name: str, array: ArrayStream) -> None:
    with _created(archive, name) as file:
        descr = npy.dtype_to_descr(array.dtype)
        npy.write_array_header_1_0(
            file, {"descr": descr, "fortran_order": False, "shape": array.shape}
        )
        for piece in array.pieces:
            if piece.nbytes:
                file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


def write_values(archive: zipfile.ZipFile, name: str, values: ValueStream) -> None:
    with _created(archive, name) as file:
        for piece in values.pieces:
            encoded = (to_bytes(value, values.kind) for value in piece)
            file.write(b"".join(len(data).to_bytes(8, "little") + data for data in encoded))


def read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with reading(archive.filename), archive.open(name) as file:
        dtype, shape = _header(archive, name, file)
        return _next_array(file, dtype, shape).copy()


def stream_array(archive: zipfile.ZipFile, name: str) -> ArrayStream:
    with reading(archive.filename), archive.open(name) as file:
        dtype, shape = _header(archive, name, file)

    def pieces() -> Iterator[NDArray[Any]]:
        step = max(1, _CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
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


def stream_values(archive: zipfile.ZipFile, name: str, kind: str) -> ValueStream:
    def pieces() -> Iterator[list[Any]]:
        with reading(archive.filename), archive.open(name) as file:
            while file.read(_CHUNK_BYTES):  # Damaged bytes must not reach pickle.
                pass
        with archive.open(name) as file:
            piece, size = [], 0
            while length := file.read(8):
                data = file.read(int.from_bytes(length, "little"))
                piece.append(_decoded(data, kind))
                if (size := size + len(data) + 256) > _CHUNK_BYTES:
                    yield piece
                    piece, size = [], 0
            if piece:
                yield piece

    return ValueStream(kind, pieces())


def _decoded(data: bytes, kind: str) -> Any:
    try:
        return from_bytes(data, kind)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"an object in the checkpoint cannot be unpickled ({error}); define or install its "
            "class first"
        ) from error
