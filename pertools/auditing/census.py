"""Finds out which items a full buffer has kept, where chance decides: by drawing them all."""

from collections.abc import Callable

import numpy as np

from pertools.auditing.errors import Fault, Unfit
from pertools.auditing.oracle import Ints, Oracle
from pertools.auditing.probe import Raised, Reply

_TRIAL_CALLS = 10_000
_TRIAL_DRAWS = 1 << 22
_CENSUS_DRAWS = 1 << 18  # unless the buffer is large
# An item that is expected this often, and is never drawn, is not there.
_SURE = 300


class Census:
    """A full buffer holds as many items as its capacity, so seeing that many is seeing all.

    Args:
        sample: Draws a batch of exactly the given size.
        batch_size: The size nearest to the given one that the subject can draw.
        first_tag: The tag of item 0.
    """

    def __init__(
        self, sample: Callable[[int], Reply], batch_size: Callable[[int], int], first_tag: int
    ):
        self._sample = sample
        self._batch_size = batch_size
        self._first_tag = first_tag
        self._calls = self._draws = 0

    def take(self, oracle: Oracle, count: int) -> tuple[Ints, list[Reply]]:
        """The subject's items and the batches that showed them. It is `count` adds ahead."""
        if oracle.scheme.max_replays:
            raise Unfit("the draws that would show a random victim would use the items up")
        capacity = oracle.capacity
        seen: set[int] = set()
        replies: list[Reply] = []
        draws = 0
        while len(seen) < capacity and draws < max(_CENSUS_DRAWS, 100 * capacity):
            self._calls += 1
            if self._calls > _TRIAL_CALLS or self._draws + draws > _TRIAL_DRAWS:
                raise Unfit("it would take too many draws to see which items were evicted")
            n = self._batch_size(min(max(8 * capacity, draws), 16_384))
            try:
                replies.append(self._sample(n))
            except Raised:
                if _least_chance(oracle, count) > 1e-9:
                    raise
                break  # Too few items may have been left for a batch of distinct ones.
            seen.update(replies[-1].tags.tolist())
            draws += n
        self._draws += draws
        if len(seen) > capacity:
            raise Fault("contents", f"{len(seen):,} different items are drawn from one buffer")
        if len(seen) == capacity:
            return np.sort(list(seen)) - self._first_tag, replies
        if _least_chance(oracle, count) * draws < _SURE:
            raise Unfit("some items are too unlikely for draws to show which were evicted")
        text = f"after an eviction, {draws:,} draws show only {len(seen):,} different items"
        raise Fault("eviction", text)


def can_follow_many(oracle: Oracle) -> bool:
    """Whether the items that came and went between two censuses leave no trace on the others."""
    scheme = oracle.scheme
    is_steady = scheme.initial == "max_seen" or isinstance(scheme.initial, float | int)
    # A declined item ages no other, and cannot be told from one that was taken and then evicted.
    by_age = "age" in oracle.reads or (scheme.fade is not None and scheme.fade.clock == "add")
    return is_steady and not (by_age and scheme.admit == "reservoir")


def _least_chance(oracle: Oracle, count: int) -> float:
    """That of the least likely item had none left, which is about the least of any that stayed."""
    wider = oracle.widened(count)
    wider.add(count)
    return 0.0 if "replays" in oracle.reads else float(wider.distribution().chances.min())
