"""Large batch experience replay (Lahire et al. 2022): a pattern for wrapping a buffer."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.batch import Batch
from pertools.buffer.buffer import ReplayBuffer
from pertools.kernels.draws import resample
from pertools.kernels.trees import MAX_MASS
from pertools.schemes import Uniform
from pertools.storage import map_leaves
from pertools.support.arrays import check_range, reals
from pertools.support.checks import whole_number


class LaBER:
    """Draws `multiple` × n items uniformly, and n of those in proportion to their fresh errors.

    With G the errors' sizes, a place of the large batch has the probability G / ΣG and the weight
    mean(G) / G: both are conditional on that batch. Where every G is 0, all places are equally
    likely.

    It has no state of its own: built again around a restored buffer, it continues bit for bit.

    >>> buffer = ReplayBuffer(100, Uniform(), seed=0)
    >>> ids = buffer.extend({"reward": [0.0, 0.0, 3.0]})
    >>> LaBER(buffer, lambda data: data["reward"]).sample(4).data["reward"]
    array([3., 3., 3., 3.])

    Args:
        buffer: A `ReplayBuffer` that follows `Uniform()`.
        errors_of: Takes the large batch's data, and returns one error for each item.
        multiple: How many times larger that batch is, 4 by default.
        seed: Sets the second draw apart from that of another `LaBER` around the same buffer.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        errors_of: Callable[[Any], ArrayLike],
        multiple: int = 4,
        *,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"LaBER wraps a ReplayBuffer, not {buffer!r}")
        if not callable(errors_of):
            raise TypeError(f"errors_of must be a function of a batch's data, not {errors_of!r}")
        self.buffer, self.errors_of = buffer, errors_of
        self.multiple = whole_number("multiple", multiple, 1)
        self.seed = None if seed is None else whole_number("seed", seed)
        self._check_scheme()

    def sample(self, n: int) -> Batch:
        """Draw n items. The buffer and its recorder see the large batch."""
        self._check_scheme()
        if type(n) is not int or n < 1:
            n = whole_number("the batch size", n, 1)
        count = self.multiple * n
        large: Any = self.buffer.sample(count)
        errors = reals(self.errors_of(large.data), "what errors_of returns", count, "item")
        places, running = np.empty(n, np.int64), np.empty(count, np.float64)
        weights, probabilities = np.empty(n, np.float32), np.empty(n, np.float64)
        if resample.run(errors, self._position(large.ids), running, places, weights, probabilities):
            check_range(errors, "the errors from errors_of", -MAX_MASS, MAX_MASS)
            raise ValueError("the errors from errors_of changed while they were being read")
        if type(large.weights) is np.ndarray:
            data = map_leaves(lambda leaf: leaf.take(places, 0), large.data)
        else:  # The buffer is on a `Device`.
            data = map_leaves(lambda leaf: leaf[places], large.data)
            weights = large.weights.new_tensor(weights)
        return Batch(data, large.ids.take(places), weights, probabilities)

    def _check_scheme(self) -> None:
        if not isinstance(self.buffer.scheme, Uniform):
            raise ValueError(
                f"LaBER's first batch is uniform, but this buffer follows {self.buffer.scheme!r}; "
                "build it with Uniform(), or call set_scheme(Uniform())"
            )

    def _position(self, ids: NDArray[np.int64]) -> int:
        """Where to draw in the random stream: a hash of the buffer's progress needs no state."""
        key = f"{self.seed} {self.buffer.sampler.steps}".encode() + ids[:4].tobytes()
        return int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
