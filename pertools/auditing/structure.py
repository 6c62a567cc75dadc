"""Tests of how draws hang together in a batch and between batches, whatever their order."""

import math
from collections.abc import Iterator

import numpy as np

from pertools.auditing import statistics
from pertools.auditing.law import Floats, Ints, Law

MIN_BATCHES = 30
_DENSE_CELLS = 1 << 22


def _repeats(batches: Ints) -> Floats:
    return (np.diff(batches) == 0).sum(axis=1, dtype=np.float64)


def _neighbours(batches: Ints) -> Floats:
    return (np.diff(batches) == 1).sum(axis=1, dtype=np.float64)


def _shared(first: Ints, second: Ints) -> Floats:
    """How many distinct items each pair of sorted rows has in common."""
    both = np.sort(np.hstack([first, second]))
    return _repeats(both) - _repeats(first) - _repeats(second)


class Structure:
    """Collects the free draws of batches from one state of the buffer."""

    def __init__(self, rng: np.random.Generator):
        self._rng = rng
        self._drawn: list[Ints] = []
        self._simulated: list[Ints] = []
        self._lowest: Floats | float = np.inf
        self._highest: Floats | float = -np.inf
        self._allowed = self._likeliest = 0.0

    def add(self, law: Law, slots: Ints) -> None:
        batches, n = slots.shape
        chances = law.free_chances
        self._drawn.append(slots)
        self._likeliest = max(self._likeliest, float(chances.max()))
        if law.draw != "stratified":
            self._simulated.append(law.simulate(self._rng, batches, n))
        elif batches * len(chances) <= _DENSE_CELLS:
            cells = (slots + len(chances) * np.arange(batches)[:, None]).ravel()
            counts = np.bincount(cells, minlength=batches * len(chances)).reshape(batches, -1)
            self._lowest = np.minimum(self._lowest, counts.min(axis=0) - n * chances)
            self._highest = np.maximum(self._highest, counts.max(axis=0) - n * chances)
            # Strata keep a count within 2 of n·P. A mixture may toss a coin for each draw.
            coins = law.plan.uniform * n * self._likeliest
            self._allowed = max(self._allowed, 4.01 + (8 + 12 * math.sqrt(coins) if coins else 0))

    def unstratified(self) -> str | None:
        swing = float(np.max(self._highest - self._lowest))
        if swing <= self._allowed:
            return None
        return (
            f"batches are not stratified: one item's count swings by {swing:.0f} from batch to "
            f"batch, where strata allow under {self._allowed:.0f}"
        )

    def tests(self, draw: str, items: Ints) -> Iterator[tuple[str, float]]:
        """Pairs of a finding and its p-value. `items` gives the item in each slot."""
        if len({slots.shape[1] for slots in self._drawn}) != 1:
            return
        drawn = np.sort(items[np.concatenate(self._drawn)])
        if len(drawn) < MIN_BATCHES:
            return
        yield self._recurring(drawn, draw)
        if len(self._drawn) == 1:
            yield self._serial(drawn)
        if self._simulated and drawn.shape[1] > 1:
            yield self._against(drawn, np.sort(items[np.concatenate(self._simulated)]), draw)

    def _recurring(self, drawn: Ints, draw: str) -> tuple[str, float]:
        batches, n = drawn.shape
        distinct = len({row.tobytes() for row in drawn})
        # No batch is likelier than (n · largest P)^n, under strata or independent draws.
        each = n * self._likeliest
        if draw == "without_replacement":
            each = each / (1 - each) if each < 0.5 else 1
        p = 1.0 if distinct == batches or each >= 1 else batches**2 / 2 * each**n
        return f"whole batches recur: {batches:,} calls gave {distinct:,} different ones", p

    @staticmethod
    def _serial(drawn: Ints) -> tuple[str, float]:
        """Independent batches overlap with the next as much as with a distant one."""
        third = len(drawn) // 3
        first, far = drawn[: 2 * third : 2], drawn[2 * third : 3 * third]
        near, distant = _shared(first, drawn[1 : 2 * third : 2]), _shared(first, far)
        text = (
            f"batches depend on each other: one shares {near.mean():.2f} items with the next "
            f"and {distant.mean():.2f} with a distant one"
        )
        return text, statistics.symmetric(near - distant)

    @staticmethod
    def _against(drawn: Ints, simulated: Ints, draw: str) -> tuple[str, float]:
        centre = (drawn.mean() + simulated.mean()) / 2
        measures = {
            "repeated items": _repeats,
            "pairs of items that were added one after the other": _neighbours,
            "as the distance of its mean age from the usual": lambda rows: np.abs(
                rows.mean(axis=1) - centre
            ),
        }
        results = []
        for name, measure in measures.items():
            seen, due = measure(drawn), measure(simulated)
            text = f"a batch has {seen.mean():.3g} {name}, where {draw} draws have {due.mean():.3g}"
            results.append((text, len(measures) * statistics.symmetric(seen - due)))
        return min(results, key=lambda result: result[1])
