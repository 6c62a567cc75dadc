"""What `ReplayBuffer(storage=...)` takes: one of these parts, or a list of them."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from pertools.support.checks import real_number, true_or_false, whole_number
from pertools.support.files import file_path


def _names(part: str, fields: tuple[Any, ...]) -> tuple[str, ...]:
    for name in fields:
        if not isinstance(name, str | int):
            raise TypeError(f'{part} takes names of fields, as in {part}("obs"), not {name!r}')
    return tuple(map(str, fields))


@dataclass(frozen=True, init=False)
class Frames:
    """Stores each frame of these fields once, however many stacks hold it.

    Add the stacks as the environment gave them; batches give the same stacks back. Equal frames
    are found by their content, so padding, episode ends and the order of steps need no care.
    A frame is looked for among about the last 250,000 new ones. The buffer sets aside one frame an
    item, and grows if stacks share less. Frames that no item needs are freed in an O(N) sweep, once
    in about N/128 adds.

    Args:
        fields: By default `obs` and `next_obs`. A nested field is named as `obs.image`.
        axis: The axis or axes of a field along which frames are stacked. By default a frame is
            the largest two neighbouring axes, so (4, 84, 84) and (84, 84, 4) both work. With `()`
            the whole field is one frame.
    """

    fields: tuple[str, ...]
    axis: tuple[int, ...] | None

    def __init__(self, *fields: str | int, axis: int | tuple[int, ...] | None = None) -> None:
        axes = axis if isinstance(axis, tuple | list) else (axis,)
        checked = None if axis is None else tuple(whole_number("axis", a, -64, 64) for a in axes)
        vars(self).update(fields=_names("Frames", fields), axis=checked)


@dataclass(frozen=True, init=False)
class Objects:
    """Stores these fields, or with none named the whole item, as arbitrary Python objects.

    Only what could pass for numbers or fields needs this: lists, arrays of changing shape, dicts.

    >>> from pertools import ReplayBuffer
    >>> buffer = ReplayBuffer(10, storage=Objects("moves"))
    >>> ids = buffer.extend([{"moves": [4]}, {"moves": [2, 1]}])
    >>> buffer.at(-1)["moves"]
    [2, 1]

    Args:
        fields: Their names. A nested field is named as `info.moves`.
        copy: By default objects are deep-copied in and out. With `False` a buffer in memory keeps
            and returns the very objects that it was given.
    """

    fields: tuple[str, ...]
    copy: bool

    def __init__(self, *fields: str | int, copy: bool = True) -> None:
        vars(self).update(fields=_names("Objects", fields), copy=true_or_false("copy", copy))


@dataclass(frozen=True, init=False)
class Finite:
    """Refuses an item with NaN or an infinity in these fields, or with none named in any.

    Args:
        fields: Their names. A nested field is named as `obs.image`.
    """

    fields: tuple[str, ...]

    def __init__(self, *fields: str | int) -> None:
        vars(self).update(fields=_names("Finite", fields))


@dataclass(frozen=True)
class Disk:
    """Keeps the items in files, for a buffer larger than memory.

    `ReplayBuffer.load(folder)` opens it again, as it was when it last flushed. It also flushes
    when it is dropped, and before it reuses the space of evicted items. If a timed flush fails, the
    next `add` tries again and raises. A forked child can neither use nor harm its parent's folder.

    Args:
        folder: A new or empty folder, which belongs to this buffer alone.
        overwrite: Replace the buffer that the folder holds, if it is not in use. By default such a
            folder is refused. The old buffer waits in the subfolder `pertools-backup`, and comes
            back if the new one or its first item is refused, or the process is killed first. On a
            disk with no room for both, it is deleted once the new one is known to fit.
        flush_every: The most seconds between a change and its flush, 300 by default. Less than
            half a second counts as that.
    """

    folder: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    overwrite: bool = False
    flush_every: float = 300.0

    def __post_init__(self) -> None:
        true_or_false("overwrite", self.overwrite)
        vars(self).update(
            folder=file_path(self.folder, "the files of a Disk are memory-mapped"),
            flush_every=real_number("flush_every", self.flush_every),
        )


@dataclass(frozen=True)
class Device:
    """Keeps the items' numbers in torch tensors on a device, such as a GPU.

    `add`, `extend` and `set` take tensors there without a trip through the host. `sample` returns
    its data and weights there, while ids and probabilities stay NumPy arrays. Text and objects stay
    on the host. It does not combine with `Frames` or `Disk`.

    Slots, weights and errors cross the bus, and so do end flags where steps are linked. A tensor
    that is narrowed to its field's dtype sends its extremes, or all of it if floats become
    integers. Copies run on the calling thread's CUDA stream, after those of other streams.

    Args:
        device: A torch device or its name, "cuda" by default. "cpu" runs the same code.
    """

    device: Any = "cuda"

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) and type(self.device).__module__ != "torch":
            raise TypeError(f'Device takes a name such as "cuda:0", not {self.device!r:.60}')
        vars(self).update(device=str(self.device))


Part = Frames | Objects | Finite | Disk | Device
Storage = Part | list[Any] | tuple[Any, ...] | None
_SAVED = {kind.__name__: kind for kind in (Frames, Objects, Finite, Device)}


def split(storage: Storage) -> tuple[tuple[Any, ...], Disk | None]:
    """The parts that a checkpoint keeps, and the `Disk`."""
    parts = [] if storage is None else storage if isinstance(storage, list | tuple) else [storage]
    for part in parts:
        if not isinstance(part, Part):
            raise TypeError(
                "storage must be Frames(), Objects(), Finite(), Disk(folder), Device(name) or a "
                f"list of those, not {part!r}"
            )
    disks = [part for part in parts if isinstance(part, Disk)]
    if len(disks) > 1:
        raise ValueError("a buffer lives in one folder: give it one Disk")
    for device in (part for part in parts if isinstance(part, Device)):
        for other in parts:
            if isinstance(other, Frames | Disk | Device) and other != device:
                raise ValueError(
                    f"{device!r} keeps whole arrays in that device's memory, so it does not "
                    f"combine with {other!r}: choose one of the two"
                )
    return tuple(p for p in parts if not isinstance(p, Disk)), disks[0] if disks else None


def object_fields(parts: tuple[Any, ...]) -> frozenset[str]:
    """The fields that `Objects` names. The whole item is ""."""
    named = [part.fields or ("",) for part in parts if isinstance(part, Objects)]
    return frozenset(name for names in named for name in names)


def check_eviction(parts: tuple[Any, ...], evict: str) -> None:
    if evict != "oldest" and any(isinstance(part, Frames) for part in parts):
        raise ValueError(
            f'shared frames need evict="oldest", not evict="{evict}": an item that outlives its '
            "neighbours shares no frames, and the memory needed grows up to eightfold"
        )


def moved(saved: list[dict[str, Any]], place: Disk | Device) -> list[dict[str, Any]]:
    """A checkpoint's parts, for items that are to lie in `place` wherever they lay before."""
    kept = [part for part in map(from_data, saved) if not isinstance(part, Device)]
    return [to_data(part) for part in split([*kept, place])[0]]


def to_data(part: Any) -> dict[str, Any]:
    return {"type": type(part).__name__, **vars(part)}


def from_data(data: dict[str, Any]) -> Any:
    options = {name: value for name, value in data.items() if name not in ("type", "fields")}
    return _SAVED[data["type"]](*data.get("fields", ()), **options)
