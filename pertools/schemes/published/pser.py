"""Prioritized sequence replay (Brittain et al. 2019): a pattern for a priority that spreads."""

from dataclasses import dataclass

import numpy as np

from pertools.schemes.base import Floats, Items, Scheme
from pertools.support.checks import real_number, whole_number


@dataclass(frozen=True, kw_only=True)
class PSER(Scheme):
    """A priority falls at most to `eta` times itself, and lifts the `window` steps before it."""

    rho: float = 0.4
    window: int = 5
    eta: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("rho", self.rho, high=1)
        real_number("eta", self.eta, high=1)
        whole_number("window", self.window, high=1000)

    def priority(self, items: Items) -> Floats:
        return np.maximum(self.bounded(np.abs(items.error)), self.eta * items.priority)

    def spread(self) -> tuple[float, ...]:
        return tuple(self.rho**back for back in range(1, int(self.window) + 1))
