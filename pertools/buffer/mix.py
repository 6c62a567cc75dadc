"""One batch from several buffers, in set shares."""

import copy
import ctypes
import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import wraps
from itertools import compress, starmap
from types import MappingProxyType
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.batch import Batch
from pertools.buffer.buffer import ReplayBuffer, contents_of, new_values
from pertools.buffer.contents import change_all
from pertools.buffer.loading import loading
from pertools.buffer.mix_parts import Survey, check_parts, merged
from pertools.buffer.protocols import Reader, Source, View
from pertools.checkpoint import CheckpointError, archive
from pertools.kernels.mixing import PART_SHIFT, draw_parts, split_ids, update_parts
from pertools.native.memory import CHUNK
from pertools.sampling.arguments import (
    Ids,
    as_errors,
    as_ids,
    is_plain_vector,
    stream_position,
    unmasked_update,
)
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme
from pertools.schemes.base import Floats
from pertools.storage.structure import difference
from pertools.support.arrays import reals
from pertools.support.checks import fits_in_memory, one_of, real_number, whole_number
from pertools.support.files import file_path

VERSION = 2
_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, (np.int64, np.float32, np.float64))
_SMALL_BATCH = 4096  # A larger one is held against the memory limit.
Method = TypeVar("Method", bound=Callable[..., Any])
Group = tuple[int, Ids, Ids]  # a part, the indices of its rows, and its own ids for those


def _locked(method: Method) -> Method:
    """Call it under all parts' locks. An `ExitStack` would cost more than the draw."""

    @wraps(method)
    def locked(mix: "Mix", /, *arguments: Any, **keywords: Any) -> Any:
        held: list[bool] = []
        # Taking and releasing are one C call each, so an interrupt cannot leave a lock held.
        releases = map(operator.call, compress(mix._releases, held))
        try:
            held.extend(map(operator.call, mix._acquires))
            return method(mix, *arguments, **keywords)
        finally:
            any(releases)

    return cast(Method, locked)


