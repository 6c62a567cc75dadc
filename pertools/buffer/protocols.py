"""What is drawn from, what is written to, and what shapes a batch as it is read."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.batch import Batch
from pertools.buffer.writers import Writers
from pertools.episodes import EndFlags
from pertools.sampling.arguments import Ids
from pertools.sampling.core import Core
from pertools.sampling.episodes import Streams
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme
from pertools.storage import Layout, Store


class LinkedSteps(Protocol):
    """What a view reads."""

    store: Store
    core: Core

    def view_position(self) -> int:
        """A fresh position in the random stream, far from the draws'."""


# From the steps, some slots, and whether those were just drawn: a batch's data.
Reader = Callable[[LinkedSteps, Ids, bool], dict[Any, Any]]


class View(Protocol):
    """What shapes drawn steps as they are read: a `Window`, `NStep` or `Hindsight`."""

    needs_last_steps: ClassVar[bool]  # whether an episode's last steps must be drawable
    spans_parts: ClassVar[bool] = False  # whether its reader takes all of a mix's rows at once

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        """Refuse steps whose `layout` or `end_flags` do not fit, or return what reads a batch."""


class Source(Protocol):
    """What a learner draws from: a `ReplayBuffer`, `Mix`, `LaBER` or client."""

    @property
    def schemes(self) -> tuple[Scheme, ...]: ...
    @property
    def steps(self) -> int: ...
    def __len__(self) -> int: ...

    def sample(self, n: int, *, beta: float | None = None, view: View | None = None) -> Batch:
        """Draw n items, with their ids, importance weights and probabilities.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default the scheme's.
            view: A `Window`, `NStep` or `Hindsight` that shapes each drawn step, in a buffer with
                `episodes=`. Ids, weights and probabilities stay the drawn steps'.
        """

    def get(self, ids: ArrayLike, *, view: View | None = None) -> Any:
        """Copies of stored items, with a leading axis.

        Args:
            ids: One id or several. An item that is no longer stored is an error.
            view: As in `sample`.
        """

    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        """Overwrite some fields of stored items. Their ids and priorities stay.

        A flag that is raised ends its step's episode. Taking an end back is refused.

        >>> from pertools import ReplayBuffer
        >>> buffer = ReplayBuffer(10)
        >>> ids = buffer.extend({"obs": [1.0, 2.0], "state": [0.0, 0.0]})
        >>> buffer.set(ids[1:], {"state": [0.5]})
        >>> buffer.get(ids)["state"]
        array([0. , 0.5])

        Args:
            ids: Of duplicates the last wins, and an item that is no longer stored is passed over.
            fields: A dict of the new values, each with a leading axis; for one integer id they
                need none. A nested field is `{"obs": {"image": ...}}` or `{"obs.image": ...}`.
            mask: A window's mask. The ids and the values then begin with its shape, and entries
                where it is false are passed over.
        """

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Give new `errors` to `ids`. `ReplayBuffer.update` has `reduce`, `signals` and `mask`."""


class Steps(NamedTuple):
    """What one call of a writer stores. The writer has found the ends of its episodes."""

    items: Any  # columns, or None if episodes end without any
    envs: Ids  # each item's environment, in rising order
    ended: NDArray[np.bool_] | None  # for each environment, whether its episode ends here
    errors: Any = None
    signals: Signals = None
    pinned: NDArray[np.bool_] | None = None
    not_markers: tuple[str, ...] = ()  # fields that the buffer's views must not read as markers
    is_shaped: bool = False  # whether the items are n-step returns or sequences


class Sink(Protocol):
    """What an actor or a writer adds to: a `ReplayBuffer` or a client, which returns no ids."""

    lock: Any

    @property
    def layout(self) -> Layout | None: ...
    @property
    def object_fields(self) -> frozenset[str]: ...
    @property
    def end_flags(self) -> EndFlags: ...
    @property
    def links_steps(self) -> bool: ...
    @property
    def scheme(self) -> Scheme: ...
    @property
    def writers(self) -> Writers: ...
    @property
    def offered(self) -> int: ...
    def add(self, item: Any, error: Any = None) -> int | None: ...
    def extend(self, items: Any, errors: ArrayLike | None = None) -> Ids | None: ...
    def check(self, items: Any) -> None: ...
    def end_episode(self) -> None: ...
    def write_steps(self, name: str, streams: Streams, steps: Steps) -> Ids | None: ...
