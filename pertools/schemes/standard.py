"""The five base schemes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pertools.schemes.base import Floats, Items, Scheme
from pertools.schemes.initial import ShareOfTotal, UntilFull
from pertools.schemes.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class Uniform(Scheme):
    """Every item is equally likely and every weight is 1. Errors are still kept."""

    alpha: Any = field(default=0.0, init=False, repr=False)
    beta: float | Schedule = field(default=0.0, init=False, repr=False)
    draw: str = "iid"

    def mass(self, items: Items) -> Floats:
        return np.ones(len(items))


@dataclass(frozen=True, kw_only=True)
class Proportional(Scheme):
    """P(i) ∝ p^α, with p = min(|δ| + eps, clip) (Schaul et al. 2016)."""


@dataclass(frozen=True, kw_only=True)
class RankBased(Scheme):
    """P(i) ∝ rank^-α (Schaul et al. 2016), with ranks that are exact after every update."""

    alpha: Any = 0.7
    beta: float | Schedule = 0.5

    def mass(self, items: Items) -> Floats:
        return items.rank**-self.alpha


@dataclass(frozen=True, kw_only=True)
class DequePriority(Scheme):
    """Raw priorities, independent draws, and new items at the largest stored priority."""

    eps: float = 0.0
    draw: str = "iid"
    initial: str | float | UntilFull | ShareOfTotal = "max_stored"


@dataclass(frozen=True, kw_only=True)
class DictPriority(Scheme):
    """Mild priorities without weights; a full buffer gives up its lowest priority."""

    alpha: Any = 0.3
    beta: float | Schedule = 0.0
    eps: float = 0.0
    draw: str = "iid"
    initial: str | float | UntilFull | ShareOfTotal = field(default=UntilFull(100.0))
    evict: str = "lowest"
