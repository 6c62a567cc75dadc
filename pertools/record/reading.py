"""The tables that a user reads from a recorder."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from pertools.record.groups import Grouping
from pertools.record.tables import LAYOUTS, MICROSCOPE_TABLES

if TYPE_CHECKING:
    from pandas import DataFrame


class RecordedTables(ABC):
    """A method for each table."""

    _groupings: list[Grouping]

    @abstractmethod
    def _read(self, *names: str) -> "list[DataFrame]":
        """These tables, from one snapshot of the present."""

    @abstractmethod
    def _has_microscope(self) -> bool: ...

    def batches(self) -> "DataFrame":
        """A row per `sample` call: β, the weights' statistics, distinct items and mean age."""
        return self._read("batches")[0]

    def distribution(self) -> "DataFrame":
        """A row per snapshot: entropy, effective sample size, Gini, top 1%, never replayed, age."""
        return self._read("distribution")[0]

    def histograms(self) -> "DataFrame":
        """A row per snapshot, quantity and bin: stored priorities, drawn weights and drawn ages.

        Zeros have the bin from 0 to 0. Unless the oldest item is the one to be evicted,
        `age_uniform` is interpolated between snapshots.
        """
        return self._read("histograms")[0]

    def items(self) -> "DataFrame":
        """A row per followed item: expected and observed draws, first replay and lifetime.

        It follows up to 512 stored items, and keeps the last 4,096 of those that were evicted,
        removed or spent under `max_replays`. One that is overwritten by its key lives on.
        Unlike `replays`, `observed` does not count the windows that only pass over a step.
        """
        return self._read("items")[0]

    def groups(self) -> "DataFrame":
        """A row per snapshot, `by` and `group`: its share of items and of draws. Needs `by`.

        `stored` is the group's share of the stored items. `draws` is its exact count of draws since
        the snapshot before, evicted items included; `drawn` is its share of those draws, and
        `weight_mean` their mean weight. A draw counts under the label that the stored item has at
        that moment. Each `by` costs a second read of each batch, and one of all items a snapshot.

        >>> import pertools as pt
        >>> recorder = pt.Recorder(by=["task"])
        >>> buffer = pt.ReplayBuffer(100, pt.Proportional(alpha=1, eps=0), recorder=recorder)
        >>> ids = buffer.extend({"task": [0, 1]}, errors=[1, 3])
        >>> batch = buffer.sample(32)
        >>> recorder.groups()[["group", "stored", "draws", "drawn"]]
           group  stored  draws  drawn
        0      0     0.5      8   0.25
        1      1     0.5     24   0.75
        """
        if not self._groupings:
            raise ValueError("groups() needs something to group by: use Recorder(by=[...])")
        if refusals := [grouping.refusal for grouping in self._groupings if grouping.refusal]:
            raise ValueError("; ".join(refusals))
        return self._read("groups")[0]

    def lorenz(self) -> "DataFrame":
        """The share of replays, and of probability, that the least favoured items now hold."""
        return self._read("lorenz")[0]

    def staleness(self) -> "DataFrame":
        """A row per snapshot: stored priorities against true errors. Needs `true_errors`."""
        return self._read("staleness")[0]

    def errors(self) -> "DataFrame":
        """A row per item of a sample: its stored and true error now. Needs `true_errors`."""
        return self._read("errors")[0]

    def bias(self) -> "DataFrame":
        """A row per snapshot and β: bias, variance and scale. Needs `true_errors`.

        `total_bias` is scale × (1 + bias) − 1, except under `normalize="batch"`. There the divisor
        is itself random, which adds a bias of its own: in a batch of 1 every weight is 1.
        """
        return self._read("bias")[0]

    def tables(self) -> "dict[str, DataFrame]":
        """Every table by name, from one snapshot of the present state."""
        absent = [] if self._groupings else ["groups"]
        absent += [] if self._has_microscope() else MICROSCOPE_TABLES
        names = [name for name in LAYOUTS if name not in absent]
        return dict(zip(names, self._read(*names), strict=True))
