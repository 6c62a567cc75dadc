"""A correct sampler in plain NumPy: the subject of the audit's experiments and specimens.

It follows the five base schemes from their keywords alone, and shares no code with the audit.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.schemes import RankBased, Scheme, Uniform, UntilFull

Array = NDArray[Any]


class PlainSampler:
    dtype: type = np.float64

    def __init__(self, scheme: Scheme, capacity: int, seed: int):
        self.scheme = scheme
        self.capacity = capacity
        self.rng = np.random.default_rng(seed)
        self.tags = np.zeros(capacity, np.int64)
        self.ids = np.zeros(capacity, np.int64)
        self.priorities: Array = np.zeros(capacity, self.dtype)
        self.size = self.added = self.calls = 0
        self.next_ring = np.inf
        self.max_seen = min(1.0, scheme.clip or 1.0)

    def add(self, tag: int) -> None:
        priority = self.initial()
        slot = self.size if self.size < self.capacity else self.victim()
        self.tags[slot] = tag
        self.ids[slot] = self.added
        self.write(slot, priority)
        self.added += 1
        self.size = min(self.added, self.capacity)

    def sample(self, n: int) -> tuple[Any, Any, Any]:
        masses = self.masses()
        chances = masses / masses.sum() if masses.any() else np.full(self.size, 1 / self.size)
        is_reweighted = self.scheme.draw == "reweighted"
        slots = self.choose(np.full(self.size, 1 / self.size) if is_reweighted else chances, n)
        if self.scheme.draw == "without_replacement":
            chances = self.inclusion(chances, len(slots)) / len(slots)
        weights = self.weights(chances, slots)
        self.calls += 1
        return self.tags[slots], np.array([slots, self.ids[slots]]).T, weights

    def update(self, handles: Any, errors: Array) -> None:
        fresh = self.ids[handles[:, 0]] == handles[:, 1]
        priorities = self.priority(errors[fresh])
        self.write(handles[fresh, 0], priorities)
        self.max_seen = priorities.max(initial=self.max_seen)

    def write(self, slots: Any, priorities: Any) -> None:
        self.priorities[slots] = priorities

    def priority(self, errors: Array) -> Array:
        return np.minimum(np.abs(errors) + self.scheme.eps, self.scheme.clip or np.inf)

    def initial(self) -> Any:
        rule = self.scheme.initial
        stored = self.priorities[: self.size]
        if isinstance(rule, UntilFull):
            rule = rule.priority if self.size < self.capacity else "max_stored"
        if rule == "max_seen":
            return self.max_seen
        if rule in ("max_stored", "mean"):
            return (stored.mean() if rule == "mean" else stored.max()) if self.size else 1.0
        return rule

    def victim(self) -> int:
        if self.scheme.evict == "lowest":
            return int(self.priorities.argmin())
        return self.added % self.capacity

    def masses(self) -> Array:
        stored = self.priorities[: self.size]
        alpha = self.now(self.scheme.alpha)
        if isinstance(self.scheme, Uniform):
            return np.ones(self.size)
        if isinstance(self.scheme, RankBased):
            return (np.lexsort((-self.ids[: self.size], -stored)).argsort() + 1.0) ** -alpha
        return stored**alpha * (stored > 0)

    def choose(self, chances: Array, n: int) -> Array:
        if self.scheme.draw == "without_replacement":
            with np.errstate(divide="ignore"):
                clocks = self.rng.standard_exponential(len(chances)) / chances
            self.next_ring = np.sort(np.append(clocks, np.inf))[n]
            return clocks.argsort()[:n]
        running = chances.cumsum()
        found = running.searchsorted(self.uniforms(n) * running[-1], "right")
        return np.minimum(found, running.argmax())

    def inclusion(self, chances: Array, n: int) -> Array:
        """Each item's chance to be in the batch, given the clocks of the others."""
        positive = chances > 0
        if np.ptp(chances[positive]) == 0:
            return positive * n / positive.sum()
        return positive * -np.expm1(-np.where(positive, chances, 1) * self.next_ring)

    def uniforms(self, n: int) -> Array:
        values = self.rng.random(n)
        return (np.arange(n) + values) / n if self.scheme.draw == "stratified" else values

    def weights(self, chances: Array, slots: Array) -> Any:
        beta = self.now(self.scheme.beta)
        if self.scheme.draw == "reweighted":
            shares = self.size * chances[slots]
            return np.where(shares > 0, shares ** (1 - beta), 0).astype(np.float32)
        weights = (self.size * chances[slots]) ** -beta
        if self.scheme.normalize == "batch":
            weights /= weights.max()
        elif self.scheme.normalize == "mean":
            weights /= weights.mean()
        elif self.scheme.normalize == "buffer":
            weights /= (self.size * chances[chances > 0].min()) ** -beta
        return weights.astype(np.float32)

    def now(self, setting: Any) -> float:
        return setting(self.calls) if callable(setting) else setting
