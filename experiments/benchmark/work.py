"""What every contestant stores, and the errors that it is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALPHA, BETA = 0.6, 0.4
BATCHES, SIZES = (32, 256, 4096), "32 / 256 / 4096"
Items = dict[str, NDArray[Any]]
Errors = Callable[[int, int], NDArray[np.float64]]  # (steps, batch size) -> one row a step

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Work:
    capacity: int
    frames: bool = False

    def items(self, n: int) -> Items:
        """Steps of one episode that goes round, so that they can be added again and again."""
        obs: NDArray[Any]
        if self.frames:
            obs = _rng.integers(256, size=(n, 84, 84, 4), dtype=np.uint8)
        else:
            obs = _rng.random((n, 17), np.float32)
        return {
            "obs": obs,
            "action": _rng.random((n, 6), np.float32),
            "reward": _rng.random(n, np.float32),
            "next_obs": np.roll(obs, -1, axis=0),
            "done": np.zeros(n, np.float32),
        }

    def item(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.items(1).items()}

    def parts(self) -> Iterator[Items]:
        """Enough to fill the capacity, in equal parts."""
        part = self.items(min(self.capacity, 2**9 if self.frames else 2**16))
        for _ in range(self.capacity // len(part["done"])):
            yield part


STANDARD = Work(2**20)


def lognormal(steps: int, n: int) -> NDArray[np.float64]:
    return _rng.lognormal(size=(steps, n))


def mostly_equal(steps: int, n: int) -> NDArray[np.float64]:
    return np.where(_rng.random((steps, n)) < 0.95, 1.0, lognormal(steps, n))


class Rising:
    """Each error is larger than all before it."""

    def __init__(self) -> None:
        self.given = 0

    def __call__(self, steps: int, n: int) -> NDArray[np.float64]:
        self.given += steps * n
        return np.arange(self.given - steps * n, self.given, dtype=np.float64).reshape(steps, n)
