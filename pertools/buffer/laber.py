"""Large batch experience replay (Lahire et al. 2022): a pattern for wrapping a buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pertools.buffer.batch import Batch
from pertools.buffer.protocols import Source, View
from pertools.kernels.resampling import resample
from pertools.kernels.trees import MAX_MASS
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme, Uniform
from pertools.schemes.base import MAX_EXPONENT
from pertools.storage import map_leaves
from pertools.storage.device import indexable
from pertools.support.arrays import check_range, reals
from pertools.support.checks import real_number, whole_number


class LaBER(Source):
    """Draws `multiple` × n items uniformly, and n of those in proportion to their fresh errors.

    With G the errors' sizes, a row of the large batch has the probability G / ΣG and the weight
    mean(G) / G: both are conditional on that batch. Where every G is 0, all rows are equally
    likely.

    It has no state of its own: built again around a restored buffer, it continues bit for bit.

    >>> from pertools import ReplayBuffer
    >>> buffer = ReplayBuffer(100, Uniform(), seed=0)
    >>> ids = buffer.extend({"reward": [0.0, 0.0, 3.0]})
    >>> LaBER(buffer, lambda data: data["reward"]).sample(4).data["reward"]
    array([3., 3., 3., 3.])

    Args:
        buffer: A `ReplayBuffer` or a client that follows `Uniform()`, or a `Mix` of such buffers.
        errors_of: Takes the large batch's data, and returns one error for each item.
        multiple: How many times larger that batch is, 4 by default.
        seed: Sets the second draw apart from that of another `LaBER` around the same buffer.
    """

    def __init__(
        self,
        buffer: Source,
        errors_of: Callable[[Any], ArrayLike],
        multiple: int = 4,
        *,
        seed: int | None = None,
    ) -> None:
        if not hasattr(type(buffer), "schemes") or isinstance(buffer, LaBER):
            raise TypeError(f"LaBER wraps a ReplayBuffer, a Mix or a client, not {buffer!r:.60}")
        if not callable(errors_of):
            raise TypeError(f"errors_of must be a function of a batch's data, not {errors_of!r}")
        self.buffer, self.errors_of = buffer, errors_of
        self.multiple = whole_number("multiple", multiple, 1)
        self.seed = None if seed is None else whole_number("seed", seed)
        self._check_scheme()

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """Those of the first draw."""
        return self.buffer.schemes

    @property
    def steps(self) -> int:
        """The buffer's `steps`."""
        return self.buffer.steps

    def __len__(self) -> int:
        return len(self.buffer)

    def sample(self, n: int, *, beta: float | None = None, view: View | None = None) -> Batch:
        """Draw n items. The buffer and its recorder see the large batch.

        Args:
            n: The batch size.
            beta: The exponent of the weights. By default it is 1, which is unbiased.
            view: Shapes the large batch, so `errors_of` sees what the learner will.
        """
        self._check_scheme()
        n = whole_number("the batch size", n, 1)
        if beta is not None:
            beta = real_number("beta", beta, high=MAX_EXPONENT)
        count = self.multiple * n
        large: Any = self.buffer.sample(count, view=view)
        errors = reals(self.errors_of(large.data), "what errors_of returns", count, "item")
        # A stream that follows from the buffer's progress needs no state.
        own_seed = 0 if self.seed is None else self.seed + 1
        position = hash((own_seed, self.steps, *large.ids[:4].tolist()))
        rows, probabilities = np.empty(n, np.int64), np.empty(n, np.float64)
        if resample.run(errors, position, np.empty_like(errors), rows, probabilities):
            check_range(errors, "the errors from errors_of", -MAX_MASS, MAX_MASS)
            raise ValueError("the errors from errors_of changed while they were being read")
        weights = (1 / (count * probabilities)).astype(np.float32)
        if beta is not None:
            weights **= beta
        if type(large.weights) is np.ndarray:
            data = map_leaves(lambda leaf: leaf.take(rows, 0), large.data)
        else:  # The buffer is on a `Device`.
            data = map_leaves(lambda leaf: indexable(leaf)[rows].view(leaf.dtype), large.data)
            weights = large.weights.new_tensor(weights)
        return Batch(data, large.ids.take(rows), weights, probabilities)

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
        mask: ArrayLike | None = None,
    ) -> None:
        self.buffer.update(ids, errors, reduce=reduce, signals=signals, mask=mask)

    def get(self, ids: ArrayLike, *, view: View | None = None) -> Any:
        return self.buffer.get(ids, view=view)

    def set(self, ids: ArrayLike, fields: Any, *, mask: ArrayLike | None = None) -> None:
        self.buffer.set(ids, fields, mask=mask)

    def _check_scheme(self) -> None:
        for scheme in self.buffer.schemes:
            if not isinstance(scheme, Uniform) or scheme.revisit:
                raise ValueError(
                    f"LaBER's first batch is uniform, but this buffer follows {scheme!r}; build it "
                    "with Uniform(), or call set_scheme(Uniform())"
                )
            if scheme.max_replays:
                raise ValueError(
                    "LaBER does not combine with max_replays: its large batch would use up items "
                    "that the learner never gets. Drop one of them"
                )
