"""Which items are replayed: exact counts of the draws by a label, such as the task."""

import enum
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.labels import count_labels
from pertools.record import tables
from pertools.record.tables import Columns, Floats, Rows
from pertools.storage import Store
from pertools.support.arrays import to_numpy

By = str | Iterable[str] | Mapping[str, str | Callable[[Any], Any]]
Ints = NDArray[np.int64]

MAX_GROUPS = 256
NO_FIELDS = "a bare Sampler has no fields: give `by` a dict of functions, which get the ids"
_CHUNK = 1024  # items given to a function at once
_ALL_CODES = np.arange(MAX_GROUPS)
_NO_WEIGHTS = np.empty(0, np.float32)
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


class UncountedError(ValueError):
    """A batch cannot be counted: a `by` has too many labels, or its function is missing."""


def checked_by(by: By) -> dict[str, Any]:
    """Each name's source of labels: a field's name or a function."""
    if isinstance(by, Mapping):
        pairs = list(by.items())
    else:
        several = isinstance(by, Iterable) and not isinstance(by, str)
        pairs = [(name, name) for name in (by if several else [by])]
    if not all(isinstance(n, str) and (isinstance(s, str) or callable(s)) for n, s in pairs):
        raise TypeError(
            "by must be field names, as in ['task'], or a dict that names functions, as in "
            f"{{'won': lambda data: data['reward'] > 0}}, not {by!r:.80}"
        )
    return {str(name): str(s) if isinstance(s, str) else s for name, s in pairs}


class ItemReader:
    """Reads stored items by id, through the `fetch` that the recorder was attached with.

    A buffer lends its store, which goes by slots and so does not keep the sampler alive.
    """

    def __init__(self, fetch: Any, slot_mask: int) -> None:
        self._fetch = fetch
        self._slot_mask = slot_mask
        self._is_store = isinstance(getattr(fetch, "__self__", None), Store)

    def data(self, ids: Ints) -> Any:
        """Shaped like a batch's data. A bare sampler has only ids."""
        if self._fetch is None:
            return ids.copy()
        return self._fetch(ids & self._slot_mask if self._is_store else ids)

    def field(self, ids: Ints, name: str) -> Any:
        if self._fetch is None:
            raise ValueError(NO_FIELDS)
        return self._fetch(ids & self._slot_mask, name) if self._is_store else self.data(ids)[name]