class Mix(Source):
    """Draws each batch from several buffers, in set shares. Threads may share it.

    Add items to the parts themselves. Each keeps its own scheme, storage, writers and recorder. A
    call that is refused changes no part. `update`, `get` and `set` take the ids that the mix's own
    `sample` gave. `set` widens no field, since it would in one part only.

    >>> demos, online = ReplayBuffer(100), ReplayBuffer(100)
    >>> ids = demos.extend({"reward": [1.0, 1.0]}), online.extend({"reward": [0.0, 0.0]})
    >>> mix = Mix({"demos": demos, "online": online}, {"demos": 0.25, "online": 0.75})
    >>> batch = mix.sample(8)
    >>> int((mix.parts(batch.ids) == "demos").sum())
    2
    >>> mix.update(batch.ids, batch.data["reward"] - 0.5)

    Args:
        buffers: The parts by name, at most 255. Their items have the same fields, shapes and
            dtypes, and those that are not `Uniform` have the same `normalize`.
        shares: Each part's share of a batch, from 0 up. They are scaled to a sum of 1, and are
            equal by default.
        seed: Beside the parts' own seeds, it decides how shares are rounded and rows ordered.
    """

    _checks_schemes = True  # A stored mix must open, so its first `sample` does that.

    def __init__(
        self,
        buffers: Mapping[str, ReplayBuffer],
        shares: Mapping[str, float] | None = None,
        seed: Any = None,
    ) -> None:
        check_parts(buffers)
        self._names, self._parts = list(buffers), list(buffers.values())
        self._contents = [contents_of(part) for part in self._parts]
        self._cores = [contents.core for contents in self._contents]
        self._handles = np.array([ctypes.addressof(core.handle) for core in self._cores])
        # Every mix takes its parts' locks in one order, so that two cannot wait for each other.
        locks = sorted((part.lock for part in self._parts), key=id)
        self._acquires = [lock.acquire for lock in locks]
        self._releases = [lock.release for lock in locks]
        self._position = stream_position(seed)
        self._survey = Survey(self._names, self._contents, self._handles)
        self._counts = np.empty(len(self._parts), _INT64)
        self._own_betas = np.full(len(self._parts), math.nan)  # NaN is a scheme's own β.
        self.shares = dict.fromkeys(buffers, 1.0) if shares is None else shares
        _locked(lambda mix: mix._survey.check())(self)
        if self._checks_schemes:
            self._survey.normalize()

    @property
    def buffers(self) -> Mapping[str, ReplayBuffer]:
        """The parts, by name."""
        return MappingProxyType(dict(zip(self._names, self._parts, strict=True)))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each part's share of a batch, with a sum of 1. To change them, assign a whole dict."""
        return MappingProxyType(dict(zip(self._names, self._shares.tolist(), strict=True)))

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        if not isinstance(shares, Mapping):
            raise TypeError(f"shares must be a dict from a part's name to a number, not {shares!r}")
        if set(shares) != set(self._names):
            problem = difference(self._names, shares).replace("the field", "the part", 1)
            raise ValueError(f"shares {problem.replace('extra field', 'unknown part', 1)}")
        given = np.array([real_number(f"the share of {k!r}", shares[k]) for k in self._names])
        if not given.any():
            raise ValueError("at least one part needs a share above 0")
        given = np.ldexp(given, -np.frexp(given.max())[1])  # Exact, and the sum cannot overflow.
        self._shares = given / given.sum()

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """The parts' schemes."""
        return tuple(part.scheme for part in self._parts)

    @property
    def steps(self) -> int:
        """The sum of the parts' `steps`."""
        return sum(part.steps for part in self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __repr__(self) -> str:
        return f"Mix({dict(self.buffers)}, shares={dict(self.shares)})"

    # Drawing

    @_locked
    def sample(self, n: int, *, beta: float | None = None, view: View | None = None) -> Batch:
        """Draw n items: floor(n × share) from each part, and the rest from parts at random.

        The rows come in random order. A probability is the share times the part's own. A weight is
        (N·P)^-β within the row's part, so it undoes that part's priorities and not the shares, and
        `normalize` then applies once, over the batch or over all parts.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default each part's own.
            view: A view, which every part applies to its rows.
        """
        if type(n) is not int or not 0 < n <= _SMALL_BATCH:
            n = whole_number("the batch size", n, 1)
            size = max((part.layout.item_bytes for part in self._parts if part.layout), default=0)
            fits_in_memory(f"a batch of {n:,}", 2 * n * (size + 32), "draw a smaller one")
        survey = self._survey
        survey.check()
        normalize = survey.normalize()
        shares, counts = self._shares, self._counts
        is_at_once = survey.reads_at_once(view)
        readers = {}
        if view is not None:
            asked = [survey.first] if is_at_once else shares.nonzero()[0].tolist()
            readers = self._readers(view, asked)
        watched = survey.watched if beta is None else range(len(counts))
        betas = self._before_draw(watched, shares, beta) if watched else self._own_betas
        ids, scratch = np.empty(n, _INT64), np.empty(6 * n + 16 * len(counts), _INT64)
        weights, probabilities = np.empty(n, _FLOAT32), np.empty(n, _FLOAT64)
        if failure := draw_parts.run(
            self._handles, shares, betas, normalize, self._position,
            counts, scratch, ids, weights, probabilities,
        ):  # fmt: skip
            status, p = divmod(failure, CHUNK)
            try:
                self._cores[p].state.refuse_draw(status, int(counts[p]) or 1)
            except ValueError as error:
                raise self._naming(p, error) from None
        data = survey.read(ids, readers.get(survey.first)) if is_at_once else None
        if survey.watched or data is None:
            groups = _groups(counts, scratch[:n], scratch[n : 2 * n])
            for p, rows, own_ids in groups if survey.watched else ():
                self._cores[p].after_draw(own_ids, weights[rows])
            if data is None:
                data = self._read(groups, view, readers, are_drawn=True)
                weights = self._contents[groups[0][0]].store.like(weights)
        return tuple.__new__(Batch, (data, ids, weights, probabilities))

    def _readers(self, view: View, parts: Iterable[int]) -> dict[int, Reader | None]:
        """What reads the view from each of these parts."""
        readers = {}
        try:
            for p in parts:
                readers[p] = self._contents[p].reader(view, for_draws=True)
        except ValueError as error:
            raise self._naming(p, error) from None
        return readers

    def _before_draw(self, parts: Iterable[int], shares: Floats, beta: float | None) -> Floats:
        """Do the Python that these parts need before a draw. Returns each part's β."""
        betas = self._own_betas.copy()
        try:
            for p in parts:
                if shares[p]:
                    betas[p] = self._cores[p].before_draw(beta)
        except ValueError as error:
            raise self._naming(p, error) from None
        return betas

    def _read(
        self, groups: list[Group], view: View | None, readers: dict[int, Any], *, are_drawn: bool
    ) -> Any:
        data = []
        for p, _, ids in groups:
            slots = ids & self._cores[p].state.slot_mask
            data.append(self._contents[p].read(readers.get(p), slots, are_drawn=are_drawn))
            if getattr(view, "ids", False):  # A window's ids must name their part too.
                data[-1]["ids"] |= (p + 1) << PART_SHIFT
        return merged(data, [rows for _, rows, _ in groups])

    @_locked
    def reseed(self, seed: Any) -> None:
        """Start new random streams from `seed`, for the mix and for each of its parts."""
        self._survey.check()
        self._position = stream_position(seed)
        for p, part in enumerate(self._parts):
            part.reseed(None if seed is None else [self._position % 2**64, p])

    # Calls that take ids

    def parts(self, ids: ArrayLike) -> NDArray[np.str_]:
        """The name of the part of each of these `ids`, as this mix's `sample` gave them."""
        return np.array(self._names)[self._owners(as_ids(ids, 1 << PART_SHIFT))]

    @_locked
    def update(
        self,
        ids: Any,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
        mask: ArrayLike | None = None,
    ) -> None:
        if mask is not None:
            ids, errors, signals = unmasked_update(ids, errors, signals, mask)
        cores = self._cores
        is_plain = reduce is None and signals is None and is_plain_vector(ids, _INT64)
        if is_plain and all([core.updates_plainly for core in cores]):  # noqa: C419
            errors, scratch = as_errors(errors, len(ids), "id"), np.empty(3 * len(ids), _INT64)
            if update_parts.run(self._handles, ids, errors, scratch) == 0:
                return
        n, groups = self._split(ids)
        if errors is not None or signals is None:
            errors = as_errors(errors, n, "id", reduce)
        if not isinstance(signals, Mapping | None):
            raise TypeError(f"signals must be a dict from name to numbers, not {signals!r:.60}")
        declared = {
            name for core in cores for name in core.state.signals if name in (signals or ())
        }
        columns = {name: reals(signals[name], f"the signal {name!r}", n, "id") for name in declared}  # type: ignore[index]
        calls = []
        try:
            for p, rows, own_ids in groups:
                own = signals and {**signals, **{name: v[rows] for name, v in columns.items()}}
                own_errors = None if errors is None else errors[rows]
                update = cores[p].prepare_update(own_ids, own_errors, None, own)
                cores[p].evaluator.check_update(update)
                calls.append(cores[p].update_call(update))
        except ValueError as error:
            raise self._naming(p, error) from None
        list(starmap(operator.call, calls))  # No Python runs between them, so no interrupt does.
        for p, _, _ in groups:
            cores[p].after_update(signals)

    @_locked
    def get(self, ids: ArrayLike, *, view: View | None = None) -> Any:
        _, groups = self._split(ids)
        self._survey.check()
        if not groups:
            return self._parts[self._survey.first].get([], view=view)
        readers = {}
        try:
            for p, _, own_ids in groups:
                readers[p] = self._contents[p].reader(view, for_draws=False)
                self._cores[p].state.slots_of(own_ids)
        except ValueError as error:
            raise self._naming(p, error) from None
        return self._read(groups, view, readers, are_drawn=False)

    @_locked
    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        self._survey.check()
        ids, leaves = new_values(
            self._contents[self._survey.first].store.known_layout(), ids, fields, mask
        )
        n, groups = self._split(ids)
        columns, changes = self._survey.fitted(leaves, n), []
        try:
            for p, rows, own_ids in groups:
                contents = self._contents[p]
                own_ids, layout = contents.core.state.issued_ids(own_ids), contents.store.layout
                own = {layout.index(name): values[rows] for name, values in columns.items()}
                changes.append((contents, contents.prepare_set(own_ids, own)))
        except ValueError as error:
            raise self._naming(p, error) from None
        change_all(changes)

    def _split(self, ids: ArrayLike) -> tuple[int, list[Group]]:
        """How many ids there are, and those of each part that has any."""
        checked = as_ids(ids, 1 << PART_SHIFT)
        counts = np.empty(len(self._parts), _INT64)
        order, own_ids = np.empty(len(checked), _INT64), np.empty(len(checked), _INT64)
        if split_ids.run(checked, counts, order, own_ids):
            self._owners(checked)
            raise ValueError("the ids changed while they were being read")
        return len(checked), _groups(counts, order, own_ids)

    def _owners(self, ids: Ids) -> Ids:
        owners = (ids >> PART_SHIFT) - 1
        unknown = (owners < 0) | (owners >= len(self._parts))
        if unknown.any():
            position = int(unknown.argmax())
            raise ValueError(
                f"id {ids[position]} (position {position}) was never issued by this mix; pass ids "
                "as its sample returned them, not cut to 32 bits, and a part's own ids to that part"
            )
        return owners

    def _naming(self, p: int, error: ValueError) -> ValueError:
        """A plain refusal, with its part. Other kinds keep their class, for callers to catch."""
        if type(error) is not ValueError:
            error.add_note(f"This came from the part {self._names[p]!r}.")
            return error
        named = ValueError(f"the part {self._names[p]!r}: {error}")
        return named.with_traceback(error.__traceback__)

    # Checkpoints and copies

    @_locked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parts, the shares and the random streams to the file `path`, atomically."""
        parts = [contents.checkpoint() for contents in self._contents]
        archive.write(path, {"mix": self._state(), "parts": parts})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        storage: Mapping[str, Any] | None = None,
        scheme: Mapping[str, Scheme] | None = None,
    ) -> Self:
        """The mix that `save` wrote, which goes on bit for bit. Its parts are in `buffers`.

        Args:
            path: The file.
            allow_pickle: As in `ReplayBuffer.load`.
            storage: By a part's name, the `storage` of `ReplayBuffer.load`. Others go to memory.
            scheme: By a part's name, the `scheme` of `ReplayBuffer.load`.

        Raises:
            CheckpointError: The file is damaged, newer, or no checkpoint of a mix.
        """
        source = file_path(path)
        with archive.read(source, allow_pickle=allow_pickle) as tree, ExitStack() as stack:
            with archive.reading(source):
                if "mix" not in tree:
                    raise CheckpointError(f"{source} holds one buffer: use ReplayBuffer.load")
                if (version := tree["mix"]["version"]) > VERSION:
                    raise CheckpointError(
                        f"{source} is a mix of format {version}: upgrade pertools"
                    )
                saved = dict(zip(tree["mix"]["names"], tree["parts"], strict=True))
            storage, scheme = _by_part("storage", storage, saved), _by_part("scheme", scheme, saved)
            parts = []
            for name, state in saved.items():
                choices = allow_pickle, storage.get(name), scheme.get(name)
                parts.append(stack.enter_context(loading(ReplayBuffer, state, source, *choices)))
            with archive.reading(source):
                return cls._restored(tree["mix"], parts)

    def _state(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "names": self._names,
            "shares": self._shares.tolist(),
            "random": self._position,
        }

    @classmethod
    def _restored(cls, state: dict[str, Any], parts: list[ReplayBuffer]) -> Self:
        mix, names = cls.__new__(cls), state["names"]
        buffers, shares = (dict(zip(names, v, strict=True)) for v in (parts, state["shares"]))
        mix._checks_schemes = False
        Mix.__init__(mix, buffers, shares, 0)
        mix._shares = np.array(state["shares"], np.float64)  # Scaling again could round them.
        mix._position = whole_number("the position", state["random"], -(2**63), 2**63 - 1)
        return mix

    def __reduce__(self) -> tuple[Any, ...]:
        return self._restored, (self._state(), self._parts)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


def _groups(counts: Ids, order: Ids, own_ids: Ids) -> list[Group]:
    """From the rows' indices and ids, which stand part by part."""
    groups, first = [], 0
    for p, count in enumerate(counts.tolist()):
        if count:
            groups.append((p, order[first : first + count], own_ids[first : first + count]))
            first += count
    return groups


def _by_part(what: str, given: Any, names: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"a mix's {what} must be a dict by the parts' names, not {given!r:.60}")
    for name in given or ():
        one_of(f"a key of {what}", name, names)
    return given or {}
