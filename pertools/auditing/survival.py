"""Tests of which items stay in a full buffer, where chance decides that."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pertools.auditing import statistics
from pertools.auditing.oracle import Floats, Ints, Oracle
from pertools.auditing.report import Evidence


class SurvivalTests:
    """Counts how many items of a group leave, against the sum of their chances to.

    Items compete for the slots, so a count varies less than a sum of independent ones would.
    """

    def __init__(self) -> None:
        self.offers = 0
        # For each check and group: how many left, how many were expected to, and the variance.
        self._sums: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(3))

    def add(self, oracle: Oracle, count: int, kept: Ints) -> None:
        """The full `oracle` is about to be offered `count` unpinned items, and then hold `kept`."""
        slots = np.flatnonzero(~oracle.pinned)
        reservoir = oracle.scheme.admit == "reservoir"
        offered = oracle.offered + 1 + np.arange(count)
        admitted = np.minimum(len(slots) / offered, 1) if reservoir else np.ones(count)
        # The chance that an item outlasts the offers from each one on.
        outlasts = np.append((1 - admitted / len(slots))[::-1].cumprod()[::-1], 1)
        self.offers += count

        has_left = ~np.isin(oracle.added + np.arange(count), kept)
        check = "admission" if reservoir else "eviction"
        chances = 1 - admitted * outlasts[1:]
        is_early = offered <= 2.5 * oracle.capacity
        for group, part in (("first new items", is_early), ("later new items", ~is_early)):
            self._count(check, group, has_left[part], chances[part])

        items = oracle.items[slots]
        has_left = ~np.isin(items, kept)
        # A new item takes its victim's slot, so these slots are also a usual subject's.
        orders = {
            ("oldest", "newest"): items.argsort(),
            ("lowest-priority", "highest-priority"): oracle.priorities[slots].argsort(),
            ("first-slot", "last-slot"): np.arange(len(slots)),
        }
        for names, order in orders.items():
            for name, ordered in zip(names, (order, order[::-1]), strict=True):
                half = ordered[: len(ordered) // 2]
                for group, members in ((f"{name} items", ordered[:1]), (f"{name} halves", half)):
                    chances = np.full(len(members), 1 - outlasts[0])
                    self._count("eviction", group, has_left[members], chances)

    def _count(self, check: str, group: str, has_left: NDArray, chances: Floats) -> None:
        self._sums[check, group] += has_left.sum(), chances.sum(), chances @ (1 - chances)

    def evidence(self, where: str) -> Iterator[Evidence]:
        found = []
        for (check, group), (seen, due, variance) in self._sums.items():
            cause = (
                "a full buffer does not take the t-th item with probability capacity / t"
                if check == "admission"
                else "the victim is not chosen uniformly"
            )
            text = f"{cause}: of the {group}, {seen:,.0f} are gone where {due:,.0f} are expected"
            found.append((statistics.bernstein(seen - due, variance, 1), check, text))
        return (Evidence(check, f"{text} ({where})", p) for p, check, text in sorted(found))
