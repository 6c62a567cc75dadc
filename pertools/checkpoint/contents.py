"""Everything that a buffer is, as a tree of plain values, arrays and streams, and back.

These functions are the private half of `ReplayBuffer.save`, `load` and pickling.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from pertools.checkpoint import archive
from pertools.checkpoint.members import CheckpointError, reading
from pertools.episode_ends import EndFlags
from pertools.sampling import Sampler
from pertools.schemes import Scheme
from pertools.schemes.spec import from_spec, to_spec
from pertools.storage.folder import INDEX, Folder
from pertools.storage.parts import Disk, part_from_data, part_to_data
from pertools.storage.saving import store_from_data, store_to_data

_RECORDER, _WRITER = "pertools.record.recorder:Recorder", "pertools.writers.base:Writer"


def capture(buffer: Any, *, in_place: bool = False) -> dict[str, Any]:
    """All but the scheme and the recorder. Hold the lock until the streams are used up."""
    store, slots = buffer._store, buffer._stored_slots()
    return {
        "sampler": buffer.sampler.state(),
        "storage": [part_to_data(part) for part in buffer._parts],
        "end_flags": buffer.end_flags.named,
        "folder": {"flush_every": buffer._folder.flush_every} if in_place else None,
        "items": None if store is None else store_to_data(store, slots, in_place=in_place),
        "writers": [_with_class(writer, writer.state()) for writer in buffer.writers.values()],
    }


def restore(
    cls: Any, state: dict[str, Any], scheme: Scheme, recorder: Any, folder: Folder | None = None
) -> Any:
    """Pickles name this function, so it keeps its name and its arguments."""
    buffer, sampler = cls.__new__(cls), Sampler.from_state(state["sampler"], scheme)
    buffer._start(sampler, tuple(map(part_from_data, state["storage"])), folder)
    buffer.end_flags = EndFlags(state.get("end_flags"))
    if state["items"] is not None:
        place = sampler.capacity, buffer._stored_slots(), folder
        buffer._use(store_from_data(state["items"], *place, in_place=state["folder"] is not None))
    sampler.attach(recorder, buffer.get)
    for saved in state["writers"]:
        _find_class(saved["class"], _WRITER).from_state(buffer, saved["state"])
    return buffer


def save(buffer: Any, path: Any, *, in_place: bool = False) -> None:
    recorder = buffer.recorder
    if recorder is not None and not hasattr(recorder, "state"):
        raise TypeError(f"the recorder {recorder!r:.60} cannot be saved: it has no state()")
    tree = {
        "scheme": to_spec(buffer.scheme),
        "recorder": None if recorder is None else _with_class(recorder, recorder.state()),
        **capture(buffer, in_place=in_place),
    }
    archive.write(path, tree)


def load(cls: Any, path: Path, disk: Disk | None, scheme: Scheme | None, allow_pickle: bool) -> Any:
    folder = _existing_folder(path, disk) if path.is_dir() else None
    created = False
    try:
        with archive.read(folder.index if folder else path, allow_pickle=allow_pickle) as state:
            with reading(path):
                in_place, spec, saved = state["folder"], state["scheme"], state["recorder"]
                kinds = [field["kind"] for field in (state["items"] or {"fields": []})["fields"]]
            if bool(in_place) != bool(folder):
                raise CheckpointError(
                    f"{path} is the index of a buffer on disk: load its folder instead"
                    if in_place
                    else f"{path / INDEX} is a whole checkpoint: load it as a file"
                )
            if "object" in kinds:
                archive.require_pickle(allow_pickle, path)
            scheme = _scheme(spec, scheme)
            recorder = saved and _find_class(saved["class"], _RECORDER).from_state(saved["state"])
            if folder is not None:
                folder.flush_every = in_place["flush_every"]
            elif disk is not None:
                folder, created = Folder.create(disk), True
            try:
                buffer = restore(cls, state, scheme, recorder, folder)
            except (LookupError, AttributeError):
                with reading(path):
                    raise
        if folder is not None:
            buffer._settle_in(folder, flush=created)
        return buffer
    except BaseException:
        if folder is not None:
            if created:
                folder.erase()
            folder.close()
        raise


def _existing_folder(path: Path, disk: Disk | None) -> Folder:
    if not (path / INDEX).is_file():
        raise CheckpointError(f"the folder {path} holds no buffer: it has no {INDEX}")
    if disk is not None:
        raise ValueError("a folder is opened where it lies; to move its buffer, save and load it")
    return Folder(path, 0.0)


def _scheme(spec: dict[str, Any], given: Scheme | None) -> Scheme:
    if given is None:
        try:
            return from_spec(spec)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"cannot build the saved scheme: {error}, or pass it as load(path, scheme=...)"
            ) from error
    if _without_modules(to_spec(given)) != _without_modules(spec):
        raise ValueError(
            f"the buffer was saved under {spec}, not {given!r}; load it with that, and then call "
            "set_scheme"
        )
    return given


def _without_modules(spec: Any) -> Any:
    if not isinstance(spec, dict):
        return spec
    name = spec["type"].replace(":", ".").rpartition(".")[2]
    return {key: _without_modules(value) for key, value in spec.items()} | {"type": name}


def _with_class(value: Any, state: Any) -> dict[str, Any]:
    return {"class": f"{type(value).__module__}:{type(value).__qualname__}", "state": state}


def _find_class(name: str, base: str | None = None) -> Any:
    """Importing runs code, so only this package's own modules are imported."""
    module, _, path = name.partition(":")
    ours = module.startswith(("pertools.record.", "pertools.writers.", "pertools.integrations."))
    found: Any = import_module(module) if ours else sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or (base and not issubclass(found, _find_class(base))):
        raise CheckpointError(
            f"the checkpoint needs the class {name}: define it at the top level of its module, "
            "and import that first"
        )
    return found
