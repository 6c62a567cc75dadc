"""Emphasizing recent experience (Wang and Ross 2019): a pattern for a plan that moves."""

from dataclasses import dataclass

from pertools.schemes.base import BatchPlan
from pertools.schemes.standard import Uniform
from pertools.support.checks import real_number, whole_number


@dataclass(frozen=True, kw_only=True)
class ERE(Uniform):
    """Batch k = 1 … `updates` of each round is uniform over the newest N · eta^(1000k/updates)."""

    eta: float = 0.996
    updates: int = 1000
    min_window: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("eta", self.eta, high=1, above=True)
        whole_number("updates", self.updates, 1)
        whole_number("min_window", self.min_window, 1)

    def plan(self, step: int, size: int) -> BatchPlan:
        k = step % self.updates + 1
        window = max(size * self.eta ** (1000 * k / self.updates), self.min_window)
        return BatchPlan(window=int(window))