class Grouping:
    """One `by`: running totals of each label's draws and weights, so that thinning loses none."""

    def __init__(self, name: str, source: Any) -> None:
        self.name = name
        self.source = source  # None for a function that a checkpoint could not hold
        self.codes: dict[Any, int] = {}
        self.draws = np.zeros(MAX_GROUPS, np.int64)
        self.weights = np.zeros(MAX_GROUPS, np.float64)
        self.refusal = ""  # why it has stopped counting
        self._known: dict[np.dtype[Any], tuple[Ints, Ints]] = {}  # for `count_labels`

    def add(self, reader: ItemReader, ids: Ints, weights: NDArray[np.float32]) -> None:
        """Count a batch now, since its items may be gone by the next snapshot."""
        if self.refusal:
            return
        if self.source is None:
            raise UncountedError(
                f"draws cannot be counted by {self.name!r}, whose function a copy or checkpoint "
                "does not hold: call recorder.connect(by=...) before sampling"
            )
        self._count(self._labels(reader, ids), weights, self.draws)

    def totals(self, index: int, step: int, reader: ItemReader, ids: Ints) -> Rows:
        """A snapshot's rows, from the stored items' `ids`, with running totals for `columns_of`."""
        counts = np.zeros_like(self.draws)
        known = not self.refusal and self.source is not None
        stride = _CHUNK if callable(self.source) else 2**16
        for start in range(0, len(ids), stride) if known else ():
            self._count(self._labels(reader, ids[start : start + stride]), _NO_WEIGHTS, counts)
        used = len(self.codes)
        return tables.make(
            "groups", step=step, by=index, group=np.arange(used),
            stored=counts[:used] / max(len(ids), 1) if known else np.nan,
            draws=self.draws[:used], drawn=np.nan, weight_mean=self.weights[:used],
        )  # fmt: skip

    def _count(self, labels: NDArray[Any], weights: NDArray[np.float32], counts: Ints) -> None:
        """Numbers are looked up by their bits, since sorting them costs as much as drawing them."""
        dtype = labels.dtype
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            codes = self._codes(labels)
            count_labels.run(_ALL_CODES, _ALL_CODES, codes, weights, counts, self.weights)
            return
        bits = labels.view(_INTEGERS[dtype.itemsize]).astype(np.int64)
        done = 0
        if known := self._known.get(dtype):
            done = count_labels.run(*known, bits, weights, counts, self.weights)
        if done < len(bits):
            # NaN has many patterns of bits, so the table may have to start afresh.
            old = known[0] if known and len(known[0]) < 2 * MAX_GROUPS else bits[:0]
            every = np.union1d(old, bits)
            codes = self._codes(every.astype(_INTEGERS[dtype.itemsize]).view(dtype))
            self._known[dtype] = every, codes
            count_labels.run(every, codes, bits[done:], weights[done:], counts, self.weights)

    def _labels(self, reader: ItemReader, ids: Ints) -> NDArray[Any]:
        is_field = isinstance(self.source, str)
        result = reader.field(ids, self.source) if is_field else self.source(reader.data(ids))
        labels = to_numpy(result, f"by={self.name!r}")
        if labels.shape not in (ids.shape, (*ids.shape, 1)):
            raise ValueError(
                f"by={self.name!r} must give one label for each of {len(ids)} items, not shape "
                f"{labels.shape}: name a scalar field, or a function that returns a label a row"
            )
        return labels.ravel()

    def _codes(self, labels: NDArray[Any]) -> Ints:
        """Each label's group, as an index into `draws` and `weights`."""
        if labels.dtype.hasobject:  # These may be of types that do not sort together.
            return np.array([self._code(label) for label in labels], np.int64)
        distinct = np.unique(labels)
        codes = np.array([self._code(label) for label in distinct.tolist()], np.int64)
        return codes[distinct.searchsorted(labels)]

    def _code(self, label: Any) -> int:
        """Labels are kept as JSON holds them. NaN, which equals nothing, becomes None."""
        if isinstance(label, np.generic):
            label = label.item()
        if isinstance(label, enum.Enum):
            label = label.name
        elif isinstance(label, bytes):
            label = label.decode(errors="backslashreplace")
        elif not isinstance(label, int | float | str | None):
            raise TypeError(f"by={self.name!r} must give numbers, bools or text, not {label!r:.60}")
        label = label if label == label else None
        if label not in self.codes and len(self.codes) == MAX_GROUPS:
            self.refusal = (
                f"by={self.name!r} has more than {MAX_GROUPS} different values, which is too many "
                f"groups: put them in bins with a function, as in by={{{self.name!r}: function}}"
            )
            raise UncountedError(self.refusal)
        return self.codes.setdefault(label, len(self.codes))

    def state(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "field": self.source if isinstance(self.source, str) else None,
            "labels": json.dumps(list(self.codes)),
            "draws": self.draws.copy(),
            "weights": self.weights.copy(),
            "refusal": self.refusal,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Grouping":
        grouping = cls(state["name"], state["field"])
        for label in json.loads(state["labels"]):
            grouping._code(label)
        grouping.draws[:] = state["draws"]
        grouping.weights[:] = state["weights"]
        grouping.refusal = state["refusal"]
        return grouping

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.state(),)


def columns_of(groupings: list[Grouping], rows: Rows) -> Columns:
    """The `groups` table, from the running totals of consecutive snapshots."""
    parts = (
        _since_previous(rows[rows["by"] == index], list(grouping.codes))
        for index, grouping in enumerate(groupings)
        if not grouping.refusal
    )
    joined = tables.join("groups", parts)
    joined = joined[np.argsort(joined["step"], kind="stable")]
    names, labels = np.empty(len(groupings), object), np.empty((len(groupings), MAX_GROUPS), object)
    for index, grouping in enumerate(groupings):
        names[index] = grouping.name
        labels[index, : len(grouping.codes)] = list(grouping.codes)
    named = {"by": names[joined["by"]], "group": labels[joined["by"], joined["group"]]}
    return tables.to_columns(joined) | named


def _since_previous(rows: Rows, labels: list[Any]) -> Rows:
    """One grouping's rows, in the order of their labels. Groups with nothing to tell have none."""
    steps, look = np.unique(rows["step"], return_inverse=True)

    def matrix(column: str) -> Floats:
        values = np.zeros((len(steps), len(labels)))
        values[look, rows["group"]] = rows[column]
        return values

    def rank(code: int) -> tuple[Any, ...]:
        return labels[code] is None, isinstance(labels[code], str), labels[code]

    order = np.array(sorted(range(len(labels)), key=rank), np.int64)
    stored = matrix("stored")
    draws, weights = (np.diff(matrix(name), axis=0, prepend=0) for name in ("draws", "weight_mean"))
    at, code = np.nonzero(((stored > 0) | (draws > 0))[:, order])
    code = order[code]
    with np.errstate(invalid="ignore"):
        return tables.make(
            "groups", step=steps[at], by=rows["by"][:1], group=code, stored=stored[at, code],
            draws=draws[at, code], drawn=draws[at, code] / draws.sum(axis=1)[at],
            weight_mean=weights[at, code] / draws[at, code],
        )  # fmt: skip
