"""The distribution of one batch: its probabilities, its weights, and batches drawn from it."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pertools.schemes import BatchPlan, Scheme

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_RACE_CELLS = 1 << 20
_LONGEST_RACE = 5000
_REDRAW_ROUNDS = 8


class Law:
    """`chances[slot]` is the probability of one free draw. `newest` is a slot forced in."""

    def __init__(
        self, scheme: Scheme, plan: BatchPlan, masses: Floats, items: Ints, *, certain: bool
    ):
        self.alpha, self.plan, self.certain = scheme.alpha, plan, certain
        self.draw, self.normalize = scheme.draw, scheme.normalize
        size = len(masses)
        if plan.window is not None:
            masses = (items >= np.sort(items)[-plan.window]).astype(np.float64)
        largest = masses.max()
        masses = masses / largest if largest > 0 else np.ones(size)
        self.chances: Floats = masses / masses.sum()
        if plan.uniform:
            self.chances = (1 - plan.uniform) * self.chances + plan.uniform / size
        self.newest = int(items.argmax()) if plan.newest else None

    @cached_property
    def free_chances(self) -> Floats:
        """The chances of the first free draw: without replacement the forced item is taken."""
        if self.newest is None or self.draw != "without_replacement":
            return self.chances
        chances = self.chances.copy()
        chances[self.newest] = 0
        return chances / (chances.sum() or 1)

    def weights(self, slots: Ints, betas: Floats) -> Floats:
        """The closed form for batches (rows of `slots`), each with its own β."""
        chances, n = self.chances, slots.shape[1]
        if self.newest is not None:
            chances = chances * ((n - 1) / n)
            chances[self.newest] += 1 / n
        drawn = chances[slots]
        if self.normalize == "batch":
            unit = drawn.min(axis=1, keepdims=True)
        elif self.normalize == "buffer":
            unit = chances[chances > 0].min()
        else:
            unit = 1 / len(chances)
        with np.errstate(all="ignore"):
            return (drawn / unit) ** -betas[:, None]

    def simulate(self, rng: np.random.Generator, batches: int, n: int) -> Ints:
        """Free draws as the law makes them: independent, or one after another from the rest."""
        chances = self.free_chances
        if self.draw != "without_replacement":
            return _independent(rng, chances.cumsum(), (batches, n))
        if len(chances) > max(16 * n, _LONGEST_RACE):
            running = chances.cumsum()
            return np.array([_redraw(rng, chances, running, n) for _ in range(batches)])
        step = max(1, _RACE_CELLS // len(chances))
        parts = [_race(rng, chances, min(step, batches - at), n) for at in range(0, batches, step)]
        return np.concatenate(parts)


def _independent(rng: np.random.Generator, running: Floats, shape: tuple[int, ...]) -> Ints:
    return running.searchsorted(rng.random(shape) * running[-1], "right")


def _race(rng: np.random.Generator, chances: Floats, batches: int, n: int) -> Ints:
    """The first n of exponential clocks that run at the rates `chances`."""
    with np.errstate(divide="ignore", over="ignore"):
        times = rng.standard_exponential((batches, len(chances))) / chances
    return times.argpartition(n - 1, axis=1)[:, :n].copy()


def _redraw(rng: np.random.Generator, chances: Floats, running: Floats, n: int) -> Ints:
    """The same law as `_race` without its O(N): repeats are dropped and drawn again."""
    taken = np.empty(0, np.int64)
    for _ in range(_REDRAW_ROUNDS):
        taken = np.union1d(taken, _independent(rng, running, (n - len(taken),)))
        if len(taken) == n:
            return taken
    rest = chances.copy()
    rest[taken] = 0
    return np.append(taken, _race(rng, rest, 1, n - len(taken)))
