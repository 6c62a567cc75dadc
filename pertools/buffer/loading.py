"""Reads a buffer's contents from a checkpoint, a folder on disk or a pickle."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pertools.buffer.contents import Contents
from pertools.checkpoint import CheckpointError, archive
from pertools.episodes import EndFlags
from pertools.kernels.state import STORED
from pertools.sampling import Sampler
from pertools.sampling.arguments import checked_scheme
from pertools.sampling.sampler import core_of
from pertools.schemes import Scheme
from pertools.schemes.base import migrate_settings
from pertools.schemes.spec import from_spec, to_spec
from pertools.storage import Device, Disk, Store, parts
from pertools.storage.device import torch_device, usable_here
from pertools.storage.folder import INDEX, Folder

_RECORDER = "pertools.record.recorder:Recorder"
_WRITER = "pertools.writers.base:Writer"


def restore(
    cls: Any, state: dict[str, Any], scheme: Scheme, recorder: Any, folder: Folder | None = None
) -> Any:
    """The buffer that had this state."""
    sampler = Sampler.from_state(state["sampler"], scheme)
    store = Store(
        sampler.capacity, usable_here(tuple(map(parts.from_data, state["storage"]))), folder
    )
    if state["items"] is not None:
        slots = core_of(sampler).state.slots_with(STORED)
        store.restore(state["items"], slots, in_place=bool(state["folder"]))
    contents = Contents(sampler, store, _end_flags(state), state.get("key"))
    contents.view_streams = state.get("view_streams", 0)
    buffer = cls.__new__(cls)
    buffer._hold(contents)
    buffer.recorder = recorder
    for saved in state["writers"]:
        archive.saved_class(saved, _WRITER).from_state(buffer, saved["state"])
    return buffer


def _end_flags(state: dict[str, Any]) -> EndFlags:
    if "markers" in state:
        return EndFlags(**state["markers"])
    # Versions 0.1 and 0.2 stored at most the named flags.
    settings = [saved["state"]["settings"] for saved in state["writers"]]
    is_shaped = any(own.get("n_step") or own.get("sequences") for own in settings)
    return EndFlags(state.get("end_flags") or {}, is_trusted=True, is_shaped=is_shaped)


def open_folder(cls: Any, source: Path, allow_pickle: bool, storage: Any, scheme: Any) -> Any:
    if not (source / INDEX).is_file():
        raise CheckpointError(f"the folder {source} holds no buffer: it has no {INDEX}")
    if storage is not None:
        raise ValueError("a folder is opened where it lies; to move its buffer, save and load it")
    with (
        Folder.opening(source) as folder,
        archive.read(folder.index, allow_pickle=allow_pickle) as state,
    ):
        scheme, recorder = _scheme_and_recorder(state, source, scheme, allow_pickle)
        if not state["folder"]:
            raise CheckpointError(f"{folder.index} is a whole checkpoint: load it as a file")
        folder.flush_every = state["folder"]["flush_every"]
        with _blaming(source):
            return restore(cls, state, scheme, recorder, folder)


@contextmanager
def loading(
    cls: Any, state: Any, source: Path, allow_pickle: bool, storage: Any, scheme: Scheme | None
) -> Iterator[Any]:
    """The buffer of a whole checkpoint. If the block fails, a folder is left as it was."""
    if not isinstance(storage, Disk | Device | None):
        raise TypeError(
            f"a checkpoint knows its storage; only a Disk or Device is added, not {storage!r}"
        )
    scheme, recorder = _scheme_and_recorder(state, source, scheme, allow_pickle)
    if state["folder"]:
        raise CheckpointError(f"{source} is the index of a buffer on disk: load its folder instead")
    if isinstance(storage, Device):
        torch_device(storage)  # One that was asked for gets no stand-in.
    if storage is not None:
        state["storage"] = parts.moved(state["storage"], storage)
    with Folder.creating(storage if isinstance(storage, Disk) else None) as folder:
        with _blaming(source):
            buffer = restore(cls, state, scheme, recorder, folder)
        if folder is not None:
            buffer.flush()
        yield buffer


@contextmanager
def _blaming(source: Path) -> Iterator[None]:
    """A key or an attribute that is missing from a state means a damaged file."""
    try:
        yield
    except (LookupError, AttributeError):
        with archive.reading(source):
            raise


def _scheme_and_recorder(
    state: Any, source: Path, scheme: Scheme | None, allow_pickle: bool
) -> tuple[Scheme, Any]:
    """What a pickle holds as objects, and a checkpoint as plain data."""
    with archive.reading(source):
        if "mix" in state:
            raise CheckpointError(f"{source} holds a Mix: use Mix.load")
        spec, saved, _ = state["scheme"], state["recorder"], state["folder"]
        fields = state["items"]["fields"] if state["items"] else []
        if any(field["kind"] == "object" for field in fields):
            archive.require_pickle(allow_pickle, source)
    if scheme is None:
        try:
            scheme = from_spec(spec)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"cannot build the saved scheme: {error}, or pass it as load(path, scheme=...)"
            ) from error
    elif not _is_saved_as(checked_scheme(scheme), spec):
        raise ValueError(
            f"the buffer was saved under {spec}, not {scheme!r}; load it with that, and then call "
            "set_scheme"
        )
    return scheme, saved and archive.saved_class(saved, _RECORDER).from_state(saved["state"])


def _is_saved_as(scheme: Scheme, spec: dict[str, Any]) -> bool:
    """A keyword that is newer than the file must have its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(Scheme)}
    saved = _without_modules(migrate_settings(type(scheme), spec))
    return defaults | saved == defaults | _without_modules(to_spec(scheme))


def _without_modules(spec: Any) -> Any:
    if not isinstance(spec, dict):
        return spec
    name = spec["type"].replace(":", ".").rpartition(".")[2]
    return {key: _without_modules(value) for key, value in spec.items()} | {"type": name}
